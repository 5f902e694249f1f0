"""A worker's own payload folder, as its orders and reports drive it."""

import hashlib
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import trio
import trio.testing

from moorage_protocol import limits
from moorage_protocol.errors import PayloadGone
from moorage_protocol.host.daemon_config import WorkerPlan
from moorage_protocol.host.state_dir import Home
from moorage_protocol.limits import MIB
from moorage_protocol.model.work import Ending, Ref, Work
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.wire import messages as m
from moorage_workers.worker.transfer import cache
from moorage_workers.worker.transfer.staging import TransferStaging

pytestmark = pytest.mark.trio
SMALL = Ref("0" * 64, 10)


def ref_of(word, size=MIB):
    return Ref(hashlib.sha256(word.encode()).hexdigest(), size)


A, B, C, D = map(ref_of, "abcd")


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


class Worker:
    """It is its own transport. A job in `refused` is given nothing."""

    def __init__(self, root, nursery, name="w0", limit=3 * MIB):
        self.files = PayloadFiles(root / "fetched" / f"worker-{name}")
        self.files.folder.mkdir(parents=True)
        self.link, self.nursery = Mock(held={}), nursery
        self.link.is_background_checkpoint.return_value = False
        self.fetched, self.delivered, self.refused = [], [], set()
        self.gate, self.ticket = threading.Event(), 0
        self.gate.set()
        children = SimpleNamespace(nursery=nursery, poller=Mock())
        worker = Mock(files=self.files, link=self.link, children=children, state=Home(root))
        worker.plan = WorkerPlan(str(root), input_cache_limit=limit)
        worker.unstartable = lambda problem: (Ending("unstartable", detail=problem), None)
        self.staging = TransferStaging(worker, self, self.delivered.append)

    def fetch(self, job, ref, files, check):
        self.fetched.append(ref)
        while not self.gate.wait(0.005):
            check()
        if job in self.refused:
            raise PayloadGone("gone")
        files.path(ref.digest).write_bytes(bytes(ref.size))

    def send(self, ref, files, check):
        files.map(ref)

    async def settle(self):
        await until(lambda: not self.nursery.child_tasks)

    def dispatch(self, *uses, tenant="lab", job="job", input=SMALL, within=0, files=None):
        self.ticket += 1
        work = Work(job, tenant, "ann", "", "", input, "", uses=uses)
        files = uses + (input,) * (input != SMALL) if files is None else files
        self.link.held[self.ticket] = job
        self.staging.take(
            m.Dispatch(self.ticket, 1, work, "whole", b"", within=within, files=files)
        )
        return self.ticket

    def end(self, ticket):
        del self.link.held[ticket]
        self.staging.tidy()

    async def run(self, *uses, **how):
        ticket = self.dispatch(*uses, **how)
        await self.settle()
        self.end(ticket)

    def prefetch(self, *files, input=SMALL):
        names = tuple(f"lab/{ref.digest[:16]}" for ref in files)
        self.staging.prefetch(m.Prefetch((m.QueuedInputs("next", "lab", input, files, names),)))

    @property
    def stored(self):
        return {ref for ref in (A, B, C, D) if self.files.has(ref)}

    @property
    def reported(self):
        return self.link.cached.call_args.args[0]


@pytest.fixture
async def make(tmp_path):
    async with trio.open_nursery() as nursery:
        yield lambda *args, **how: Worker(tmp_path, nursery, *args, **how)


@pytest.fixture
def worker(make):
    return make()


async def test_the_least_recently_used_goes_before_a_fetch(worker):
    for ref in (A, B, C, A):
        await worker.run(ref)
    worker.gate.clear()
    worker.dispatch(D)
    await until(lambda: D in worker.fetched)
    assert worker.stored == {A, C}
    worker.gate.set()
    await worker.settle()
    assert worker.fetched == [A, B, C, D]
    assert worker.reported == {f"lab/{ref.digest[:16]}": MIB for ref in (A, C, D)}


async def test_what_attempts_name_stays_beyond_the_limit_until_they_end(worker):
    first, _ = worker.dispatch(A, B), worker.dispatch(C, D)
    await worker.settle()
    worker.staging.tidy()
    assert (worker.stored, len(worker.delivered)) == ({A, B, C, D}, 2)
    worker.end(first)
    assert worker.stored == {B, C, D}


async def test_room_is_made_on_a_disk_that_others_have_filled(make, monkeypatch):
    worker = make(limit=100 * MIB)
    await worker.run(A)
    await worker.run(B)

    def disk(_):
        return SimpleNamespace(total=20 * MIB, free=(3 - len(worker.stored)) * MIB)

    monkeypatch.setattr(shutil, "disk_usage", disk)
    await worker.run(C)
    assert worker.stored == {B, C}


