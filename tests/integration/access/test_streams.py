"""Large payloads on the transfer port: directly, through a tunnel, and with bad input."""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import moorage
from moorage.coordinator.network import folder_transfers
from moorage_protocol.errors import StoreFull
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.limits import MIB
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.transport import stream_transfer, transfer_line
from moorage_protocol.transport.addresses import host_and_port
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.stream_socket import GREETING, HELLO, Broken, StreamSocket
from moorage_protocol.transport.transfer_client import TransferClient
from moorage_protocol.transport.transfer_line import Line, read_reply
from moorage_protocol.wire.transfer_messages import RECORD, Get, Put
from tests.support.hosts import Hosts, free_address
from tests.support.processes import cli, until

TEXT = b"words that no relay may read. "
TUNNEL = "127.0.0.2"


def payload(size=9 * MIB + 1):
    data = (os.urandom(16) + TEXT * (size // len(TEXT) + 1))[:size]
    return Ref(hashlib.sha256(data).hexdigest(), size), data


def endpoint(hosts, name="ann", *addresses):
    return Endpoint.of("unused", hosts.key(name, tenant=name), addresses)


def fetched(transfers, ref):
    pieces = []
    assert transfers.fetch(ref, "", pieces.append)
    return b"".join(pieces)


def ask(hosts, request, name="ann"):
    with contextlib.closing(Line(endpoint(hosts, name), lambda: None, lambda: None)) as line:
        return line.ask(request)


def ticket_to_send(hosts, ref, name="ann"):
    return ask(hosts, Put(ref, "upload", wants_ticket=True), name).ticket


@contextlib.contextmanager
def opened(ticket, secret=None):
    with socket.create_connection(("127.0.0.1", ticket.port)) as connection:
        stream = StreamSocket(connection, secret or ticket.secret, 60, lambda: None)
        stream.introduce(ticket.id)
        yield stream


@pytest.fixture(autouse=True)
def _no_port_is_avoided(monkeypatch):
    monkeypatch.setattr(transfer_line, "_avoid_streams_until", {})


@pytest.fixture(scope="module")
def port(hosts):
    return ticket_to_send(hosts, payload()[0]).port


class Relay:
    """Passes a port of `TUNNEL` on. It inverts the byte at `damage`, each way of a connection."""

    def __init__(self, port, damage=-1):
        self._listener, self._port = socket.create_server((TUNNEL, port)), port
        self.seen, self.connections, self._damage = [], 0, damage
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                self.connections += 1
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, socket.create_connection(("127.0.0.1", self._port)) as far:
            (back := threading.Thread(target=self._copy, args=(far, near), daemon=True)).start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, target):
        at = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(MIB)):
                if at <= self._damage < at + len(data):
                    data[self._damage - at] ^= 0xFF
                at += len(data)
                self.seen.append(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def tunnel(hosts):
    """To the coordinator's main port alone."""
    _, main = host_and_port(hosts.address)
    with contextlib.closing(Relay(main)) as relay:
        relay.transfers = TransferClient(endpoint(hosts, "ann", f"tcp://{TUNNEL}:{main}"))
        yield relay


def round_trip(transfers):
    ref, data = payload()
    cuts = [0, 5, 5, RECORD, 3 * RECORD + 7, len(data)]
    transfers.send(ref, [data[a:b] for a, b in itertools.pairwise(cuts)])
    assert fetched(transfers, ref) == data
    return ref.size


def test_both_ways_go_in_a_stream_that_shows_nothing(tunnel, port):
    with contextlib.closing(Relay(port)) as relay:
        size = round_trip(tunnel.transfers)
    assert len(seen := b"".join(relay.seen)) > 2 * size > 100 * sum(map(len, tunnel.seen))
    assert TEXT not in seen


@pytest.mark.parametrize("damage", [3, 20, 37, 1000, 3 * RECORD])
def test_a_changed_byte_is_noticed_and_the_transfer_goes_on(tunnel, port, damage):
    with contextlib.closing(Relay(port, damage)) as relay:
        round_trip(tunnel.transfers)
    assert relay.connections > 2 if damage > RECORD else relay.connections == 1


@pytest.mark.parametrize("state", ["closed", "filtered", "silent"])
def test_one_port_is_enough_and_the_other_is_tried_once(tunnel, port, state, caplog):
    caplog.set_level("DEBUG", "moorage")
    with contextlib.ExitStack() as stack:
        if state != "closed":
            other = stack.enter_context(socket.create_server((TUNNEL, port), backlog=0))
        if state == "filtered":  # A full backlog drops packets, as a firewall does.
            stack.enter_context(socket.create_connection((TUNNEL, port)))
        size = round_trip(tunnel.transfers)
        if state == "silent":
            assert stack.enter_context(other.accept()[0]).recv(1) == b""
    assert sum(map(len, tunnel.seen)) > 2 * size
    assert caplog.text.count("a stream to port") == 1


def test_a_ticket_needs_its_secret_and_is_good_once(hosts):
    ticket = ticket_to_send(hosts, payload()[0])
    with pytest.raises(Broken, match="closed"), opened(ticket, bytes(32)):
        pass
    with opened(ticket), pytest.raises(Broken, match="closed"), opened(ticket):
        pass


def test_no_ticket_is_given_for_what_a_key_may_not_fetch(hosts):
    ref, data = payload()
    TransferClient(endpoint(hosts)).send(ref, [data])
    assert ask(hosts, get := Get(ref, 0, wants_ticket=True)).ticket
    for name in ("bob", "fleet"):
        assert (reply := ask(hosts, get, name)).status == "missing"
        assert not reply.ticket


def test_a_stream_ends_with_its_key(hosts):
    ref, data = payload()
    with opened(ticket_to_send(hosts, ref, "leaver")) as stream:
        unused = ticket_to_send(hosts, ref, "leaver")
        stream.send(data[:RECORD])
        assert read_reply(stream.receive()).offset == RECORD
        hosts.owner.keys.revoke("leaver")
        stream.patience_seconds = 20  # Less than the coordinator's own.
        with pytest.raises(Broken, match="closed"):
            stream.receive()
    with pytest.raises(Broken, match="closed"), opened(unused) as stream:
        stream.receive()


@pytest.mark.parametrize("extra", [b"", b"more"])
def test_bytes_that_are_not_those_claimed_are_refused(hosts, extra):
    ref, data = payload()
    with pytest.raises(moorage.PayloadError, match="does not match its digest"):
        TransferClient(endpoint(hosts)).send(ref, [data + extra if extra else data[::-1]])
    assert not (hosts.dir / "payloads" / ref.digest).exists()


@pytest.mark.parametrize("size", [0, RECORD + 1])
def test_a_record_of_a_wrong_size_ends_its_stream(hosts, size):
    with opened(ticket_to_send(hosts, payload()[0])) as stream:
        with contextlib.suppress(Broken):
            stream.send(bytes(size))
        with pytest.raises(Broken, match=r"closed|reset"):
            stream.receive()


def test_strangers_hold_up_no_stream(tunnel, port):
    with contextlib.ExitStack() as stack:
        strangers = []
        for said in (b"", b"GET / HTTP/1.1\r\n", os.urandom(HELLO)) * 100:
            strangers.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)))
            assert strangers[-1].recv(100) == GREETING
            strangers[-1].send(said)
        with contextlib.closing(Relay(port)) as relay:
            assert 2 * round_trip(tunnel.transfers) < sum(map(len, relay.seen))
        assert {stranger.recv(100) for stranger in strangers} == {b""}


