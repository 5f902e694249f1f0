"""The two searches: a worker for a bucket's jobs, and a job for a worker.

Each has a short way for plain buckets, since one of them runs for every job.
"""

from bisect import bisect_left, bisect_right

from moorage.core.policy import gangs, quotas
from moorage.core.policy.eligibility import (
    avoided,
    best_in,
    fits,
    granted,
    holding,
    host_fits,
)
from moorage.core.policy.placement import merged_buckets, short_jobs, turn_routing
from moorage.core.policy.placement.queue_order import Levels, heads, order_of
from moorage.core.policy.placement.short_jobs import AHEAD_US
from moorage.core.policy.quotas import UNLIMITED, Headroom
from moorage.core.state.buckets import Bucket, MergedBucket, Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.tenant_usage import WHOLE, level
from moorage.core.state.worker_index import Load, WorkerClass
from moorage_protocol.model import events as e


def earliest(cluster: Cluster, found: list[e.Placed | None]) -> e.Placed | None:
    """Of two places for one job, the one that is listed first."""
    jobs, possible = cluster.state.jobs, list(filter(None, found))
    if len(possible) > 1:
        return min(possible, key=lambda placed: order_of(cluster, jobs[placed.job]))
    return possible[0] if possible else None


def _ahead(cluster: Cluster, cause: int, job: Job, load: Load) -> e.Placed | None:
    """Behind short work, without passing any job that could run there."""
    cost, queue, report = short_jobs.cost_ahead(cluster, job), cluster.queue, load.cls.report
    if not cost or cluster.state.accounts[job.work.tenant].limited:
        return None
    if short_jobs.room_ahead(load, cost) < 1:
        return None
    if job.range_end and load.cost > AHEAD_US // 2 and load.whole >= short_jobs.LINE:
        return None  # Filling every gap would grind ranges down.
    own = queue.buckets[job.seq]
    if job.reservations or not (own.plain or holding(cluster, Shape.of(job), report)[0] == "whole"):
        return None
    if len(own.jobs) < len(queue.buckets) and _passes(cluster, job, load):
        return None
    if load.cost + cost > short_jobs.SHARED_AHEAD_US and _holds_up_another(
        cluster, job.work.tenant
    ):
        return None
    where, number = (load.name,), job.counted + 1
    return e.Placed(cause, job.work.id, number, where, load.cls.digest, "whole", "ahead", 0, cost)


def _holds_up_another(cluster: Cluster, tenant: str) -> bool:
    """One with few short jobs at a time has none queued, yet waits behind all that are ahead."""
    accounts, now, brief = cluster.state.accounts, cluster.state.time, cluster.accounts.brief
    if len(brief) == (tenant in brief):
        return False
    own = level(accounts[tenant], now)
    return any(level(accounts[other], now) < own for other in brief)


def _passes(cluster: Cluster, job: Job, load: Load) -> bool:
    buckets, report = cluster.queue.all(), load.cls.report
    holds = ((bucket, holding(cluster, Shape.of(bucket.head), report)[0]) for bucket in buckets)
    buckets = [bucket for bucket, hold in holds if hold in ("whole", "share")]
    order = order_of(cluster, job)
    return any(order_of(cluster, other) < order for other in heads(load.cls, buckets))


def _most_room(classes: list[WorkerClass], least: int) -> int:
    """Exact if it is at least `least`."""
    most = 0
    for cls in classes:
        if (entries := cls.with_room(least)) and entries[-1][0] > most:
            most = entries[-1][0]
    return most


