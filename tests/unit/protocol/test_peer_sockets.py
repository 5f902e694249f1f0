import contextlib
from types import SimpleNamespace

import zmq
from zmq.utils import z85

from moorage_protocol.host.state_dir import Home
from moorage_protocol.transport import peer_sockets
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.key_file import KeyFile
from tests.support.processes import until


def test_an_unanswered_hello_is_repeated_ever_more_rarely(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(peer_sockets, "time", clock)
    server_public, server_secret, public, secret = (
        z85.decode(each) for each in (*zmq.curve_keypair(), *zmq.curve_keypair())
    )
    with zmq.Context() as context, context.socket(zmq.ROUTER) as server:
        server.curve_server, server.curve_secretkey, server.rcvtimeo = True, server_secret, 60_000
        addresses = (f"tcp://127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}",)
        keys = {"secret": secret.hex(), "coordinator": server_public.hex(), "addresses": addresses}
        endpoint = Endpoint(Home(tmp_path), KeyFile("w", "worker", public.hex(), **keys), addresses)
        with contextlib.closing(peer_sockets.TcpSocket(context, endpoint, b"w:1")) as wire:
            until(lambda: wire.send(b"first") or wire.receive() or server.poll(50))
            for clock.now in (tenth / 10 for tenth in range(140)):
                wire.send(b"hello")
            wire.send(b"last")
            heard = list(iter(lambda: server.recv_multipart()[-1], b"last"))
    assert 6 <= heard.count(b"hello") <= 9
