"""The sockets of a coordinator that serves. A standby has none, so peers look elsewhere."""

import contextlib
import hmac
import time

import zmq

from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.network.connection_limit import ConnectionLimit
from moorage.coordinator.network.send_queues import SendQueues
from moorage.coordinator.network.tcp_listener import TcpListener
from moorage.coordinator.network.transfer_server import OpenTransfers, TransferServer
from moorage.coordinator.payload_access import OWNER
from moorage.coordinator.peers.connections import KEYED
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import TOKEN_SIZE, Home
from moorage_protocol.limits import PROTOCOL
from moorage_protocol.transport import sockets
from moorage_protocol.transport.sockets import NOBLOCK, Socket, has_input
from moorage_protocol.transport.trio_poller import TrioPoller
from moorage_protocol.wire import frames, transfer_messages, versions

_CYCLE_SECONDS = 0.01
"""For how many seconds frames are gathered into one batch, while more keep arriving."""
_NO_TOKEN = "it has not shown run/token of the state directory. Only its owner can read that."


class Listeners:
    def __init__(self, home: Home, config: CoordinatorConfig, transfers: OpenTransfers) -> None:
        # A second thread keeps the encryption of a large payload from delaying everyone.
        self._context: zmq.Context[Socket] = zmq.Context(2 if config.listen else 1)
        self.poller = TrioPoller(brief=0.05)  # The only other task waits for a signal.
        self._send_queues = SendQueues()
        self._token = home.token()
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_sockets)
            self._transfers = TransferServer(transfers, self.poller.wake)
            undo.callback(self._transfers.close)
            self._tcp = TcpListener(
                self._context, home, config, self.poller, self._send_queues, self._transfers
            )
            self._local = sockets.listen(self._context, home.address)
            undo.pop_all()
        self._connections = ConnectionLimit(self.poller)
        for socket in (self._local, self._tcp.socket):
            self._connections.watch(socket)
        self.poller.add_socket(self._local)

    def let_in(self, coordinator: Coordinator) -> bool:
        """Give `coordinator` the frames of one cycle. True if a peer has hung up."""
        tcp, until = self._tcp, time.monotonic() + _CYCLE_SECONDS
        self._send_queues.review()
        coordinator.throttle.behind, coordinator.crowding = (
            self._send_queues.behind,
            self._connections.problem,
        )
        tcp.introduce(coordinator)
        tcp.check_keys(coordinator)
        while self._let_in_one(coordinator) | tcp.let_in_one(coordinator):
            if time.monotonic() > until:
                break
        self._transfers.review(coordinator)
        if coordinator.throttle.is_busy:
            self.poller.wake()
        hung_up, self._connections.has_lost_one = self._connections.has_lost_one, False
        return hung_up

    def _let_in_one(self, coordinator: Coordinator) -> bool:
        if not has_input(socket := self._local):
            return False
        identity, frame = socket.recv(NOBLOCK), socket.recv(NOBLOCK, copy=False)
        if not hmac.compare_digest(identity[-TOKEN_SIZE:], self._token):
            self._turn_away(identity, frame.bytes)
        elif identity.startswith(transfer_messages.IDENTITY):
            self._transfers.receive(coordinator, OWNER, identity, frame.bytes)
        elif not frame.more:
            coordinator.receive(identity[:-TOKEN_SIZE], frame.bytes)
        while frame.more:
            frame = socket.recv(NOBLOCK, copy=False)
        return True

    def _turn_away(self, route: bytes, frame: bytes) -> None:
        """The coordinator hears nothing of a peer without the token."""
        with contextlib.suppress(*frames.Undecodable):
            header, _ = frames.unpack(frame)
            is_ours = header.version == PROTOCOL
            why = _NO_TOKEN if is_ours else versions.mismatch(header.version, PROTOCOL)
            refusal = frames.pack(frames.Header(frames.Kind.REFUSED, 0, header.connection), why)
            sockets.try_send(self._local, refusal, route)

    def send(self, outgoing: list[tuple[bytes, bytes]]) -> None:
        """Call this after each commit, also with nothing to send."""
        for identity, data in outgoing:
            if KEYED in identity:
                self._tcp.send(identity, data)
            else:
                self._send_queues.send(self._local, data, identity + self._token, identity)
        for _ in range(len(self._transfers.replies)):
            route, frame = self._transfers.replies.popleft()
            is_local = route.startswith(transfer_messages.IDENTITY)
            self._send_queues.send(
                self._local if is_local else self._tcp.socket, frame, route, route
            )

    def _close_sockets(self) -> None:
        self._context.destroy()
        self.poller.close()

    def close(self) -> None:
        self._transfers.close()
        self._close_sockets()
