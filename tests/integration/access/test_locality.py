"""The caches of workers that share no directory with the coordinator."""

import os
import time

import pytest

import moorage
from moorage_protocol.limits import MIB
from moorage_protocol.model.events import CacheChanged, PrefetchOrdered
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_client import TransferClient
from tests.support.hosts import Hosts
from tests.support.processes import assert_verifies, logged, until

LIMIT = 8 * MIB


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Two workers, each with a key of its own."""
    root = tmp_path_factory.mktemp("locality")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(root / "laptop"))
        patch.setenv("MOORAGE_INPUT_CACHE_LIMIT", "8MiB")
        hosts = Hosts(root)
        try:
            for name in ("w0", "w1"):
                hosts.remote_worker(name, key=name)
            yield hosts
        finally:
            hosts.close()
    assert_verifies(hosts.dir)


@pytest.fixture(scope="module")
def ann(hosts):
    return hosts.client("ann", tenant="lab")


@pytest.fixture
def occupy(ann, tmp_path):
    """Gives a worker a job, which ends at the call that comes back with the worker's name."""
    gates = []

    def wait_for(gate):
        while not gate.exists():
            time.sleep(0.02)
        time.sleep(0.1)  # So that it never counts as short.

    def occupy():
        gates.append(gate := tmp_path / f"gate{len(gates)}")
        job = ann.submit(wait_for, gate)
        until(lambda: job.accepted() and job.explain().attempts)
        return job.explain().job.worker, lambda: (gate.touch(), job.result())

    yield occupy
    for gate in gates:
        gate.touch()


def folder(hosts, worker):
    return hosts.root / worker / "fetched" / f"worker-{worker}"


def copy(hosts, worker, stored):
    return folder(hosts, worker) / stored.target().digest


def large(hosts, worker):
    sizes = {}
    for path in folder(hosts, worker).glob("?" * 64):
        try:
            sizes[path.name] = path.stat().st_size
        except FileNotFoundError:
            continue
    return {name: size for name, size in sizes.items() if size >= MIB}


def last(job):
    job.result()
    return job.explain().attempts[-1]


def test_jobs_follow_objects_results_and_outputs_to_a_free_worker(hosts, ann, occupy, tmp_path):
    (folder := tmp_path / "project").mkdir()
    stored = ann.put(os.urandom(2 * MIB))
    first, release = occupy()
    other = last(result := ann.submit(bytes, 2 * MIB)).worker
    writing = ann.options(outputs="out", cwd=folder)
    files = writing.run(["sh", "-c", "head -c 2000000 /dev/urandom > out"])
    assert last(files).worker == last(ann.submit(len, stored)).worker == other != first
    inode = copy(hosts, other, stored).stat().st_ino
    release()
    for submit in (
        lambda: ann.submit(len, stored),
        lambda: ann.submit(len, result),
        lambda: ann.options(inputs=files, cwd=folder).run(["true"]),
    ):
        attempt = last(job := submit())
        assert (attempt.worker, attempt.rule) == (other, "inputs")
        assert "has most of its large inputs" in str(job.explain())
    assert copy(hosts, other, stored).stat().st_ino == inode
    assert not copy(hosts, first, stored).exists()


def test_a_cache_keeps_within_its_limit_and_a_larger_job_still_runs(hosts, ann, occupy):
    occupy()
    objects = [ann.put(os.urandom(3 * MIB)) for _ in range(4)]
    for stored in objects:
        worker = last(ann.submit(len, stored)).worker
        assert sum(large(hosts, worker).values()) <= LIMIT
    assert [copy(hosts, worker, each).exists() for each in objects] == [False, False, True, True]
    assert ann.submit(lambda *parts: sum(map(len, parts)), *objects).result() == 12 * MIB
    until(lambda: sum(large(hosts, worker).values()) <= LIMIT)


def test_inputs_arrive_while_a_long_job_runs_and_only_where_they_were_ordered(hosts, ann, occupy):
    releases = dict(occupy() for _ in range(2))
    objects = [ann.put(os.urandom(2 * MIB)) for _ in range(3)]
    jobs = [ann.submit(lambda data: time.sleep(0.1), each) for each in objects]
    until(jobs[-1].accepted)
    ordered = {event.job: event.worker for event in logged(hosts.dir, PrefetchOrdered)}
    older, younger = (ordered[job.id] for job in jobs[:2])
    until(lambda: copy(hosts, older, objects[0]).exists())
    until(lambda: copy(hosts, younger, objects[1]).exists())
    assert f"{younger} fetches its inputs" in str(jobs[1].explain())

    transfers = TransferClient(Endpoint.of("unused", hosts.key(younger, "worker")))

    def may_fetch(stored, job):
        return transfers.fetch(stored.target(), job.id, lambda _: None)

    assert [*map(may_fetch, objects, jobs)] == [False, True, False]
    assert not may_fetch(objects[0], jobs[1])

    inode = copy(hosts, younger, objects[1]).stat().st_ino
    releases[younger]()
    assert (last(jobs[1]).worker, last(jobs[1]).rule) == (younger, "prefetched")
    assert copy(hosts, younger, objects[1]).stat().st_ino == inode
    assert last(jobs[0]).worker == last(jobs[2]).worker == younger  # The other is still busy.
    assert not may_fetch(objects[1], jobs[1])


def test_a_large_argument_is_prefetched_and_goes_when_its_job_is_cancelled(hosts, ann, occupy):
    workers = [occupy()[0] for _ in range(2)]
    job = ann.submit(len, bytes(5 * MIB))

    def copies():
        return sum(size > 5 * MIB for name in workers for size in large(hosts, name).values())

    until(lambda: copies() == 1)
    job.cancel()
    until(lambda: copies() == 0)


def test_a_copy_serves_another_tenant_only_after_a_check_of_its_own(hosts, ann, occupy):
    occupy()
    stored = hosts.owner.put(os.urandom(2 * MIB))
    worker = last(hosts.owner.submit(len, stored)).worker
    path = hosts.dir / "payloads" / stored.target().digest
    whole = path.read_bytes()
    path.chmod(0o600)
    path.write_bytes(bytes(len(whole)))  # As if it were an upload that only claims this digest.
    try:
        with moorage.connect(hosts.dir, tenant="shop") as shop:
            assert "is damaged" in str(shop.submit(len, stored).exception())
        assert hosts.owner.submit(len, stored).result() == 2 * MIB
        assert copy(hosts, worker, stored).read_bytes() == whole
    finally:
        path.write_bytes(whole)


def test_placement_knows_the_caches_after_a_restart(hosts, ann, occupy):
    stored, (_, release) = ann.put(os.urandom(2 * MIB)), occupy()
    worker = last(ann.submit(len, stored)).worker
    release()
    before = len(logged(hosts.dir, CacheChanged))
    hosts.kill(hosts.active)
    hosts.restart()
    until(lambda: len({each.worker for each in logged(hosts.dir, CacheChanged)[before:]}) == 2)
    attempt = last(ann.submit(len, stored))
    assert (attempt.worker, attempt.rule) == (worker, "inputs")


def test_an_erasure_reaches_every_cached_copy(hosts):
    bob = hosts.client("bob", tenant="brief")
    stored = bob.put(os.urandom(2 * MIB))
    jobs = [bob.submit(lambda data: time.sleep(0.3) or data[::-1], stored) for _ in range(2)]
    workers = {last(job).worker for job in jobs}
    assert all(copy(hosts, worker, stored).exists() for worker in workers)
    bob.erase(tenant="brief")
    assert not [name for worker in ("w0", "w1") for name in large(hosts, worker)]
