"""One transfer's connection to the coordinator, which is made again whenever it stalls."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import zmq

from moorage_protocol.errors import PayloadError, StoreFull
from moorage_protocol.ids import new_id
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.peer_sockets import LocalSocket, PeerSocket, TcpSocket
from moorage_protocol.transport.sockets import Socket
from moorage_protocol.wire.transfer_messages import IDENTITY, Reply, Request

log = logging.getLogger("moorage")

T = TypeVar("T")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Reply).decode
_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 2.0, 30.0
_QUIET_SECONDS, _WARN_EVERY_SECONDS = 5.0, 60.0
_AVOID_SECONDS = 60.0
_avoid_streams_until: dict[tuple[str, ...], float] = {}
"""By a cluster's addresses, so that not every transfer waits at a port that is filtered."""
Check = Callable[[], None]
"""Raises once a transfer is no longer wanted."""


class Stalled(Exception):
    """Replies could be out of step from here on."""


def read_reply(frame: bytes) -> Reply:
    if (reply := _decode(frame)).status in ("full", "refused"):
        raise (StoreFull if reply.status == "full" else PayloadError)(reply.problem)
    return reply


class Line:
    def __init__(self, endpoint: Endpoint, check: Check, on_stall: Check) -> None:
        self._endpoint, self.check, self._on_stall = endpoint, check, on_stall
        self._wire: PeerSocket | None = None
        self.patience_seconds = _PATIENCE_SECONDS
        self.address, self.reply_seconds = "", 0.0
        """Where the latest reply came from, and how long it was waited for."""
        self._warn_at = time.monotonic() + _QUIET_SECONDS

    def _dialled(self) -> PeerSocket:
        if not self._wire:
            context: zmq.Context[Socket] = zmq.Context.instance()
            if self._endpoint.key:
                self._wire = TcpSocket(context, self._endpoint, IDENTITY, queue=True)
            else:
                self._wire = LocalSocket(context, self._endpoint, IDENTITY + new_id().encode())
            self._poller = zmq.Poller()
            self._poller.register(self._wire.descriptor, zmq.POLLIN)
        return self._wire

    @property
    def may_stream(self) -> bool:
        addresses = self._endpoint.addresses
        is_tcp = bool(self._endpoint.key) and all(each.startswith("tcp:") for each in addresses)
        return is_tcp and time.monotonic() >= _avoid_streams_until.get(addresses, 0)

    def avoid_streams(self) -> None:
        _avoid_streams_until[self._endpoint.addresses] = time.monotonic() + _AVOID_SECONDS

    def close(self) -> None:
        if self._wire:
            self._wire.close()
            self._wire = None

    def send(self, request: Request) -> None:
        self._dialled().send(_encode(request))

    def reply(self) -> Reply:
        wire, began = self._dialled(), time.monotonic()
        while (frame := wire.receive()) is None:
            self.check()
            if time.monotonic() > began + self.patience_seconds:
                self._warn("the coordinator, or a bucket that it uses, does not answer")
                raise Stalled
            self._poller.poll(100)
        self.check()
        self.address, self.reply_seconds = wire.address, time.monotonic() - began
        if (reply := read_reply(frame)).status == "busy":
            self.pause(1.0 if reply.problem else 0.2, reply.problem)
            raise Stalled
        return reply

    def _warn(self, why: str) -> None:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + _WARN_EVERY_SECONDS
            log.warning("a transfer waits, and will go on by itself: %s", why)

    def pause(self, seconds: float, why: str = "") -> None:
        """Before another try. A transfer that waits for long says why."""
        if why:
            self._warn(why)
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, 0.1))
        self._on_stall()

    def persist(self, work: Callable[[], T]) -> T:
        """Start `work` again after each stall."""
        while True:
            with contextlib.suppress(Stalled):
                return work()
            self.close()
            self._on_stall()
            self.patience_seconds = min(self.patience_seconds * 1.5, _MOST_PATIENCE_SECONDS)

    def ask(self, request: Request) -> Reply:
        def work() -> Reply:
            self.send(request)
            return self.reply()

        return self.persist(work)