async def test_the_number_of_files_and_their_age_are_bounded_too(worker, monkeypatch):
    monkeypatch.setattr(limits, "CACHED_FILES", 2)
    for ref in (A, B, C):
        await worker.run(ref)
    assert worker.stored == {B, C}
    monkeypatch.setattr(cache, "KEEP_SECONDS", 0)
    worker.staging.tidy()
    assert (worker.stored, worker.reported) == (set(), {})


async def test_a_result_is_kept_and_reported_and_a_checkpoint_or_an_input_is_not(worker):
    ticket = worker.dispatch(input=A)
    await worker.settle()
    for ref in (B, C):
        worker.files.path(ref.digest).write_bytes(bytes(ref.size))
    ending = Ending("succeeded", payload=B, checkpoint=C)
    worker.link.upload(m.Ended("job", ticket, ending), [C, B])
    assert worker.reported == {"lab/job/result": MIB}
    await worker.settle()
    worker.end(ticket)
    await worker.run(B)
    assert (worker.stored, worker.fetched) == ({B}, [A])


async def test_a_file_serves_only_the_tenants_that_it_was_fetched_for(make, monkeypatch):
    monkeypatch.setattr(cache, "lock_owner", lambda _: "alive")
    first, second = make(), make("w1")
    for tenant in ("lab", "lab", "shop", "shop"):
        await first.run(A, tenant=tenant)
    assert first.fetched == [A, A]
    await second.run(A, tenant="shop")
    assert (second.fetched, second.files.path(A.digest).stat().st_nlink) == ([], 2)
    await second.run(A, tenant="zoo")
    assert second.fetched == [A]


async def test_a_claim_on_another_tenants_file_gets_nothing_and_harms_nothing(worker):
    await worker.run(A)
    worker.refused.add("claim")
    claim = {"tenant": "shop", "job": "claim"}
    await worker.run(A, **claim)
    await worker.run(input=A, files=(), **claim)
    await worker.run(Ref(A.digest, 5), **claim)
    assert [call.args[1].status for call in worker.link.ended.call_args_list] == ["unstartable"] * 3
    await worker.run(A, within=99, **claim)
    assert [order.files for order in worker.delivered] == [(A,), ()]
    ticket = worker.dispatch(**claim)
    worker.link.upload(m.Ended("claim", ticket, Ending("succeeded", payload=A)), [A])
    await worker.run(A, **claim)
    assert worker.link.ended.call_count == 4
    worker.fetched.clear()
    await worker.run(A)
    assert (worker.fetched, worker.delivered[-1].files) == ([], (A,))


async def test_a_prefetch_waits_for_attempts_and_takes_only_spare_room(worker):
    worker.gate.clear()
    worker.dispatch(A)
    await until(lambda: worker.fetched)
    worker.prefetch(B, C, D)
    await trio.testing.wait_all_tasks_blocked(0.02)
    assert worker.fetched == [A]
    worker.gate.set()
    await worker.settle()
    worker.staging.tidy()
    assert (worker.fetched, worker.stored) == ([A, B, C], {A, B, C})


async def test_a_prefetch_goes_on_for_its_attempt_and_ends_without_one(worker):
    worker.gate.clear()
    worker.prefetch(A, input=A)
    await until(lambda: worker.fetched)
    ticket = worker.dispatch(input=A, job="next")
    worker.prefetch(B, input=B)
    await trio.sleep(0.05)
    worker.gate.set()
    await worker.settle()
    assert (worker.fetched, len(worker.delivered)) == ([A, B], 1)
    worker.gate.clear()
    worker.prefetch(C)
    await until(lambda: C in worker.fetched)
    worker.staging.prefetch(m.Prefetch())
    await worker.settle()
    worker.end(ticket)
    assert worker.stored == set()


async def test_an_erasure_waits_for_a_prefetch_and_takes_a_file_in_use_afterwards(worker):
    await worker.run(A)
    ticket = worker.dispatch(B)
    await worker.settle()
    worker.gate.clear()
    worker.prefetch(C)
    await until(lambda: C in worker.fetched)
    assert not worker.staging.purge()
    worker.gate.set()
    await until(worker.staging.purge)
    assert worker.stored == {B}
    worker.end(ticket)
    assert not [path for path in worker.files.folder.rglob("*") if path.is_file()]


async def test_an_erasure_empties_the_folder_of_a_worker_that_has_died(make, tmp_path):
    worker, other = make(), make("w1")
    (lock := Home(tmp_path).worker_lock("w1")).parent.mkdir(parents=True, exist_ok=True)
    hold = "import os, sys; os.lockf(1, os.F_LOCK, 0); print('w1', flush=True); sys.stdin.read()"
    with (
        lock.open("wb") as file,
        subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=file),  # noqa: ASYNC220
    ):
        await until(lambda: lock.stat().st_size)
        await other.run(A)
        assert worker.staging.purge()
        assert other.stored == {A}
    assert worker.staging.purge()
    assert other.stored == set()
