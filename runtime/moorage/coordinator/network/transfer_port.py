"""The port for streams: its tickets, and its connections until they have shown one.

`transport.stream_socket` describes what is said on it.
"""

import contextlib
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from moorage_protocol.errors import Error
from moorage_protocol.model.keys import Key
from moorage_protocol.transport.addresses import host_and_port, resolve
from moorage_protocol.transport.stream_socket import GREETING, HELLO, Broken, StreamSocket
from moorage_protocol.wire.transfer_messages import TICKET_ID, TICKET_SECRET, Ticket

log = logging.getLogger("moorage")

_TICKETS, _STRANGERS, _STREAMS = 1024, 128, 64
"""Beyond these, the oldest ticket or stranger goes, and a new stream is turned away."""
_TICKET_SECONDS, _HELLO_SECONDS, _SILENCE_SECONDS = 30.0, 5.0, 30.0
Serve = Callable[[StreamSocket], None]


@dataclass(eq=False)
class _Grant:
    key: Key
    serve: Serve
    secret: bytes = field(repr=False)
    expires: float
    is_cut: bool = False
    was_reviewed: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.is_cut:
            raise Broken


@dataclass
class _Stranger:
    expires: float
    said: bytes = b""


def _listen(address: str, port: int) -> socket.socket:
    """On the same interfaces as `address`."""
    host, _ = host_and_port(address)
    try:
        if host == "*":
            host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        number = resolve(host)
        family = socket.AF_INET6 if ":" in number else socket.AF_INET
        return socket.create_server((number, port), family=family, dualstack_ipv6=number == "::")
    except OSError as error:
        why = (
            error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        where = f"the transfer_port {port} of {host}" if port else address
        raise Error(f"cannot listen on {where}: {why}") from None


class TransferPort:
    """One thread hears all strangers, and each stream has a thread of its own."""

    def __init__(self, address: str, port: int, wake: Callable[[], None]) -> None:
        self._listener, self._wake = _listen(address, port), wake
        if not port and self._listener.getsockname()[1] == host_and_port(address)[1]:
            with self._listener:  # That one is about to be needed.
                self._listener = _listen(address, port)
        self._listener.setblocking(False)
        self._port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._tickets: dict[bytes, _Grant] = {}
        self._streams: set[_Grant] = set()
        self._strangers: dict[socket.socket, _Stranger] = {}
        self._is_closed = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="moorage-port", daemon=True)
        self._thread.start()
        log.info("large payloads use port %d too, where peers can reach it", self._port)

    def ticket(self, key: Key, serve: Serve) -> Ticket | None:
        """For a request that was allowed. None if the key has its share of streams."""
        ticket = Ticket(self._port, os.urandom(TICKET_ID), os.urandom(TICKET_SECRET))
        grant = _Grant(key, serve, ticket.secret, time.monotonic() + _TICKET_SECONDS)
        with self._lock:
            if not self._has_room(key):
                return None
            if len(self._tickets) == _TICKETS:
                del self._tickets[next(iter(self._tickets))]
            self._tickets[ticket.id] = grant
        return ticket

    def _has_room(self, key: Key) -> bool:
        """No key takes more than it leaves to others."""
        own = sum(each.key.public == key.public for each in self._streams)
        return own < _STREAMS - len(self._streams)

    def review(self, is_valid: Callable[[Key], bool]) -> None:
        """In each cycle. A stream begins at its first review, and ends when its key does."""
        with self._lock:
            for grant in self._streams:
                grant.is_cut |= not is_valid(grant.key)
                grant.was_reviewed.set()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Which ends the thread's wait.
        self._thread.join()
        self.review(lambda _: False)

    def _run(self) -> None:
        with self._listener, self._selector:
            while not self._is_closed:
                for ready, _ in self._selector.select(1.0 if self._strangers else None):
                    if ready.fileobj is self._listener:
                        self._greet()
                    elif (connection := ready.data) in self._strangers:
                        self._hear(connection)
                for connection, stranger in list(self._strangers.items()):
                    if stranger.expires < time.monotonic():
                        self._forget(connection).close()
            for connection in self._strangers:
                connection.close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._strangers[connection]
        self._selector.unregister(connection)
        return connection

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # With no descriptor to spare, the listener stays ready.
            time.sleep(0 if self._is_closed else 0.05)
            return
        if len(self._strangers) == _STRANGERS:
            self._forget(next(iter(self._strangers))).close()
        connection.setblocking(False)
        self._strangers[connection] = _Stranger(time.monotonic() + _HELLO_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ, connection)
        with contextlib.suppress(OSError):
            connection.send(GREETING)

    def _hear(self, connection: socket.socket) -> None:
        stranger, more = self._strangers[connection], b""
        with contextlib.suppress(OSError):
            more = connection.recv(HELLO - len(stranger.said))
        stranger.said += more
        if not more:
            self._forget(connection).close()
        elif len(stranger.said) == HELLO:
            try:
                self._admit(self._forget(connection), stranger.said)
            except (Broken, OSError, RuntimeError):  # The last, if no thread can be had.
                connection.close()

    def _admit(self, connection: socket.socket, hello: bytes) -> None:
        with self._lock:
            grant = self._tickets.get(hello[:TICKET_ID])
            if not grant or grant.expires < time.monotonic() or not self._has_room(grant.key):
                raise Broken
            stream = StreamSocket(
                connection, grant.secret, _SILENCE_SECONDS, grant.check, is_coordinator=True
            )
            stream.accept(hello)
            del self._tickets[hello[:TICKET_ID]]  # A second stream would repeat its nonces.
            threading.Thread(
                target=self._serve, args=(grant, stream), name="moorage-stream", daemon=True
            ).start()
            self._streams.add(grant)
        self._wake()

    def _serve(self, grant: _Grant, stream: StreamSocket) -> None:
        try:
            # The peer asks again over CURVE, and is told there what is wrong.
            with contextlib.suppress(Broken, OSError):
                stream.send(b"")
                grant.was_reviewed.wait()
                grant.serve(stream)
        finally:
            stream.close()
            with self._lock:
                self._streams.remove(grant)
