import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import trio
from msgspec.structs import replace

from moorage_protocol.host.daemon_config import WorkerPlan
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.work import RETURNED, Gang, Ref, Work
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.wire import messages as m
from moorage_workers.worker.transfer.staging import TransferStaging

SESSION = 1


class Bench:
    """Staging whose fetches last until `arrive`, and heed no order to stop."""

    def __init__(self, root, nursery):
        self.files, self.delivered = PayloadFiles(root / "inbox"), []
        self.files.folder.mkdir()
        self.link, self.gate = Mock(held={}), threading.Event()
        self.began, self.ended = threading.Event(), trio.Event()
        poller = SimpleNamespace(wake=self.ended.set)
        children = SimpleNamespace(nursery=nursery, poller=poller)
        worker = Mock(files=self.files, link=self.link, children=children)
        worker.plan = WorkerPlan(str(root), input_cache_limit=100)
        worker.state, worker.sandboxes.home_of = Home(root), Home(root).of_tenant
        self.home = worker.state.of_tenant("lab")
        self.transfer_staging = TransferStaging(worker, self, self.delivered.append)

    def fetch(self, job, ref, files, check):
        self.began.set()
        self.gate.wait()
        files.path(ref.digest).write_bytes(bytes(ref.size))

    def stored(self):
        return [path for path in self.files.folder.rglob("*") if path.is_file()]

    async def arrive(self):
        self.gate.set()
        await self.ended.wait()

    def dispatch(self, ticket, large=False, within=0, rank=None, **more):
        ref = Ref(f"{ticket:064}", 10)
        work = Work(f"job{ticket}", "lab", "ann", "", "", ref, "", **more)
        files = (ref,) if large else ()
        order = m.Dispatch(ticket, 1, work, "whole", None, within=within, rank=rank, files=files)
        self.link.held[ticket] = work.id
        self.transfer_staging.take(order)
        return order


@pytest.fixture
async def bench(tmp_path, nursery):
    yield (bench := Bench(tmp_path, nursery))
    bench.gate.set()


@pytest.mark.trio
async def test_a_call_that_is_stopped_in_its_sequence_never_starts_and_delays_no_other(bench):
    bench.dispatch(2, large=True, within=SESSION)
    small = bench.dispatch(3, within=SESSION)
    bench.dispatch(4, large=True, within=SESSION)
    bench.transfer_staging.take(m.Stop(2))
    bench.link.ended.assert_called_once_with(2, RETURNED, sequence=SESSION)
    assert bench.delivered == [small]


@pytest.mark.trio
async def test_a_worker_that_only_holds_its_device_for_a_gang_fetches_nothing(bench):
    rank = m.Rank(1, 1, 2, 0, "host", 0, ("", ""))
    order = bench.dispatch(2, large=True, rank=rank, gang=Gang(2, True, True))
    assert bench.delivered == [order]


@pytest.mark.trio
async def test_what_a_stopped_runner_wrote_is_deleted_once_nothing_runs(bench):
    bench.dispatch(2)
    unreported = bench.files.store_file([b"result"])
    (bench.files.folder / "draft-00").touch()
    bench.transfer_staging.tidy()
    assert bench.files.has(unreported)
    bench.link.held.clear()
    bench.transfer_staging.tidy()
    assert not bench.stored()


@pytest.mark.trio
async def test_a_file_that_arrives_after_its_attempt_went_back_is_deleted(bench):
    bench.dispatch(2, large=True)
    bench.dispatch(3)
    await trio.to_thread.run_sync(bench.began.wait)
    bench.transfer_staging.take(m.Stop(2))
    del bench.link.held[2]
    bench.transfer_staging.tidy()
    await bench.arrive()
    bench.transfer_staging.tidy()
    assert not bench.stored()


@pytest.mark.trio
async def test_a_job_too_short_to_be_seen_running_counts_as_a_use(bench):
    ref = bench.files.store_file([b"code"])
    (unpacked := bench.home.code / ref.digest).mkdir(parents=True)
    for path in (unpacked, bench.files.path(ref.digest)):
        os.utime(path, (0, 0))
    work = Work("job", "lab", "ann", "", "", Ref("0" * 64, 1), "", snapshot=ref)
    bench.transfer_staging.take(m.Dispatch(2, 1, work, "whole", b"x", files=(ref,)))
    await bench.arrive()
    bench.transfer_staging.tidy()
    assert bench.files.has(ref)
    assert unpacked.is_dir()


@pytest.mark.trio
async def test_at_a_shutdown_calls_go_back_through_their_session(bench):
    calls = [bench.dispatch(2, large=True, within=SESSION), bench.dispatch(3, within=SESSION)]
    bench.dispatch(4, large=True)
    bench.transfer_staging.hand_back_all()
    bench.link.ended.assert_called_once_with(4, RETURNED)
    assert bench.delivered == [replace(call, files=()) for call in calls]
