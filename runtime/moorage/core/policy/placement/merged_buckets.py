"""Searching a merged bucket: for its first job that can start, whatever the amounts before it."""

from msgspec.structs import replace

from moorage.core.policy import gangs
from moorage.core.policy.eligibility import (
    best_in,
    granted,
    holding,
    host_room,
    is_usable,
)
from moorage.core.policy.placement.short_jobs import cost_ahead
from moorage.core.policy.quotas import UNLIMITED, Headroom
from moorage.core.state.buckets import MergedBucket, Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.worker_index import Load


def _of_gangs(
    cluster: Cluster, merged: MergedBucket, left: Headroom, near: Load | None
) -> Job | None:
    def can_start(memory: int, cpus: int, host_memory: int) -> object:
        job = replace(head, work=replace(work, memory=memory, cpus=cpus, host_memory=host_memory))
        return gangs.choose(cluster, 0, job, left.classes(cluster, job), near)

    work = (head := merged.head).work
    return merged.first_where(can_start)


def first_anywhere(cluster: Cluster, merged: MergedBucket, left: Headroom) -> Job | None:
    if merged.shape.gang:
        return _of_gangs(cluster, merged, left, None)
    shape = Shape.of(head := merged.head)
    classes = granted(cluster, shape.needs)
    if not shape.shares:
        classes = [cls for cls in classes if left.admits(cluster, head, cls)]

    def can_start(memory: int, cpus: int, host_memory: int) -> bool:
        exact = replace(shape, cpus=cpus, host_memory=host_memory)
        allowed = (k for k in classes if not memory or memory <= left.share(k.report.device.memory))
        return any(best_in(cluster, cls, exact, memory) for cls in allowed)

    return merged.first_where(can_start)


def first_on(cluster: Cluster, merged: MergedBucket, load: Load, left: Headroom) -> Job | None:
    room, idle = load.space()
    if merged.shape.gang:
        return _of_gangs(cluster, merged, left, load) if idle else None
    report, (cpus, host_memory) = load.cls.report, host_room(load)
    hold, own_cpus = holding(cluster, Shape.of(head := merged.head), report)
    if not hold or (own_cpus and cpus < 1):
        return None
    if (
        hold == "whole" and load.is_brief() and cost_ahead(cluster, head) and left is UNLIMITED
    ):  # It may be queued ahead there.
        return head
    if merged.shape.shares:
        room = min(room, left.share(report.device.memory))
    elif (hold == "host" or (idle and is_usable(load))) and left.admits(cluster, head, load.cls):
        room = 0
    else:
        return None
    return merged.first(room, cpus, host_memory)
