"""Placement by where the inputs are, and who fetches for the jobs that wait."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from moorage.audit.checks.rules import Broken, Rules
from moorage.core.explain.jobs import explain_job
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import State
from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.limits import GIB, MIB
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending, Ref
from tests.support.fleets import Core, report


def stored(name, mib=10):
    return Ref(name.ljust(64, "0"), mib * MIB)


DATA, MORE = stored("data"), stored("more", 30)


def fleet(*names, model="a10"):
    core = Core()
    for name in names:
        join(core, name, report(model))
    return core


def join(core, name, offered, **how):
    core.join(name, offered, **how)
    core.record(e.CacheChanged(name))


def cache(core, worker, *refs, tenant="default"):
    core.record(e.CacheChanged(worker, tuple((f"{tenant}/{r.digest[:16]}", r.size) for r in refs)))


def where(core, job):
    placed = core.state.jobs[job].attempts[-1].placed
    return placed.workers[0], placed.rule


def on(core, worker):
    return [job.work.id for job in core.cluster.fleet.loads[worker].jobs.values()]


def orders(core):
    return {job: prefetch.worker for job, prefetch in core.state.prefetches.items()}


def busy(*names, jobs="", **fields):
    """Each worker runs a job of its own name, and each of `jobs` waits with an input of its own."""
    core = fleet(*names)
    for name in names:
        core.submit(name)
    for job in jobs:
        core.submit(job, uses=(stored(job),), **fields)
    return core


def test_the_worker_with_most_bytes_wins_and_explain_says_so():
    core = fleet("w0", "w1", "w2", "w3")
    cache(core, "w1", DATA)
    cache(core, "w2", MORE)
    cache(core, "w3", DATA, MORE, tenant="other")
    for job in "abc":
        core.submit(job, uses=(DATA, MORE))
    assert [where(core, job) for job in "abc"] == [
        ("w2", "inputs"),
        ("w1", "inputs"),
        ("w0", "idle"),
    ]
    (attempt,) = explain_job(core.cluster, core.state.jobs["a"], None, None).attempts
    assert attempt.notes == ("the worker had 30.0 MiB of its inputs",)


def test_a_dependent_follows_a_large_result():
    core = busy("w0", "w1")
    core.submit("next", after=("w1",))
    core.end("w0")
    core.record(e.CacheChanged("w1", (("default/w1/result", DATA.size),)))
    ticket = core.state.jobs["w1"].attempts[-1].ticket
    core.record(e.AttemptEnded("w1", ticket, "w1", Ending("succeeded", 10**6, DATA)))
    assert where(core, "next") == ("w1", "inputs")


@pytest.mark.parametrize(
    ("offered", "fact", "wins"),
    [
        (report("a10", labels=(("rack", "2"),)), None, True),
        (report("h100"), None, False),
        (report("cpu"), None, False),
        (report("a10"), e.DrainRequested("w1", "ann"), False),
        (report("a10"), e.MemoryChanged("w1", 8 * GIB), False),
        (report("a10"), e.EngineReported("w1", "engine"), False),
    ],
)
def test_only_a_worker_that_is_otherwise_as_good_is_preferred(offered, fact, wins):
    core = fleet("w0")
    join(core, "w1", offered)
    cache(core, "w1", DATA)
    if fact:
        core.record(fact)
    core.submit("job", uses=(DATA,))
    assert where(core, "job") == (("w1", "inputs") if wins else ("w0", "idle"))


def test_a_share_follows_its_inputs_but_not_onto_the_last_idle_device():
    core = fleet("w0", "w1", "w2")
    core.submit("a", Needs(memory=16 * GIB))
    core.submit("b", Needs(memory=12 * GIB))
    cache(core, "w1", DATA)
    cache(core, "w2", MORE)
    core.submit("job", Needs(memory=GIB), uses=(DATA, MORE))
    assert where(core, "job") == ("w1", "inputs")


def test_what_a_worker_reports_is_bounded_and_goes_with_it():
    core = fleet("w0")
    cache(core, "w0", *(stored(f"{n}x") for n in range(2 * limits.CACHED_NAMES)))
    assert len(core.state.workers["w0"].cached) == limits.CACHED_NAMES
    core.record(e.WorkerGone("w0", "silent"))
    assert core.cluster.caches.holders == core.cluster.caches.open == {}


def test_each_busy_worker_fetches_for_one_of_a_kind_and_for_no_small_job():
    core = busy("w0", "w1", jobs="abc")
    core.submit("small", uses=(Ref("1" * 64, 100),), tenant="other")
    assert orders(core) == {"a": "w0", "b": "w1"}
    reasons = explain_job(core.cluster, core.state.jobs["b"], None, None).reasons
    assert any("w1 fetches its inputs" in reason for reason in reasons)
    for tenant in "pqrstuvwxyz":
        core.submit(tenant, uses=(DATA,), tenant=tenant)
    assert len(orders(core)) == 2 * limits.PREFETCHES


def test_no_worker_fetches_for_a_job_that_it_may_not_run_or_without_a_cache():
    core = busy("w0")
    core.join("w1", report("a10", labels=(("zone", "eu"),)))
    core.submit("w1")
    core.submit("job", Needs(labels="zone=eu"), uses=(DATA,))
    assert not orders(core)
    core.record(e.CacheChanged("w1"))
    assert orders(core) == {"job": "w1"}
    assert core.state.readers_of(core.state.jobs["job"]) == ("w1",)


def test_a_job_does_not_wait_for_the_worker_that_fetches_for_it():
    core = busy("w0", "w1", jobs="a")
    core.end("w1")
    assert (on(core, "w1"), orders(core)) == (["a"], {})


def test_a_worker_takes_the_job_that_it_fetched_for_and_passes_an_older_one_twice_at_most():
    core = busy("w0", "w1", jobs="abcde")
    started = []
    for _ in range(4):
        core.end(*on(core, "w1"))
        started += on(core, "w1")
    assert started == ["b", "c", "a", "d"]
    assert core.over["b"].attempts[-1].placed.rule == "prefetched"


def test_the_order_holds_for_a_higher_priority_and_for_jobs_that_share_their_inputs():
    core = busy("w0", "w1", jobs="ab")
    core.submit("urgent", uses=(DATA,), priority=1)
    core.end("w1")
    assert on(core, "w1") == ["urgent"]
    core = busy("w0", "w1")
    for name in ("w0", "w1"):
        cache(core, name, DATA)
    for job in "ab":
        core.submit(job, uses=(DATA,))
    core.end("w1")
    assert on(core, "w1") == ["a"]


@pytest.mark.parametrize(
    ("fact", "left"),
    [
        (e.CancelRequested("a", "ann"), {}),
        (e.HoldChanged("a", "ann", True), {}),
        (e.DrainRequested("w0", "ann"), {"a": "w1"}),
        (e.WorkerLeaving("w0"), {"a": "w1"}),
    ],
)
def test_an_order_ends_with_its_reason(fact, left):
    core = busy("w0", "w1", jobs="a")
    core.record(fact)
    assert orders(core) == left
    assert "w0" in core.cluster.caches.changed


def test_the_audit_objects_to_an_order_or_a_claim_without_grounds():
    core = busy("w0", jobs="a")
    join(core, "w1", report("t4"))
    core.submit("job", Needs(bf16=True), uses=(DATA,))
    rules = Rules({})
    for seq, event in enumerate(core.events, 1):
        rules.checks.get(type(event), lambda *_: None)(event, seq)
    with pytest.raises(Broken, match="does not cover the job's needs"):
        rules.checks[e.PrefetchOrdered](e.PrefetchOrdered(0, "job", "w1"), 99)
    placed = replace(core.state.jobs["w0"].attempts[-1].placed, job="job", cached=1)
    with pytest.raises(Broken, match="has not reported"):
        rules.placed(placed, 99)


def _step(core, choose, number):
    jobs, name = core.state.jobs.values(), f"w{choose.randrange(5)}"
    running = [job.work.id for job in jobs if job.phase == "running"]
    queued = [job.work.id for job in jobs if job.phase == "queued"]
    is_present = core.state.workers[name].phase == "present"
    core.state.time += choose.choice([0, 100, 20_000])
    if (draw := choose.random()) < 0.4:
        needs = choose.choice([Needs(), Needs(), Needs(memory=9 * GIB), Needs(bf16=True, cpus=2)])
        uses = tuple(stored(f"{choose.randrange(9)}x") for _ in range(choose.randrange(3)))
        terms = {"tenant": choose.choice("ab"), "priority": choose.choice([0, 0, 0, 1])}
        core.submit(f"j{number}", needs, uses=uses, **terms)
    elif draw < 0.75 and running:
        core.end(choose.choice(running), choose.choice(["succeeded"] * 5 + ["returned"]))
    elif draw < 0.9 and is_present:
        cache(core, name, stored(f"{choose.randrange(9)}x"), tenant=choose.choice("ab"))
    elif draw < 0.93 and queued:
        core.record(e.CancelRequested(choose.choice(queued), "ann"))
    elif draw < 0.96:
        core.record(e.DrainRequested(name, "ann", undo=core.state.workers[name].drained))
    elif draw < 0.995:
        join(core, name, core.cluster.fleet.loads[name].cls.report, same=choose.random() < 0.5)
    else:
        core.restart()


@pytest.mark.parametrize("seed", range(20))
def test_a_snapshot_decides_alike_and_no_job_waits_beside_an_idle_worker(seed):
    def play(restoring):
        core, choose = fleet("w0", "w1", "w2"), random.Random(seed)
        for name in ("w3", "w4"):
            join(core, name, report("t4"))
        for number in range(300):
            if restoring:
                core.state = msgspec.msgpack.decode(msgspec.msgpack.encode(core.state), type=State)
                core.cluster = Cluster(core.state)
            _step(core, choose, number)
            waiting = [job.work for job in core.state.jobs.values() if job.phase == "queued"]
            loads = core.cluster.fleet.loads.values()
            if any(not (work.cpus or work.memory) for work in waiting):
                assert all(ld.jobs or ld.reservation or not ld.worker.takes_work for ld in loads)
            assert orders(core).keys() <= {work.id for work in waiting}
        return core.events

    events = play(restoring=False)
    assert events == play(restoring=True)
    assert any(isinstance(event, e.PrefetchOrdered) for event in events)
