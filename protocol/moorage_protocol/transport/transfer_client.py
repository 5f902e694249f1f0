"""A peer's end of `wire.transfer_messages`. Calls block, and wait through a failover."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from moorage_protocol.ids import new_id
from moorage_protocol.model.work import Ref
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_line import Check, Line, Stalled
from moorage_protocol.wire.transfer_messages import (
    PIECE,
    RECORD,
    WINDOW,
    BucketUpload,
    Get,
    Put,
    Touch,
)

__all__ = ["Check", "TransferClient"]
_STREAM_FROM = WINDOW * PIECE
"""For less, another connection saves little."""


def _go_on() -> None:
    pass


def _slice(
    parts: Sequence[bytes | memoryview], offset: int, size: int
) -> Iterator[tuple[int, bytes | memoryview]]:
    """`size` bytes at a time from `offset` on, however the parts divide the bytes."""
    views: list[memoryview] = []
    skip, room = offset, size
    for part in parts:
        at, skip = min(skip, len(part)), max(skip - len(part), 0)
        while view := memoryview(part)[at : at + room]:
            views.append(view)
            at, room = at + len(view), room - len(view)
            if not room:
                yield offset, view if len(views) == 1 else b"".join(views)
                views, offset, room = [], offset + size, size
    if views:
        yield offset, b"".join(views)


class TransferClient:
    """Any thread may use it."""

    def __init__(self, endpoint: Endpoint, on_stall: Check = _go_on) -> None:
        self._endpoint, self._on_stall = endpoint, on_stall

    def _line(self, check: Check) -> "contextlib.closing[Line]":
        return contextlib.closing(Line(self._endpoint, check, self._on_stall))

    def touch(self, ref: Ref, tenant: str = "", user: str = "") -> bool:
        with self._line(_go_on) as line:
            return line.ask(Touch(ref, tenant, user)).status == "done"

    def send(self, ref: Ref, parts: Sequence[bytes | memoryview], check: Check = _go_on) -> None:
        """On return, the payload is on the coordinator's disk or in its bucket."""
        upload = new_id()

        def in_pieces() -> BucketUpload | None:
            line.send(Put(ref, upload, wants_ticket=ref.size > _STREAM_FROM and line.may_stream))
            reply, unanswered = line.reply(), 0
            if reply.upload:
                return reply.upload
            if reply.ticket:
                from moorage_protocol.transport import stream_transfer  # It is slow to import.

                stream_transfer.send(line, reply.ticket, _slice(parts, reply.offset, RECORD))
                return None
            for offset, piece in _slice(parts, reply.offset, PIECE):
                if unanswered == WINDOW:
                    reply, unanswered = line.reply(), unanswered - 1
                    if reply.offset <= offset - WINDOW * PIECE:  # Its draft is gone.
                        raise Stalled
                if reply.status == "done":
                    return None
                line.send(Put(ref, upload, offset, bytes(piece)))
                unanswered += 1
            while reply.status != "done":
                reply = line.reply()
            return None

        with self._line(check) as line:
            while direct := line.persist(in_pieces):
                from moorage_protocol.transport import bucket_transfer

                if bucket_transfer.send(line, ref, direct, parts):
                    return
                line.pause(1.0, "the bucket has dropped the upload, which begins again")

    def fetch(
        self, ref: Ref, job: str, write: Callable[[bytes], object], check: Check = _go_on
    ) -> bool:
        """Gives the bytes to `write`, in order and unchecked. False if there is no such file."""
        received = 0

        def take(data: bytes) -> None:
            nonlocal received
            write(data)
            received += len(data)

        def work() -> bool:
            is_large = ref.size - received > _STREAM_FROM
            asked, window = received, 1  # The first request finds the coordinator.
            while received < ref.size:
                while asked < min(ref.size, received + window * PIECE):
                    line.send(Get(ref, asked, job, is_large and window == 1 and line.may_stream))
                    asked += PIECE
                if (reply := line.reply()).status == "missing":
                    return False
                if reply.url:
                    from moorage_protocol.transport import bucket_transfer

                    if window > 1:  # Other requests may be unanswered.
                        raise Stalled
                    return bucket_transfer.fetch(line, Get(ref, received, job), reply.url, write)
                if reply.offset == received and reply.ticket:
                    from moorage_protocol.transport import stream_transfer

                    stream_transfer.fetch(line, reply.ticket, ref.size - received, take)
                elif reply.offset == received:
                    take(reply.data)
                    window = WINDOW
            return True

        with self._line(check) as line:
            return line.persist(work)
