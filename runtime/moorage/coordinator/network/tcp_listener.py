"""The socket for peers with a key, over TCP or in this host's jobs: CURVE, with an allow-list."""

import logging
import os
import socket
import time

import zmq
from zmq.utils import z85

from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.network.send_queues import SendQueues
from moorage.coordinator.network.transfer_server import TransferServer
from moorage.coordinator.peers.connections import KEYED
from moorage.coordinator.secret_files import read_or_make_secret
from moorage_protocol.errors import Error
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.transport import sockets
from moorage_protocol.transport.addresses import host_and_port, is_wildcard, resolve
from moorage_protocol.transport.sockets import NOBLOCK, Socket, has_input
from moorage_protocol.transport.trio_poller import TrioPoller
from moorage_protocol.wire import transfer_messages

log = logging.getLogger("moorage")

_ZAP = "inproc://zeromq.zap.01"
_IDENTITY = 66
_COMPLAIN_EVERY_SECONDS = 10.0
_ROUTES = 4096


def _bindable(address: str) -> str:
    """ZeroMQ listens on numbers and interfaces, and resolves no names."""
    host, port = host_and_port(address)
    if host == "*" or ":" in host:
        return address
    number = resolve(host)
    return f"tcp://[{number}]:{port}" if ":" in number else f"tcp://{number}:{port}"


def _own_address(listen: str) -> str:
    if not is_wildcard(listen):
        return listen
    return f"tcp://{socket.gethostname()}:{host_and_port(listen)[1]}"


class TcpListener:
    def __init__(
        self,
        context: zmq.Context[Socket],
        home: Home,
        config: CoordinatorConfig,
        link: TrioPoller,
        send_queues: SendQueues,
        transfers: TransferServer,
    ) -> None:
        self._send_queues = send_queues
        secret = read_or_make_secret(home.transport_key, "give everyone a new key")
        self._public = z85.decode(zmq.curve_public(z85.encode(secret))).hex()
        self._addresses: tuple[str, ...] = ()
        self._zap = context.socket(zmq.REP)
        self._zap.bind(_ZAP)
        self.socket = sockets.keyed_listener(context, secret)
        try:
            self.socket.bind(home.jobs_address)
        except zmq.ZMQError as error:
            log.warning("this host's jobs cannot connect: %s", error)
        if config.listen:
            self._listen(config)
        link.add_socket(self._zap)
        link.add_socket(self.socket)
        self._transfer_server = transfers
        self._routes: dict[bytes, bytes] = {}
        """By identity, the connection that it last spoke on."""
        self._prune_at, self._quiet_until = _ROUTES, 0.0

    def _listen(self, config: CoordinatorConfig) -> None:
        try:
            sockets.bind_tcp(self.socket, _bindable(config.listen))
        except (zmq.ZMQError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else os.strerror(error.errno or 0)
            raise Error(f"cannot listen on {config.listen}: {why}") from None
        self._addresses = config.advertise or (_own_address(config.listen),)
        log.info("listening on %s", config.listen)

    def introduce(self, coordinator: Coordinator) -> None:
        coordinator.keys.coordinator, coordinator.keys.addresses = self._public, self._addresses

    def check_keys(self, coordinator: Coordinator) -> None:
        """Answer the handshakes that wait. This is ZeroMQ's authentication protocol, ZAP."""
        while has_input(self._zap):
            version, request, _, host, _, mechanism, *proof = self._zap.recv_multipart()
            public = proof[0].hex() if mechanism == b"CURVE" and proof else ""
            is_known = coordinator.keys.listed(public) is not None
            if not is_known and (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _COMPLAIN_EVERY_SECONDS
                log.warning("refused the unknown or revoked key %s from %s", public, host.decode())
            status = b"200" if is_known else b"400"
            self._zap.send_multipart([version, request, status, b"", public.encode(), b""])

    def let_in_one(self, coordinator: Coordinator) -> bool:
        if not has_input(self.socket):
            return False
        route, *parts = self.socket.recv_multipart(NOBLOCK, copy=False)
        if len(parts) != 2 or len(parts[0]) > _IDENTITY or KEYED in (claim := parts[0].bytes):
            return True
        public = str(parts[1].get("User-Id"))
        if claim == transfer_messages.IDENTITY:
            self._transfer_server.receive(
                coordinator, coordinator.keys.valid(public), route.bytes, parts[1].bytes
            )
        elif public:
            identity = claim + KEYED + public.encode()
            self._routes[identity] = route.bytes
            coordinator.receive(identity, parts[1].bytes, public)
            if len(self._routes) > self._prune_at:
                self._routes = {
                    who: to for who, to in self._routes.items() if coordinator.knows(who)
                }
                self._prune_at = _ROUTES + 2 * len(self._routes)
        return True

    def send(self, identity: bytes, frame: bytes) -> None:
        if route := self._routes.get(identity):
            self._send_queues.send(self.socket, frame, route, identity)
