"""The coordinator's end of `wire.transfer_messages`: who may ask for what."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.payload_access import may_fetch, may_name
from moorage_protocol import limits
from moorage_protocol.model.keys import Key
from moorage_protocol.model.size_checks import excess
from moorage_protocol.model.work import Ref
from moorage_protocol.wire import safe_decode, transfer_messages
from moorage_protocol.wire.frames import Undecodable
from moorage_protocol.wire.transfer_messages import Get, Put, Reply, Touch

_encode = msgspec.msgpack.Encoder().encode
_decode = safe_decode.bounded(msgspec.msgpack.Decoder(transfer_messages.Request))
_REMEMBERED = 1024
_MISSING = Reply("missing")


class Transfers(Protocol):
    """Carries out what was allowed, with a folder or with a bucket."""

    def take(self, route: bytes, key: Key, request: transfer_messages.Request) -> None: ...
    def review(self, is_valid: Callable[[Key], bool]) -> None: ...
    def close(self) -> None: ...


OpenTransfers = Callable[[Callable[[], None], Callable[[bytes, Reply], None]], Transfers]
"""It is given what ends the coordinator's wait for messages, and what takes each reply."""


class TransferServer:
    def __init__(self, open_transfers: OpenTransfers, wake: Callable[[], None]) -> None:
        self._wake: Callable[[], None] | None = wake
        self._waking = threading.Lock()
        self.replies: deque[tuple[bytes, bytes]] = deque()
        """Send them after the commit."""
        self._transfers = open_transfers(self._ring, self._answer)
        self._allowed: dict[bytes, tuple[Key, Ref]] = {}
        """By connection, which spares each piece a look-up."""

    def _answer(self, route: bytes, reply: Reply) -> None:
        self.replies.append((route, _encode(reply)))
        self._ring()

    def _ring(self) -> None:
        with self._waking:
            if self._wake:
                self._wake()

    def receive(
        self, coordinator: Coordinator, key: Key | None, route: bytes, frame: bytes
    ) -> None:
        try:
            request = _decode(frame)
        except Undecodable as error:
            self._answer(route, Reply("refused", problem=f"unreadable: {str(error)[:200]}"))
            return
        if refusal := self._refusal(coordinator, key, route, request):
            self._answer(route, refusal)
            return
        assert key
        self._transfers.take(route, key, request)

    def _refusal(
        self,
        coordinator: Coordinator,
        key: Key | None,
        route: bytes,
        request: transfer_messages.Request,
    ) -> Reply | None:
        ref, ledger = request.ref, coordinator.ledger
        if key is None:
            return Reply("refused", problem="its key was revoked")
        if key.role == "auditor":
            return Reply(
                "refused", problem=f"the key {key.name} is an auditor's: it has no payloads"
            )
        if not (ref.digest.isascii() and ref.digest.isalnum()):
            return Reply("refused", problem=f"{ref.digest!r} is not a digest")
        if isinstance(request, Put):
            problem = ""
            if ref.size > limits.PAYLOAD:
                problem = excess("the payload", ref.size, limits.PAYLOAD)
            elif key.scope and not (request.offset or request.data):
                problem = coordinator.storage.take_upload(key.scope, ref)
            return Reply("refused", problem=problem) if problem else None
        if isinstance(request, Touch):
            return None if may_name(ledger, key, ref) else _MISSING
        if isinstance(request, Get) and self._allowed.get(route) != (key, ref):
            if not may_fetch(ledger, key, ref, request.job):
                return _MISSING
            if len(self._allowed) > _REMEMBERED:
                self._allowed.clear()
            self._allowed[route] = key, ref
        return None

    def review(self, coordinator: Coordinator) -> None:
        """In each cycle. A stream makes no requests that could be refused."""
        self._transfers.review(lambda key: coordinator.keys.valid(key.public) == key)

    def close(self) -> None:
        with self._waking:
            self._wake = None
        self._transfers.close()
