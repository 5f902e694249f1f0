"""Limits and measurements on the host. Those of a device are in `outages/test_cards.py`."""

import os
import signal
import tempfile
import time

import numpy as np
import pytest

import moorage
from moorage import Needs
from moorage_protocol.limits import GIB, MIB
from moorage_protocol.model.events import AttemptEnded
from moorage_workers.worker.usage import readings
from tests.integration.isolation.shared_cluster import output
from tests.support.processes import assert_verifies, cli, cli_json, logged, until

CPUS = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    limits = {"scratch_limit": "8MiB", "max_processes": 10, "grace": 0.5}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OMP", "OPENBLAS", "MKL"):
            patch.delenv(f"{name}_NUM_THREADS", raising=False)
        with moorage.local(dir := tmp_path_factory.mktemp("s"), workers=2, cpu=True, **limits) as c:
            yield c
            c.cancel(c._lifetime.unfinished())
    assert_verifies(dir)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('head -c 20000000 /dev/urandom > "$TMPDIR/a"', "scratch space: its limit is 8.0 MiB"),
        (
            'exec 3> "$TMPDIR/a"; rm "$TMPDIR/a"; head -c 20000000 /dev/urandom >&3',
            "scratch space: its limit is 8.0 MiB",
        ),
        ("for i in $(seq 20); do sleep 600 & done", "processes: its limit is 10"),
        ("head -c 700000000 /dev/zero > /dev/shm/a", "host memory: its limit is 16.0 MiB"),
        (
            "for i in 1 2 3; do python -c 'b = b\"x\" * (300 << 20); input()' < /dev/ptmx & done",
            "host memory: its limit is 16.0 MiB",
        ),
    ],
    ids=["scratch", "deleted file", "processes", "shared memory", "memory of several"],
)
def test_a_command_that_overruns_fails_and_is_not_retried(client, script, said):
    job = client.options(needs="host_memory=16MiB", retries=2).run(
        ["sh", "-c", f"{script}\nsleep 600"]
    )
    with pytest.raises(moorage.LimitExceeded, match=f"{said}, and it reached"):
        job.result(60)
    assert job.info().attempts == 1


def test_a_neighbour_and_the_next_job_are_not_harmed(client, tmp_path):
    def hold(size, path):
        block = b"x" * size
        while not path.exists():
            time.sleep(0.02)
        return len(block)

    share = client.options(needs="memory=128MiB")
    honest, greedy = (share.submit(hold, size, tmp_path / "go") for size in (100 * MIB, GIB))
    assert isinstance(greedy.exception(60), moorage.LimitExceeded)
    (tmp_path / "go").touch()
    assert honest.result(60) == share.submit(hold, 100 * MIB, tmp_path).result(60)


def test_pages_that_forks_share_count_once(client):
    def forks():
        block = b"x" * (300 * MIB)
        for _ in range(4):
            if not os.fork():
                time.sleep(1.5)
                os._exit(0)
        for _ in range(4):
            os.wait()
        return len(block)

    assert client.options(needs="host_memory=320MiB").submit(forks).result(60) == 300 * MIB


def test_a_call_that_overruns_is_rolled_back(client):
    def grow(rows):
        rows.append(b"x" * (2 * GIB))
        signal.pause()

    with client.options(needs="host_memory=16MiB").session(list) as session:
        session.call("append", 1).result(60)
        assert isinstance(session.call(grow).exception(60), moorage.LimitExceeded)
        assert session.call("copy").result(60) == [1]


