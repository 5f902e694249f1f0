"""Where jobs go.

Jobs are in order of priority, then of their tenants' levels, then of age. The first that can start
is placed, until none can. So after each fact none can, and the next fact needs to look only at what
it has changed: at the jobs that fit a worker that came free, or at the workers that fit a new job.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.policy.placement import (
    locality,
    preemption,
    queue_order,
    ranges,
    reservations,
    search,
)
from moorage.core.policy.placement.queue_order import Levels
from moorage.core.policy.placement.short_jobs import AHEAD_US, LINE
from moorage.core.state.buckets import MergedBucket
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.tenant_usage import LEAST_COST_US
from moorage.core.state.worker_index import Load
from moorage_protocol.model import events as e
from moorage_protocol.model.ranges import Entry

_ONE_BY_ONE = 8
"""When more workers than this come free at once, it is quicker to search from the buckets."""


def _modesty(load: Load) -> tuple[bool, bool, tuple[int, int], int, int, str]:
    device = load.cls.report.device
    cls = device.simulated, not device.gpu, device.compute_capability, device.memory
    return *cls, load.free, load.name


def _first(cluster: Cluster, cause: int, levels: Levels) -> e.Placed | None:
    """The first job that the changes since the fact let start, and its best worker."""
    fleet, queue = cluster.fleet, cluster.queue
    freed, buckets = fleet.freed, queue.woken
    if not buckets and len(freed) == 1 and not queue.avoiding:
        (load,) = freed
        return search.for_worker(cluster, cause, load, levels)
    if not freed:
        if len(buckets) == 1 and (bucket := next(iter(buckets))).plain:
            return search.for_bucket(cluster, cause, bucket, buckets[bucket])
        found = []
    elif len(freed) > _ONE_BY_ONE or queue.avoiding:
        queue.wake()
        buckets = search.promising(cluster, buckets)
        kept = sorted((load for load in freed if load.reservation), key=_modesty)
        found = [search.as_reserved(cluster, cause, load) for load in kept]
    else:
        loads = sorted(freed, key=_modesty)
        found = [search.for_worker(cluster, cause, load, levels) for load in loads]
    for bucket, job in buckets.items():  # These have looked at all workers, so come first.
        only = job if bucket.plain or type(bucket) is MergedBucket else None
        found.insert(0, search.for_bucket(cluster, cause, bucket, only))
        if bucket.shape.reserved < 0:
            own = (fleet.loads[name] for name in bucket.head.reserved_workers)
            found += (search.as_reserved(cluster, cause, load) for load in own)
    return found[0] if len(found) == 1 else search.earliest(cluster, found)


def _settled(
    cluster: Cluster, cause: int, job: Job, placed: e.Placed, levels: Levels
) -> e.Placed | e.Reserved:
    """What becomes of a placement, given where the inputs are and which jobs it would pass."""
    if job.has_large_inputs and cluster.caches.holders:
        placed = locality.nearest(cluster, job, placed)
    if len(cluster.queue.buckets) == 1 or job.reservations or placed.rule in ("reader", "ahead"):
        return placed
    if reserved := reservations.before(cluster, cause, job, placed, levels):
        return reserved
    if len(levels) > 1 and levels[0][1] == job.work.tenant and levels[0][0] < levels[1][0]:
        placed = replace(placed, over=levels[1][1])
    return locality.prefetched(cluster, job, placed) if job.has_large_inputs else placed


def place(cluster: Cluster, cause: int) -> Iterator[Entry]:
    """All that can be placed, and what is reserved and preempted for those that cannot."""
    fleet, queue, jobs = cluster.fleet, cluster.queue, cluster.state.jobs
    while queue.buckets:
        if fleet.shaken or cluster.sessions.touched:
            if lost := reservations.hopeless(cluster, cause):
                yield e.Unreserved(cause, lost.work.id)
                continue
            for tenant in queue.tenants:
                if cluster.state.accounts[tenant].limited:  # What it saves for may differ now.
                    queue.wake(tenant)
        if not queue.woken:
            for load in fleet.freed:
                # A quick look, which is nearly always enough once a worker has its next job.
                if load.reservation or load.preemptible or load.claims or queue.special:
                    break
                if load.whole:
                    if load.short and (load.cost + LEAST_COST_US <= AHEAD_US or load.whole < LINE):
                        break
                elif not load.memory_held or load.free >= queue.least:
                    break
            else:
                return
        levels = queue_order.levels(cluster)
        placed = _first(cluster, cause, levels)
        job = jobs[placed.job] if placed else None
        if fleet.lowest < queue.top and (events := preemption.first(cluster, cause, job)):
            yield from events
        elif not placed or not job:
            return
        elif placed.rule == "ahead" and job.range_end and not job.updated:
            yield ranges.ahead(cluster, job, placed)
        elif len(queue.buckets) == 1 and not job.has_large_inputs:
            yield placed
        else:
            yield _settled(cluster, cause, job, placed, levels)
