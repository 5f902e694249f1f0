"""The policy against starvation: a job that has waited long keeps others off a worker.

A reservation is made when a later job is about to take room that the waiting one could use, so it
needs no timer, and lands on a worker that is turning over.
"""

from collections.abc import Iterator

from moorage.core.policy import gangs, quotas
from moorage.core.policy.eligibility import Demand, avoided, capable, could_hold, demand
from moorage.core.policy.future_capacity import (
    host_can_reserve,
    host_will_have,
    will_have_room,
)
from moorage.core.policy.placement.queue_order import Levels
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.tenant_usage import WHOLE
from moorage.core.state.worker_index import Load
from moorage_protocol.model import events as e

PART = 8
"""One in this many workers of a class may be reserved, and at least one."""
PAUSE = 10
"""When a share has not needed its reservation, its like make none for this part of the wait."""
SECOND_AFTER = 10
"""A job whose worker has not come free in this many times `reserve_after` may have a second."""


def _can_form(cluster: Cluster, job: Job, load: Load, among: list[Load] | None) -> list[Load]:
    """The workers that the gang could have in the end, with `load`, if there are enough."""
    classes = quotas.headroom_of(cluster, job).classes(cluster, job)
    classes = next((tier for tier in gangs.tiers(job, classes) if load.cls in tier), [])
    wanted = demand(cluster, job, load.cls)
    loads = gangs.members(cluster.fleet, classes) if among is None else among
    hopeful = (ld for ld in loads if ld.cls in classes and will_have_room(ld, wanted))
    found = gangs.gather(job, hopeful, lambda ld: host_will_have(cluster, ld, bool(among)))
    return found if job.work.gang and len(found) == job.work.gang.size else []


def _workers_for(cluster: Cluster, job: Job, load: Load, wanted: Demand) -> list[Load]:
    cls, gang = load.cls, job.work.gang
    if not quotas.headroom_of(cluster, job).admits(cluster, job, cls):
        return []
    if gang and job is cluster.fleet.forming:
        first = cluster.fleet.loads[job.reserved_workers[0]].cls
        return [load] * (gangs.tier_of(job, cls) == gangs.tier_of(job, first))
    if gang and gang.same_host:
        mates = (cluster.fleet.loads[name] for name in sorted(load.host.workers - {load.name}))
        return _can_form(cluster, job, load, [load, *(ld for ld in mates if not ld.reservation)])
    # Two gangs that each had a part could wait for each other for ever.
    if gang and (cluster.fleet.forming or not _can_form(cluster, job, load, None)):
        return []
    return [load]


def _reserve(cluster: Cluster, cause: int, job: Job, load: Load) -> e.Reserved | None:
    """For a job that has waited long, on an unreserved worker that meets its needs."""
    if job.text or job.work.gang:
        warm = job.text and job.text.engine in load.engines  # It waits for other turns there.
        if warm or load.cls not in capable(cluster, job):
            return None
    elif not could_hold(cluster, job, load.cls) or (job.avoid and avoided(cluster, job)):
        return None
    wanted = demand(cluster, job, load.cls)
    if not (
        wanted.hold and will_have_room(load, wanted) and host_can_reserve(cluster, load, wanted)
    ):
        return None
    names = tuple(each.name for each in _workers_for(cluster, job, load, wanted))
    return e.Reserved(cause, job.work.id, names, wanted.hold, *wanted[1:]) if names else None


