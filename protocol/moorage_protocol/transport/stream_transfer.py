"""Moving a payload to or from a coordinator's transfer port, where that can be reached."""

import contextlib
import logging
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from moorage_protocol.transport.addresses import host_and_port, resolve
from moorage_protocol.transport.stream_socket import Broken, StreamSocket
from moorage_protocol.transport.transfer_line import Line, Stalled, read_reply
from moorage_protocol.wire.transfer_messages import WINDOW, Ticket

log = logging.getLogger("moorage")

_CONNECT_SECONDS, _GREETING_SECONDS = 0.25, 1.0
"""Besides the time that the ticket took to come, which is more on a slow network."""


@contextlib.contextmanager
def _opened(line: Line, ticket: Ticket, has_moved: Callable[[], bool]) -> Iterator[StreamSocket]:
    """The transfer starts again if the stream breaks: without one, if this one was of no use."""
    slack = min(line.reply_seconds, 2.0)
    try:
        try:
            where = resolve(host_and_port(line.address)[0]), ticket.port
            connection = socket.create_connection(where, _CONNECT_SECONDS + slack)
        except (OSError, UnicodeError) as error:
            raise Broken(str(error)) from None
        with connection:
            stream = StreamSocket(connection, ticket.secret, _GREETING_SECONDS + slack, line.check)
            stream.introduce(ticket.id)
            stream.patience_seconds = line.patience_seconds
            yield stream
    except Broken as why:
        log.debug("a stream to port %d of %s has failed: %s", ticket.port, line.address, why)
        if not has_moved():
            line.avoid_streams()
        raise Stalled from None


def send(line: Line, ticket: Ticket, records: Iterable[tuple[int, bytes | memoryview]]) -> None:
    """`records` have their offsets. On return, the payload is on the coordinator's disk."""
    ends: deque[int] = deque()
    has_moved = False

    def is_done() -> bool:
        nonlocal has_moved
        reply = read_reply(stream.receive())
        if reply.offset < ends.popleft():  # Its draft is gone.
            raise Stalled
        has_moved = True
        return reply.status == "done"

    with _opened(line, ticket, lambda: has_moved) as stream:
        for offset, record in records:
            if len(ends) == WINDOW and is_done():
                return
            stream.send(record)
            ends.append(offset + len(record))
        while ends:
            if is_done():
                return
        raise Stalled


def fetch(line: Line, ticket: Ticket, size: int, write: Callable[[bytes], object]) -> None:
    """Gives `write` the `size` bytes that the ticket is for."""
    left = size
    with _opened(line, ticket, lambda: left < size) as stream:
        while left > 0:
            write(data := stream.receive())
            left -= len(data)
