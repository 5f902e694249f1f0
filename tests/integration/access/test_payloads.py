"""Work between a client, a coordinator and workers that share no directory."""

import contextlib
import functools
import hashlib
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
import trio

import moorage
from moorage.coordinator.network.folder_transfers import FolderTransfers
from moorage.coordinator.network.transfer_server import TransferServer
from moorage_protocol import limits
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.model.events import SessionSaved
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_client import TransferClient
from moorage_protocol.wire.transfer_messages import PIECE, WINDOW, Put, Reply
from tests.support.checkpoints import tiny
from tests.support.processes import logged, until


@pytest.fixture(scope="module")
def ann(hosts):
    return hosts.client("ann", tenant="lab")


def fetched(hosts, worker="w0"):
    return {path.name for path in (hosts.root / worker / "fetched" / f"worker-{worker}").iterdir()}


@pytest.mark.parametrize("size", [limits.INLINE_PAYLOAD, PIECE, 3 * WINDOW * PIECE + 1])
def test_large_arguments_and_results_cross_and_only_results_leave_a_copy(hosts, ann, size):
    ann.submit(np.invert, 0).result()  # Its code stays for later jobs.
    data, before = np.frombuffer(os.urandom(size), np.uint8), fetched(hosts)
    job = ann.submit(np.invert, data)
    assert np.array_equal(job.result(), ~data)
    until(lambda: fetched(hosts) - before == {job.explain().attempts[-1].ending.payload.digest})
    assert not (hosts.root / "laptop" / "moorage").exists()


def test_objects_dependencies_and_code_reach_the_worker(ann, tmp_path):
    stored, first = ann.put(b"x" * PIECE), ann.submit(bytes, PIECE)
    assert ann.submit(lambda a, b: len(a + b), stored, first).result() == 2 * PIECE
    (tmp_path / "shipped.py").write_text("import os; print(os.environ['MOORAGE_CONNECT'])")
    job = ann.options(code=tmp_path).run([sys.executable, "-m", "shipped"])
    assert job.result() == 0
    assert job.logs().startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("recovery", ["auto", "replay", "checkpoint"])
def test_a_session_keeps_its_order_and_moves_between_hosts(hosts, ann, recovery):
    class Digest:
        def __init__(self, start):
            self.value, self.ballast = start[:8], start

        def add(self, data):
            self.value = hashlib.sha256(self.value + data).digest()
            return self.value

    hosts.owner.drain("w0", wait=True)
    doomed = hosts.remote_worker("w1")
    start = os.urandom(PIECE)
    stored = os.urandom(100)
    steps = [os.urandom(size) for size in (4 * PIECE, 1, 2, PIECE, 3)] + [stored]
    twin = Digest(start)
    with ann.options(recovery=recovery).session(Digest, start) as session:
        calls = [session.call("add", ann.put(s) if s is stored else s) for s in steps]
        assert [call.result() for call in calls] == [twin.add(step) for step in steps]
        hosts.kill(doomed)
        successor = hosts.remote_worker("w1")
        assert session.call("add", b"again").result() == twin.add(b"again")
        hosts.owner.drain("w0", undo=True)
        successor.terminate()
        assert successor.wait(60) == 0
        assert session.call("add", b"moved").result() == twin.add(b"moved")


def test_background_checkpoints_cross_and_leave_no_copy(hosts, ann):
    def step(state):
        state["head"] = os.urandom(2 << 20)
        return len(state["head"])

    ann.submit(step, {}).result()  # Its code stays for later jobs.
    saved, before = len(logged(hosts.dir, SessionSaved)), fetched(hosts)
    with ann.options(checkpoint_every=1).session(dict, frozen=bytearray(os.urandom(8 << 20))) as s:
        until(lambda: s.call(step).result() and len(logged(hosts.dir, SessionSaved)) > saved + 3)
        digest = s.call(lambda state: hashlib.sha256(state["head"]).digest()).result()
        assert len(fetched(hosts) - before) <= 4  # Its input, and its first and latest checkpoint.
        s.park()
        assert s.call(lambda state: hashlib.sha256(state["head"]).digest()).result() == digest
        assert "replayed" not in str(s.explain())
    until(lambda: fetched(hosts) <= before)


def test_a_chat_reads_and_writes_its_transcript_from_afar(ann, tmp_path):
    with ann.chat(tiny(tmp_path)) as chat:
        first = chat.say("Hello", max_tokens=4, temperature=0).result()
        second = chat.say("And then", max_tokens=4, temperature=0).result()
        assert second.prompt_tokens > first.prompt_tokens
        assert len(chat.messages()) == 4