def test_jobs_have_the_cpus_and_threads_that_they_declared(client):
    def found():
        np.ones((400, 400)) @ np.ones((400, 400))
        return len(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"]

    share = str(max(CPUS // 2, 1))
    assert client.options(needs="cpu,cpus=1").submit(found).result(60) == (1, "1")
    assert client.submit(found).result(60) == (CPUS, share)
    assert client.options(needs=Needs(gpus=2)).submit(found).result(60) == (CPUS, share)
    assert output(client.options(needs="cpus=1").run(["env", "-i", "nproc"])) == "1\n"
    assert client.options(env={"OMP_NUM_THREADS": "7"}).submit(found).result(60)[1] == "7"


def test_use_shows_live_and_is_logged(client, tmp_path):
    def work(path):
        block = b"x" * (200 * MIB)
        while time.process_time() < 1:
            pass
        while not path.exists():
            time.sleep(0.1)
        return len(block), time.process_time()

    job = client.options(fresh=True, name="worker bee").submit(work, tmp_path / "go")
    (row,) = until(lambda: [r for r in client.top() if r.activity.idle_seconds > 1])
    assert (row.job, row.holds_gpu, row.activity.gpu_utilization) == (job.id, False, None)
    assert 200 * MIB < row.activity.host_memory < 300 * MIB
    assert job.info().usage.cpu_seconds > 0.9
    assert "worker bee" in cli("top", dir=client.dir).stdout
    assert cli_json("top", "--idle", "1s", dir=client.dir) == []
    (tmp_path / "go").touch()
    _, seconds = job.result(60)
    (usage,) = (e.ending.usage for e in logged(client.dir, AttemptEnded) if e.job == job.id)
    assert usage == job.info().usage
    assert usage.cpu_seconds == pytest.approx(seconds, abs=0.2)
    assert 200 * MIB < usage.peak_host_memory < 300 * MIB
    assert list(client.top()) == []


def test_the_hosts_shared_memory_is_no_jobs():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        os.pwrite(file.fileno(), b"x" * MIB, 0)
        assert readings.shared_memory_of(os.getpid()) == 0


def test_checkpoints_count_against_the_storage(client):
    client.set_tenant("saver", storage="2MiB")
    with moorage.connect(client.dir, tenant="saver") as saver:
        with saver.options(code=False, recovery="checkpoint").session(list) as session:
            session.call(lambda rows: rows.append(os.urandom(8 * MIB))).result(60)
            problem = until(lambda: session.call("__len__").exception(60), 30)
        assert "would pass its quota of 2.0 MiB" in str(problem)


def test_a_tenants_longest_time(client):
    client.set_tenant("brief", max_time="1s")
    with moorage.connect(client.dir, tenant="brief") as brief:
        assert isinstance(brief.run(["sleep", "600"]).exception(60), moorage.JobTimedOut)
        with pytest.raises(moorage.InvalidValue, match="has a max_time of 1"):
            brief.options(timeout="1h").submit(int).result(60)


def test_objects_count_before_a_tenants_first_job(client):
    with moorage.connect(client.dir, tenant="hoarder") as hoarder:
        hoarder.put(os.urandom(MIB))
    client.set_tenant("hoarder", storage="5MiB")
    until(lambda: any(t.name == "hoarder" and (t.stored or 0) > MIB for t in client.tenants()))


def test_a_tenants_storage_is_bounded_and_erasure_frees_it(client):
    def stored():
        return next(tenant.stored for tenant in client.tenants() if tenant.name == "small")

    client.set_tenant("small", storage="5MiB")
    with moorage.connect(client.dir, tenant="small") as connected:
        small = connected.options(code=False)
        kept = small.submit(os.urandom, 3 * MIB)
        kept.result(60)
        with pytest.raises(moorage.LimitExceeded, match=r"storage: its limit is 5\.0 MiB"):
            small.submit(os.urandom, 3 * MIB).result(60)
        with pytest.raises(moorage.InvalidValue, match=r"would pass its quota of 5\.0 MiB"):
            small.submit(len, os.urandom(3 * MIB)).result(60)
        assert len(client.submit(os.urandom, 6 * MIB).result(60)) == 6 * MIB
        small.erase([kept])
        until(lambda: (stored() or 0) < MIB)
        assert small.submit(len, os.urandom(3 * MIB)).result(60) == 3 * MIB
