"""Rules that hold under any placement policy. Tests and the audit check every placement by them."""

from moorage.core.policy.eligibility import shortfalls
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent, Job
from moorage.core.state.tenant_usage import WHOLE
from moorage.core.state.worker_index import Load
from moorage_protocol.model.events import Placed


def _check_call(cluster: Cluster, call: Job, placed: Placed) -> None:
    parent = cluster.state.jobs.get(call.work.session)
    if (
        not parent
        or parent.phase != "running"
        or parent.attempts[-1].placed.workers != placed.workers
    ):
        raise Inconsistent(f"call {placed.job} was sent to where its session is not")
    state, needs = cluster.state, call.work.needs
    if state.needs[needs].kernel and state.verdicts[needs].get(placed.report) != ():
        raise Inconsistent(f"launch {placed.job} was sent to a worker that it is not valid for")
    earlier = cluster.sessions.next_call(call.work.session)
    if earlier and earlier.seq < call.seq:
        raise Inconsistent(f"call {placed.job} was sent before call {earlier.work.id}")


def check_placement(cluster: Cluster, placed: Placed) -> None:
    """Raise unless the placement that was just applied is allowed."""
    job = cluster.state.jobs[placed.job]
    work, loads = job.work, [cluster.fleet.loads[name] for name in placed.workers]
    if len(set(loads)) != len(loads) or len(loads) != (work.gang.size if work.gang else 1):
        raise Inconsistent(f"job {work.id} was placed on {len(set(loads))} workers")
    if work.gang and work.gang.same_host and len({ld.worker.offer.host for ld in loads}) > 1:
        raise Inconsistent(f"job {work.id} was placed on more than one host")
    if work.gang and work.gang.one_model and len({ld.cls.report.device.model for ld in loads}) > 1:
        raise Inconsistent(f"job {work.id} was placed on more than one model of device")
    if work.traits.runs_in_parent:
        _check_call(cluster, job, placed)
        return
    for load in loads:
        _check_worker(cluster, job, placed, load)


def _check_worker(cluster: Cluster, job: Job, placed: Placed, load: Load) -> None:
    state, work, report = cluster.state, job.work, load.cls.report
    account = state.accounts[work.tenant]
    most = account.allowance
    counts = account.limited and placed.hold not in ("host", "reader") and not placed.route
    memory, cpus, host_memory = work.memory, placed.cpus, work.host_memory
    amounts = memory or work.cpus or host_memory or job.text
    if route := placed.route:  # Only an engine's first turn reserves anything.
        first = load.engines[route.engine].turns == 1
        memory, cpus = first * route.plan.memory, first * cpus
        host_memory = first * route.plan.host_memory
    rules = {
        "the worker takes no work": not load.worker.takes_work,
        "the worker's report does not cover its needs": (
            state.verdicts[work.needs].get(load.cls.digest) != ()
            or (amounts and shortfalls(state, job, report))
        ),
        "the device's memory is over-committed": memory and load.free < 0,
        "the host's CPUs are over-committed": cpus and load.host.cpus > report.cpus,
        "the host's memory is over-committed": host_memory
        and load.host.memory > report.host_memory,
        "the worker is held whole by another job": (
            (load.whole and load.memory_held)
            or (placed.hold == "whole" and load.whole > 1 and placed.rule != "ahead")
        ),
        "its tenant is over its quota": counts
        and (
            (most.gpus is not None and account.gpus > most.gpus * WHOLE)
            or (most.memory is not None and account.memory > most.memory)
        ),
        "it may not be retried, yet was queued ahead": placed.rule == "ahead" and not work.retries,
        "it has no attempts left": placed.attempt > work.retries + 1
        and not (work.service or work.terms),
        "its engine's GPUs are not held": route
        and job.text
        and job.text.is_split
        and not any(other.work.id == route.engine_job for other in load.jobs.values()),
        "its dependencies have not finished": job.waiting_for,
        "an earlier turn of its chat has not": (
            work.session and cluster.sessions.calls_of(work.session)[0] is not job
        ),
    }
    for problem, broken in rules.items():
        if broken:
            raise Inconsistent(f"job {work.id} was placed on {load.name}, but {problem}")