def test_transfers_and_jobs_wait_through_a_restart(hosts, ann, tmp_path):
    def held_back(data, gate):
        while not gate.exists():
            time.sleep(0.02)
        return data[::-1]

    data = os.urandom(2 * WINDOW * PIECE)
    job = ann.submit(held_back, data, tmp_path / "gate")
    until(lambda: job.accepted() and job.explain().job.state == "running")
    with ThreadPoolExecutor(1) as thread:
        hosts.active.send_signal(signal.SIGSTOP)
        later = thread.submit(ann.submit, len, data)
        (tmp_path / "gate").touch()
        hosts.kill(hosts.active)
        hosts.restart()
        assert later.result().result() == len(data)
    assert job.result() == data[::-1]
    assert len(job.explain().attempts) == 1


def test_a_timeout_holds_while_a_finished_job_cannot_be_fetched(hosts, ann):
    def fail(size):
        raise ValueError(bytes(size))

    value, failure = jobs = ann.submit(bytes, PIECE), ann.submit(fail, PIECE)
    wait(jobs)
    waits = (
        lambda: value.result(0.1),
        lambda: trio.run(moorage.aio.Job(failure).exception, 0.1),
    )
    hosts.active.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        try:
            patient = thread.submit(value.result)
            until(value._reading.locked)
            for attempt in waits:
                with pytest.raises(TimeoutError, match="its result does not arrive"):
                    attempt()
        finally:
            hosts.active.send_signal(signal.SIGCONT)
    assert patient.result() is value.result()
    assert value.result() == failure.exception().args[0] == bytes(PIECE)


def test_a_payload_that_is_too_large_or_not_what_it_claims_is_refused(hosts):
    transfers = TransferClient(Endpoint.of("unused", hosts.key("ann", tenant="lab")))
    with pytest.raises(moorage.PayloadError, match=r"the limit is 64\.0 GiB"):
        transfers.send(Ref("a" * 64, limits.PAYLOAD + 1), [b""])
    with pytest.raises(moorage.PayloadError, match="does not match its digest"):
        transfers.send(Ref("a" * 64, 3), [b"abc"])
    with pytest.raises(moorage.PayloadError, match="is not a digest"):
        transfers.send(Ref("../" + "a" * 61, 3), [b"abc"])
    assert not (hosts.dir / "payloads" / ("a" * 64)).exists()


def test_a_damaged_file_fails_its_job_by_name(hosts, ann):
    stored = ann.put(os.urandom(PIECE))
    path = hosts.dir / "payloads" / stored.target().digest
    whole = path.read_bytes()
    path.chmod(0o600)
    path.write_bytes(bytes(len(whole)))
    with pytest.raises(moorage.StartFailed, match="is damaged"):
        ann.submit(len, stored).result()
    path.write_bytes(whole)


def test_an_upload_that_would_fill_the_disk_is_refused_before_it_starts(tmp_path, monkeypatch):
    disk = shutil.disk_usage(tmp_path)._replace(free=100 * limits.MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    put = msgspec.msgpack.encode(Put(Ref("a" * 64, 200 * limits.MIB), "upload"))
    folder = functools.partial(FolderTransfers, PayloadFiles(tmp_path), CoordinatorConfig())
    with contextlib.closing(TransferServer(folder, lambda: None)) as transfers:
        transfers.receive(Mock(), Key("ann", "admin", "0" * 64, ""), b"route", put)
        until(lambda: transfers.replies)
        assert not any(tmp_path.iterdir())
    reply = msgspec.msgpack.decode(transfers.replies[0][1], type=Reply)
    assert reply.status == "full"
    assert "has only 100" in reply.problem


def test_code_is_sent_again_after_an_erasure_took_it(ann, tmp_path):
    (tmp_path / "erased.py").touch()
    shipping = ann.options(code=tmp_path)
    jobs = [shipping.run(["true"]) for _ in range(2)]
    assert [job.result() for job in jobs] == [0, 0]
    ann.erase(jobs)
    assert shipping.run(["true"]).result() == 0


def test_explaining_a_large_error_reads_only_its_text(hosts, ann):
    def fail():
        error = ValueError("too heavy")
        error.ballast = bytes(2 * limits.MIB)
        raise error

    job = ann.submit(fail)
    assert len(job.exception().ballast) == 2 * limits.MIB
    path = hosts.dir / "payloads" / job._finished.outcome.ending.payload.digest
    whole = path.read_bytes()
    path.chmod(0o600)
    path.write_bytes(whole[:-100] + b"x" * 100)
    assert "too heavy" in job.explain().error
    path.write_bytes(whole)


def test_a_session_that_is_placed_as_it_is_parked_gets_its_new_checkpoint(hosts, ann):
    hosts.owner.drain("w0", wait=True)
    leaving = hosts.remote_worker("w1")
    with ann.options(recovery="none").session(list) as session:
        session.call("append", 1).result()
        hosts.owner.drain("w0", undo=True)
        leaving.terminate()
        assert leaving.wait(60) == 0
        assert session.call("copy").result() == [1]
