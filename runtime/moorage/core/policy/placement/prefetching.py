"""Which busy worker fetches the inputs of which queued job. That reserves nothing for the job."""

from bisect import bisect_right
from collections.abc import Iterator

from moorage.core.policy.eligibility import capable
from moorage.core.policy.placement import locality
from moorage.core.policy.placement.queue_order import order_of
from moorage.core.state.buckets import Bucket
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.worker_index import Load
from moorage_protocol import limits
from moorage_protocol.model import input_names
from moorage_protocol.model.events import PrefetchOrdered

_OF_A_CLASS = 32
"""How many workers of a class are looked at for a new job."""


def _can_fetch(cluster: Cluster, load: Load) -> bool:
    """Short jobs are queued ahead instead, and a session or a service may never make room."""
    if load.worker.cached is None or len(load.jobs) <= load.short or (load.whole and load.lasting):
        return False
    return len(cluster.caches.fetching.get(load.name, ())) < limits.PREFETCHES


def _may_be_next(cluster: Cluster, job: Job, load: Load) -> bool:
    if load.reservation.job is not job if load.reservation else job.reservations:
        return False
    fetching = cluster.caches.fetching.get(load.name, ())
    is_new = not any(locality.are_alike(job, other) for other in fetching)
    return is_new and locality.may_run(cluster, job, load)


def _worker_for(cluster: Cluster, job: Job) -> Load | None:
    """The one that has most of its inputs, and then the one that has been busy for longest."""

    def suits(load: Load) -> bool:
        return _can_fetch(cluster, load) and _may_be_next(cluster, job, load)

    names, loads = input_names.of_work(job.work), cluster.fleet.loads
    found = [*filter(suits, locality.holders(cluster, job, names))]
    for cls in () if found else capable(cluster, job):
        entries = cluster.caches.open.get(cls.digest, [])[:_OF_A_CLASS]
        if found := [*filter(suits, (loads[name] for _, name in entries))]:
            break
    return min(
        found,
        key=lambda load: (-locality.cached_bytes(load, names), min(load.jobs), load.name),
        default=None,
    )


def _job_for(cluster: Cluster, load: Load) -> Job | None:
    found = []
    for bucket, index in cluster.queue.to_prefetch.items():
        if step := bisect_right(index.sizes, load.cls.report.device.memory):
            job = bucket.jobs[index.ranks[step - 1]]
            found += [job] if _may_be_next(cluster, job, load) else []
    return min(found, key=lambda job: order_of(cluster, job), default=None)


def orders(cluster: Cluster, cause: int) -> Iterator[PrefetchOrdered]:
    """After placement: for the jobs that are new in the queue, and then for the workers."""
    waiting, caches = cluster.queue.to_prefetch, cluster.caches
    last = cluster.state.seq + limits.DECISIONS

    def first(bucket: Bucket) -> Job:
        return bucket.jobs[waiting[bucket].ranks[-1]]

    loads = [*filter(None, map(cluster.fleet.loads.get, sorted(caches.due)))]
    woken = filter(waiting.__contains__, cluster.queue.woken_to_prefetch)
    for bucket in sorted(woken, key=lambda bucket: order_of(cluster, first(bucket))):
        while bucket in waiting and cluster.state.seq < last:
            if not (load := _worker_for(cluster, job := first(bucket))):
                break
            yield PrefetchOrdered(cause, job.work.id, load.name)
    for load in loads:
        while _can_fetch(cluster, load) and cluster.state.seq < last:
            if not (found := _job_for(cluster, load)):
                break
            yield PrefetchOrdered(cause, found.work.id, load.name)