def promising(cluster: Cluster, buckets: dict[Bucket, Job | None]) -> dict[Bucket, Job | None]:
    """Without the plain ones that no worker has room for. Many have the same needs."""
    rooms: dict[str, int] = {}
    takes_whole: dict[str, bool] = {}
    least = min([each.sizes[0] for each in buckets if each.plain and each.shape.shares] or [0])
    found = {}
    for bucket, job in buckets.items():
        needs = bucket.shape.needs
        if not bucket.plain:
            has_room = True
        elif bucket.shape.shares:
            if needs not in rooms:
                rooms[needs] = _most_room(granted(cluster, needs), least)
            has_room = bucket.sizes[0] <= rooms[needs]
        else:
            if needs not in takes_whole:
                classes = granted(cluster, needs)
                takes_whole[needs] = any(cls.listed().idle or cls.brief for cls in classes)
            has_room = takes_whole[needs]
        if has_room:
            found[bucket] = job
    return found


def _plain_share(cluster: Cluster, cause: int, bucket: Bucket, job: Job | None) -> e.Placed | None:
    classes = granted(cluster, bucket.shape.needs)
    if job is None and (job := bucket.first(_most_room(classes, bucket.sizes[0]))) is None:
        return None
    work, memory = job.work, job.work.memory
    for cls in classes:
        if (entries := cls.with_room(memory)) and entries[-1][0] >= memory:
            if work.resident and (warm := short_jobs.warm(cluster, job, classes)):
                return short_jobs.placed(cluster, cause, job, bucket.shape, warm, "resident")
            where = (entries[bisect_left(entries, (memory, ""))][1],)
            return e.Placed(cause, work.id, job.counted + 1, where, cls.digest, "share", "best_fit")
    return None


def for_bucket(
    cluster: Cluster, cause: int, bucket: Bucket, job: Job | None = None
) -> e.Placed | None:
    """The bucket's first job that can start now, on the best worker. Only `job` can, if given."""
    shape = bucket.shape
    limited, loads = cluster.state.accounts[bucket.tenant].limited, cluster.fleet.loads
    if bucket.plain and shape.shares and not limited:
        return _plain_share(cluster, cause, bucket, job)
    left = quotas.headroom_of(cluster, job or bucket.head) if limited else UNLIMITED
    if type(bucket) is MergedBucket:
        shape = Shape.of(
            job := job or merged_buckets.first_anywhere(cluster, bucket, left) or bucket.head
        )
    job = job or bucket.head
    if shape.engine is not None:
        return turn_routing.choose(cluster, cause, job, left)
    if shape.gang:
        return gangs.choose(cluster, cause, job, left.classes(cluster, job))
    classes, skip = granted(cluster, shape.needs), job.avoid and avoided(cluster, job)
    if len(bucket.sizes) > 1 and shape is bucket.shape:
        room = 0
        for cls in classes:
            if roomiest := best_in(cluster, cls, shape, 0, skip):
                room = max(room, min(roomiest.space()[0], left.share(cls.report.device.memory)))
        if (first := bucket.first(room)) is None:
            return None
        job = first
    if left is not UNLIMITED:
        classes = [cls for cls in classes if left.admits(cluster, job, cls)]
    for cls in classes:
        if bucket.plain and not shape.shares and not cls.listed().idle:
            continue
        if load := best_in(cluster, cls, shape, job.work.memory, skip):
            if job.work.resident and not skip and (warm := short_jobs.warm(cluster, job, classes)):
                return short_jobs.placed(cluster, cause, job, shape, warm, "resident")
            return short_jobs.placed(cluster, cause, job, shape, load, None)
    for cls in () if shape.shares or job is not bucket.head else classes:
        if cls.brief and (placed := _ahead(cluster, cause, job, loads[cls.brief[0][1]])):
            return placed
    return None


def as_reserved(cluster: Cluster, cause: int, load: Load) -> e.Placed | None:
    assert load.reservation
    job = load.reservation.job
    if load.whole and load.reservation.made.event.hold != "host":
        return None
    if job.text or job.work.gang:
        return for_bucket(cluster, cause, cluster.queue.buckets[job.seq], job)
    if job.work.memory > load.free and load.reservation.made.event.hold == "share":
        return None  # As it mostly is, and sooner known than whether it fits.
    if not load.worker.takes_work or not fits(cluster, job, load):
        return None
    if not quotas.headroom_of(cluster, job).admits(cluster, job, load.cls):
        return None
    return short_jobs.placed(
        cluster, cause, job, cluster.queue.buckets[job.seq].shape, load, "reserved"
    )


