"""The workers, for showing: what they run, and what uses their memory."""

from collections import Counter
from collections.abc import Iterable, Iterator

from moorage.core.explain.jobs import worker_info
from moorage.core.policy.kinds.interface import STEADY_MS
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.records import state_of as state_of_job
from moorage.core.state.worker_index import Load, WorkerClass
from moorage_protocol.model.views import ClassRow, MemoryUse, WorkerRow, WorkerState

_NAMED_JOBS = 3


def state_of(load: Load) -> WorkerState:
    return "present" if load.worker.takes_work else worker_info(load).state


def memory_use(loads: Iterable[Load]) -> MemoryUse:
    """Residents give way to jobs, so they count only where nothing is held."""
    held = resident = outside = out_of_service = free = 0
    for load in loads:
        worker, total = load.worker, load.cls.report.device.memory
        available = min(worker.available, total)
        taken = available if load.whole else min(load.memory_held, available)
        kept = min(load.vacancy[0], available - taken) if worker.residents else 0
        kept *= worker.phase != "away"
        held += taken
        resident += kept
        outside += total - available
        if worker.takes_work:
            free += available - taken - kept
        else:
            out_of_service += available - taken - kept
    return MemoryUse(held, resident, outside, out_of_service, free)


def worker_row(load: Load, scope: str) -> WorkerRow:
    """With a `scope`, it names only that tenant's jobs."""
    worker, device = load.worker, load.cls.report.device
    jobs = [job.work for job in load.jobs.values() if not job.work.traits.runs_in_parent]
    named = [work for work in jobs if scope in ("", work.tenant)]
    awaited = load.reservation.job.work if load.reservation else None
    return WorkerRow(
        id=load.name,
        state=state_of(load),
        host=worker.offer.host,
        gpu=worker.offer.gpu,
        model=device.model,
        simulated=device.simulated,
        report=load.cls.digest,
        memory=memory_use([load]),
        running=len(jobs),
        jobs=tuple((work.id, work.name) for work in named[:_NAMED_JOBS]),
        reserved_for=awaited.id if awaited and scope in ("", awaited.tenant) else "",
        quarantine=worker.quarantine,
    )


def ordered_classes(cluster: Cluster) -> list[WorkerClass]:
    """The most capable first."""

    def strength(cls: WorkerClass) -> tuple[tuple[int, int], int, str]:
        return cls.report.device.compute_capability, cls.report.device.memory, cls.digest

    return sorted(cluster.fleet.classes.values(), key=strength, reverse=True)


def class_row(cluster: Cluster, cls: WorkerClass) -> ClassRow:
    loads = [cluster.fleet.loads[name] for name in cls.members]
    busy = sum(bool(load.jobs) for load in loads)
    return ClassRow(cls.digest, cls.report, len(loads), busy, memory_use(loads))


def unfinished_counts(cluster: Cluster) -> dict[str, int]:
    """From the indexes. `blocked` includes held jobs, and calls that wait for their session."""
    state = cluster.state
    tickets: set[int] = set()
    for load in cluster.fleet.loads.values():
        tickets.update(load.jobs)
    waiting = sum(account.waiting for account in state.accounts.values())
    queued = len(cluster.queue.buckets)
    away = [job for job in cluster.fleet.in_suspension.values() if state_of_job(job) != "running"]
    tickets.difference_update(job.attempts[-1].ticket for job in away)
    counts = Counter(running=len(tickets), suspended=len(away), queued=queued)
    counts.update(blocked=waiting - queued, backoff=len(cluster.backoffs))
    return {**counts, "parked": len(state.jobs) - counts.total()}


def counts_of_tenant(cluster: Cluster, tenant: str) -> dict[str, int]:
    """Those of `unfinished_counts` that the overview shows."""
    held = {job.seq: job for load in cluster.fleet.loads.values() for job in load.attempts.values()}
    states = Counter(state_of_job(job) for job in held.values() if job.work.tenant == tenant)
    queued = sum(len(bucket.jobs) for bucket in cluster.queue.all() if bucket.tenant == tenant)
    account = cluster.state.accounts.get(tenant)
    counts = {state: states[state] for state in ("running", "suspended")}
    return counts | {"queued": queued, "blocked": account.waiting - queued if account else 0}


def restarting(cluster: Cluster) -> Iterator[Job]:
    """The services that have ended by themselves, and have not run steadily since."""
    state = cluster.state
    waiting = (state.jobs[job_id] for _, job_id in cluster.backoffs)
    yield from (job for job in waiting if job.streak)
    loads = (load for load in cluster.fleet.loads.values() if load.lasting)
    started = {job.seq: job for load in loads for job in load.jobs.values() if job.streak}
    yield from (job for job in started.values() if state.time - job.attempts[-1].time < STEADY_MS)
