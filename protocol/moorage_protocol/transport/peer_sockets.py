"""A peer's sockets: the local one, or one for each address that a coordinator may be at."""

import math
import select
import time
from typing import cast

import zmq

from moorage_protocol.errors import ConnectionRefused
from moorage_protocol.transport import sockets
from moorage_protocol.transport.endpoint import JOB_ENDED, Endpoint
from moorage_protocol.transport.sockets import NOBLOCK, Socket, has_input

_SILENCE_SECONDS = 1.5
"""A coordinator answers each heartbeat. After this long without one, all addresses are tried."""
_REDIAL_SECONDS = 1.0
_STUCK_SECONDS = 15.0
"""A connection that is silent for so long may be waiting for the end of a damaged frame."""
_CALM_SECONDS = 600.0
_REPEAT_SECONDS, _RAREST_REPEAT_SECONDS = 0.25, 4.0
"""A hello that a connection has taken is repeated only in case the coordinator has ignored it.
Frequent copies from a whole fleet would keep a busy coordinator from catching up."""
_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


def _descriptor(socket: Socket) -> int:
    return cast("int", socket.getsockopt(zmq.FD))


class LocalSocket:
    was_turned_away, address = False, ""

    def __init__(self, context: zmq.Context[Socket], endpoint: Endpoint, identity: bytes) -> None:
        home = endpoint.home
        self._socket = sockets.dial(context, home.address, identity + home.token())
        self.descriptor = _descriptor(self._socket)

    def send(self, frame: bytes) -> None:
        sockets.try_send(self._socket, frame)

    def has_input(self) -> bool:
        return has_input(self._socket)

    def receive(self) -> bytes | None:
        return self._socket.recv(NOBLOCK) if has_input(self._socket) else None

    def close(self) -> None:
        self._socket.close(0)


class _Line:
    """After bytes that it cannot read, a ZeroMQ socket never dials again. Only a new one does."""

    def __init__(self, socket: Socket, address: str) -> None:
        self.socket, self.address = socket, address
        events = _FAILURES | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self.monitor = socket.get_monitor_socket(events)
        socket.connect(address)
        self.is_connected = False
        self.dropped = self.unanswered = math.inf
        """When it lost its connection, and when it sent what it has heard nothing after."""
        self.last_frame, self.repeat_at = b"", 0.0

    def close(self) -> None:
        self.socket.disable_monitor()
        self.socket.close(0)
        self.monitor.close(0)


class TcpSocket:
    """Only the active coordinator listens, so whichever answers is the one to talk to."""

    def __init__(
        self, context: zmq.Context[Socket], endpoint: Endpoint, identity: bytes, queue: bool = False
    ) -> None:
        self._context, self._endpoint, self._identity, self._queue = (
            context,
            endpoint,
            identity,
            queue,
        )
        self._poll = select.epoll()
        self.descriptor = self._poll.fileno()
        self._lines = [self._dial(address) for address in endpoint.addresses]
        self._current, self._heard = self._lines[0], -math.inf
        self._patience, self._stuck_at = _STUCK_SECONDS, -math.inf
        self.was_turned_away = False
        """Something took a connection, and did not complete the handshake."""

    @property
    def address(self) -> str:
        """Where the latest answer came from."""
        return self._current.address

    def _dial(self, address: str) -> _Line:
        assert self._endpoint.key
        line = _Line(
            sockets.dial_tcp(self._context, address, self._endpoint.key, self._queue), address
        )
        for socket in (line.socket, line.monitor):
            self._poll.register(_descriptor(socket), select.EPOLLIN)
        return line

    def _redial_dead_lines(self, now: float) -> None:
        if now - self._stuck_at > _CALM_SECONDS + self._patience:
            self._patience = _STUCK_SECONDS
        for index, line in enumerate(self._lines):
            if is_stuck := line.is_connected and now - line.unanswered > self._patience:
                self._patience, self._stuck_at = 2 * self._patience, now  # It may be only slow.
            if is_stuck or now - line.dropped > _REDIAL_SECONDS:
                for socket in (line.socket, line.monitor):
                    self._poll.unregister(_descriptor(socket))
                line.close()
                self._lines[index] = self._dial(line.address)
                self._current = self._lines[index] if line is self._current else self._current

    def _send_on(self, line: _Line, frame: bytes, now: float) -> bool:
        is_waiting = line.unanswered < math.inf and not self._queue
        if is_waiting and frame == line.last_frame and now < line.repeat_at:
            return True
        line.unanswered = min(line.unanswered, now)
        is_sent = sockets.try_send(line.socket, frame, self._identity)
        line.last_frame = frame if is_sent else b""
        line.repeat_at = now + min(now - line.unanswered + _REPEAT_SECONDS, _RAREST_REPEAT_SECONDS)
        return is_sent

    def send(self, frame: bytes) -> None:
        now = time.monotonic()
        if now - self._heard > _SILENCE_SECONDS or not self._send_on(self._current, frame, now):
            self._redial_dead_lines(now)
            for line in self._lines:
                self._send_on(line, frame, now)

    def has_input(self) -> bool:
        return any(has_input(line.socket) or has_input(line.monitor) for line in self._lines)

    def receive(self) -> bytes | None:
        """Once this gives None, `descriptor` may be waited on."""
        for line in self._lines:
            if has_input(line.socket):
                self._current, self._heard, line.unanswered = line, time.monotonic(), math.inf
                return line.socket.recv(NOBLOCK)
        for line in self._lines:
            while has_input(line.monitor):
                self._note(line, sockets.next_event(line.monitor))
        return None

    def _note(self, line: _Line, event: int) -> None:
        line.is_connected, line.unanswered = event == zmq.EVENT_HANDSHAKE_SUCCEEDED, math.inf
        line.dropped = math.inf if line.is_connected else min(line.dropped, time.monotonic())
        self.was_turned_away |= bool(event & _FAILURES)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            assert self._endpoint.key
            if self._endpoint.is_a_jobs:
                raise ConnectionRefused(JOB_ENDED)
            raise ConnectionRefused(
                f"the coordinator {self._endpoint} refused the key {self._endpoint.key.name}: "
                "it is unknown there, or was revoked. Ask an admin for a new one."
            )

    def close(self) -> None:
        self._poll.close()
        for line in self._lines:
            line.close()


PeerSocket = LocalSocket | TcpSocket


def open_socket(context: zmq.Context[Socket], endpoint: Endpoint, identity: bytes) -> PeerSocket:
    return (TcpSocket if endpoint.key else LocalSocket)(context, endpoint, identity)