def _special(
    cluster: Cluster, cause: int, bucket: Bucket, load: Load, left: Headroom
) -> Job | None:
    """The first job of a bucket that can start, now that this worker has come free."""
    if type(bucket) is MergedBucket:
        return merged_buckets.first_on(cluster, bucket, load, left)
    shape, job, (room, idle) = bucket.shape, bucket.head, load.space()
    left = quotas.headroom_of(cluster, job) if job.reservations else left
    if shape.engine is not None:
        return job if turn_routing.choose(cluster, cause, job, left) else None
    if shape.gang:
        return (
            job
            if idle and gangs.choose(cluster, cause, job, left.classes(cluster, job), load)
            else None
        )
    hold, cpus = holding(cluster, shape, load.cls.report)
    if not hold or not host_fits(load, cpus, shape.host_memory):
        return None
    if shape.shares:
        return bucket.first(min(room, left.share(load.cls.report.device.memory)))
    usable = hold == "host" or (idle and load.worker.available >= load.cls.usable)
    return job if usable and left.admits(cluster, job, load.cls) else None


def for_worker(cluster: Cluster, cause: int, load: Load, levels: Levels) -> e.Placed | None:
    """The first job that fits a worker that has come free."""
    if load.reservation and (kept := as_reserved(cluster, cause, load)):
        return kept
    queue, worker, cls = cluster.queue, load.worker, load.cls
    room, idle = load.space()
    brief = load.whole and load.is_brief()
    whole = brief or (idle and worker.available >= cls.usable)
    if not (whole or room >= queue.least or queue.special) or not worker.takes_work:
        return None
    accounts, digest = cluster.state.accounts, cls.digest
    best, best_rank, best_level = None, 0, 0
    for reached, tenant in levels:
        if best and reached > best_level and best.work.priority == queue.top:
            break
        left, share, all_of_it = UNLIMITED, room, whole
        if accounts[tenant].limited:
            left, device = quotas.headroom(cluster, tenant), cls.report.device.memory
            share = min(room, left.share(device))
            all_of_it = whole and left.gpus >= WHOLE and left.memory >= device
        for bucket in queue.tenants[tenant].values():
            if bucket.plain:
                least = bucket.sizes[0]
                if (least > share if least else not all_of_it) or bucket.verdicts.get(digest) != ():
                    continue
                rank = bucket.ranks[bisect_right(bucket.sizes, share) - 1 if least else 0]
            elif bucket.verdicts.get(digest) == () and (
                found := _special(cluster, cause, bucket, load, left)
            ):
                rank = found.rank
            else:
                continue
            if best is None or (
                rank < best_rank
                if reached == best_level
                else bucket.jobs[rank].work.priority > best.work.priority
            ):
                best, best_rank, best_level = bucket.jobs[rank], rank, reached
    if best is None:
        if room >= queue.least:
            queue.find_least()
        return None
    bucket, work = queue.buckets[best.seq], best.work
    if bucket.plain and work.memory:
        return e.Placed(cause, work.id, best.counted + 1, (load.name,), digest, "share", "best_fit")
    if bucket.plain and not brief:
        where, cost = (load.name,), short_jobs.cost(cluster, best)
        return e.Placed(cause, work.id, best.counted + 1, where, digest, "whole", "idle", 0, cost)
    if best.text or work.gang:
        return for_bucket(cluster, cause, bucket)
    if brief and (bucket.plain or holding(cluster, Shape.of(best), cls.report)[0] == "whole"):
        if (placed := _ahead(cluster, cause, best, load)) or not queue.special:
            return placed
        # What takes no device is not held up by that job.
        others = (for_bucket(cluster, cause, other) for other in queue.all() if not other.plain)
        return earliest(cluster, list(others))
    return short_jobs.placed(cluster, cause, best, Shape.of(best), load, None)