def test_a_key_leaves_streams_to_others_and_goes_on_without(hosts):
    ref, _ = payload()
    with contextlib.ExitStack() as stack:
        for _ in range(32):
            if ticket := ticket_to_send(hosts, ref, "greedy"):
                stack.enter_context(opened(ticket))
        assert not ticket_to_send(hosts, ref, "greedy")
        assert ticket_to_send(hosts, ref)
        round_trip(TransferClient(endpoint(hosts, "greedy")))
    until(lambda: ticket_to_send(hosts, ref, "greedy"))


def test_streams_go_on_after_the_coordinator_hangs_and_is_replaced(hosts):
    (old, kept), (new, data) = payload(64 * MIB), payload(64 * MIB)
    stalls, pieces, go_on = [], [], threading.Event()
    transfers = TransferClient(endpoint(hosts), lambda: stalls.append(threading.get_ident()))
    transfers.send(old, [kept])
    before = set(hosts.dir.glob("payloads/draft-*"))

    def has_begun():
        return any(p.stat().st_size for p in set(hosts.dir.glob("payloads/draft-*")) - before)

    def hold_back(condition):
        time.sleep(0 if go_on.is_set() else 0.005)
        assert not condition() or go_on.wait(60)

    with ThreadPoolExecutor(2) as pool:
        check = functools.partial(hold_back, lambda: pieces)
        fetching = pool.submit(transfers.fetch, old, "", pieces.append, check)
        sending = pool.submit(transfers.send, new, [data], functools.partial(hold_back, has_begun))
        until(lambda: pieces and has_begun())
        hosts.active.send_signal(signal.SIGSTOP)
        stalls.clear()
        go_on.set()
        until(lambda: len(set(stalls)) == 2)
        hosts.kill(hosts.active)
        hosts.restart()
        assert fetching.result()
        sending.result()
    assert b"".join(pieces) == kept
    assert fetched(transfers, new) == data


@pytest.mark.parametrize("is_wanted", [True, False])
def test_the_port_can_be_chosen_or_left_out(tmp_path, monkeypatch, is_wanted):
    _, chosen = host_and_port(free_address())
    monkeypatch.setenv("MOORAGE_TRANSFER_PORT", str(chosen) if is_wanted else "none")
    with contextlib.closing(Hosts(tmp_path)) as hosts:
        ticket = ticket_to_send(hosts, payload()[0])
        assert ticket.port == chosen if is_wanted else not ticket
        round_trip(TransferClient(endpoint(hosts)))


def test_a_port_that_is_taken_or_no_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for value, why in ((taken.getsockname()[1], "already in use"), (70000, "is not a port")):
            env = {"MOORAGE_TRANSFER_PORT": str(value)}
            done = cli("coordinator", "--listen", free_address(), dir=tmp_path, env=env)
            assert done.returncode
            assert why in done.stderr
            assert "transfer_port" in done.stderr.lower()


def test_a_disk_that_fills_during_a_stream_is_reported(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder_transfers, "write_back", lambda: no_room)
    (ref, data), replies = payload(40 * MIB), queue.SimpleQueue()
    config = CoordinatorConfig(listen=(address := free_address()))
    folder = folder_transfers.FolderTransfers(
        PayloadFiles(tmp_path),
        config,
        lambda: folder.review(lambda _: True),
        lambda _, reply: replies.put(reply),
    )
    with contextlib.closing(folder):
        folder.take(b"", Key("ann", "client", "0" * 64), Put(ref, "upload", wants_ticket=True))
        line = Mock(address=address, reply_seconds=2, patience_seconds=60)
        records = [(at, data[at : at + RECORD]) for at in range(0, ref.size, RECORD)]
        with pytest.raises(StoreFull, match="No space left"):
            stream_transfer.send(line, replies.get(timeout=60).ticket, records)
    assert not any(tmp_path.iterdir())