def _passed(cluster: Cluster, job: Job, load: Load, levels: Levels) -> list[Job]:
    """Of each bucket, the first job for such a worker, if it is before `job` and has waited long.

    A tenant that is owed as much time of one device has waited long with all of its jobs.
    """
    state, queue, work = cluster.state, cluster.queue, job.work
    patience = state.reserve_after_ms
    own = levels[0][0]
    if levels[0][1] != work.tenant:
        own = next(reached for reached, tenant in levels if tenant == work.tenant)
    paused, passed = state.time - patience // PAUSE, []
    digest, report = load.cls.digest, load.cls.report
    for reached, tenant in levels:
        if reached > own and work.priority == queue.top:
            break
        account, rank = state.accounts[tenant], job.rank if reached == own else 1 << 99
        is_owed = (own - reached) * account.allowance.weight // WHOLE >= patience
        for shape, bucket in queue.tenants[tenant].items():
            if shape.reserved or bucket.ranks[-1] >= rank or bucket.verdicts.get(digest) != ():
                continue
            if shape.shares:
                needs = shape.needs if bucket.plain else bucket.head.work.needs
                if account.spared.get(needs, paused) > paused:
                    continue
            other = shape.engine != "" and bucket.first_for(report)
            if other and (is_owed or state.time - other.time >= patience):
                passed.append((-other.work.priority, reached, other.seq, other))
    if not passed:
        return []
    return [entry[3] for entry in sorted(passed) if entry < (-work.priority, own, job.seq)]


def before(
    cluster: Cluster, cause: int, job: Job, placed: e.Placed, levels: Levels
) -> e.Reserved | None:
    """A reservation for the first job that has waited long, and that this placement would pass."""
    fleet, state = cluster.fleet, cluster.state
    if len(levels) == 1 and not fleet.reserved:
        rank, waited = job.rank, state.time - state.reserve_after_ms
        for bucket in cluster.queue.tenants[job.work.tenant].values():
            if bucket.ranks[-1] < rank and (bucket.shape.shares or bucket.head.time <= waited):
                break
        else:
            return None  # It passes nothing that has waited long.
    for name in placed.workers:
        if (load := fleet.loads[name]).reservation or load.claims:
            continue
        cls, waiting = load.cls, [fleet.forming] if fleet.forming else []
        most = len(cls.members) // PART or 1
        if cls.reserved < most:
            waiting += _passed(cluster, job, load, levels)
        if cls.reserved < 2 * most and cls.single:
            oldest = next(iter(cls.single.values()))
            if state.time - oldest.reservations[0].time >= SECOND_AFTER * state.reserve_after_ms:
                waiting.append(oldest)
        for other in waiting:
            bucket = cluster.queue.buckets[other.seq]
            if other.work.priority < job.work.priority or bucket.verdicts.get(cls.digest) != ():
                continue
            competes = placed.hold != "host" or other.work.cpus or other.work.host_memory
            if competes and (reserved := _reserve(cluster, cause, other, load)):
                return reserved
    return None


def _is_kept(cluster: Cluster, job: Job, load: Load) -> bool:
    if cluster.state.verdicts[job.work.needs].get(load.cls.digest) != ():
        return False
    if not could_hold(cluster, job, load.cls):
        return False
    wanted = demand(cluster, job, load.cls)
    if job.work.gang and load.cls not in capable(cluster, job):
        return False
    return will_have_room(load, wanted) and host_can_reserve(cluster, load, wanted)


def hopeless(cluster: Cluster, cause: int) -> Job | None:
    """A job that has a reservation which can no longer be met. Only what has changed is checked.

    One that was made since the fact stands, so that no two rules can undo each other for ever.
    """
    fleet, sessions = cluster.fleet, cluster.sessions
    loads = set(fleet.freed)
    for session in sessions.touched & sessions.placed.keys():
        loads.add(fleet.loads[sessions.placed[session].attempts[-1].placed.workers[0]])
    kept = (load for load in loads if load.reservation and load.reservation.made.seq < cause)
    for load in sorted(kept, key=lambda load: load.name):
        if load.reservation and not _is_kept(cluster, load.reservation.job, load):
            return load.reservation.job
    job = fleet.forming
    if (
        job
        and job.reservations[0].seq < cause
        and not _can_form(cluster, job, fleet.loads[job.reserved_workers[0]], None)
    ):
        return job
    return None


def revoke(cluster: Cluster, cause: int, tenant: str | None) -> Iterator[e.Unreserved]:
    """When the terms under which they were made have changed."""
    buckets = [bucket for bucket in cluster.queue.all() if bucket.shape.reserved]
    jobs = [
        job for bucket in buckets if tenant in (None, bucket.tenant) for job in bucket.jobs.values()
    ]
    return (e.Unreserved(cause, job.work.id) for job in sorted(jobs, key=lambda job: job.seq))
