"""Which nodes the waiting jobs call for.

Each job is fitted, in the queue's order, into the workers that are idle or on their way. If it fits
none, it gets new nodes of the cheapest pool that could run it.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from moorage.core.policy import gangs, pool_offers, quotas
from moorage.core.policy.eligibility import Demand, capable, host_room, replicas
from moorage.core.policy.placement import queue_order, short_jobs
from moorage.core.state.buckets import MergedBucket, Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.pools import PoolState
from moorage.core.state.records import Job
from moorage.core.state.tenant_usage import amounts
from moorage.core.state.worker_index import Load

_MOST_JOBS = 4096
"""Those further back in the queue get their nodes once these have started."""
_MOST_MISFITS = 64
"""After so many jobs of one tenant and shape that get no node, the rest are not looked at."""
_WORTH_A_WORKER_US = 60_000_000
"""Jobs that are known to be short get one worker for each so much of their time."""


@dataclass(eq=False)
class _Room:
    """What is left of one node."""

    node: str
    """Empty if it has yet to be ordered."""
    size: int
    devices: list[int]
    """The memory of each that no job has whole."""
    cpus: int
    host_memory: int

    def count(self, want: Demand) -> int:
        """How many such jobs, or ranks of a gang, fit."""
        if want.hold == "share":
            count = sum(left // max(want.memory, 1) for left in self.devices)
        else:
            count = self.devices.count(self.size) if want.hold == "whole" else _MOST_JOBS
        count = min(count, self.cpus // want.cpus) if want.cpus else count
        return min(count, self.host_memory // want.host_memory) if want.host_memory else count

    def take(self, want: Demand) -> None:
        self.cpus, self.host_memory = self.cpus - want.cpus, self.host_memory - want.host_memory
        if want.hold == "whole":
            self.devices.remove(self.size)
        elif want.hold == "share":
            best = min(left for left in self.devices if left >= want.memory)
            self.devices[self.devices.index(best)] -= want.memory


@dataclass
class _Alike:
    """A tenant's queued jobs of one shape. Buckets would not do, as they depend on history."""

    jobs: dict[int, Job]
    left: int = 0
    """How many of them still want workers of their own."""
    misfits: int = 0


def loads_of(cluster: Cluster, node: str) -> list[Load]:
    """Its workers that are present, or have been away for less than a lease."""
    loads = map(cluster.fleet.loads.get, cluster.state.nodes[node].workers)
    return [load for load in loads if load and load.worker.offer.node == node]


def has_to_wait(cluster: Cluster, job: Job, known: PoolState) -> bool:
    """A worker that is there may come free sooner than a node starts."""
    if cluster.state.time - job.time >= known.pool.wait_ms:
        return False
    classes = [cls for cls in capable(cluster, job) if cls.listed().hosts]
    return bool(classes) and not (job.work.gang and gangs.too_few(cluster.fleet, job, classes))


class Plan:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, state = cluster, cluster.state
        self.orders: list[tuple[str, str]] = []
        """Each is a pool, and the job that it is for."""
        self.kept: set[str] = set()
        """The nodes whose idle workers a gang counts on."""
        self._reports = {name: pool_offers.report_of(known) for name, known in state.pools.items()}
        self._counts = dict.fromkeys(state.pools, 0)
        self._rooms: dict[str, list[_Room]] = {name: [] for name in state.pools}
        self._full = Counter[tuple[str, Demand]]()
        """So many of a pool's first rooms have no place for this."""
        self._left: dict[str, quotas.Headroom] = {}
        self._able: dict[object, list[PoolState]] = {}
        for name, node in state.nodes.items():
            self._counts[node.pool] += 1  # Also one that is being given back may still be billed.
            self._count_room(name)
        for known in state.pools.values():
            wanted = sum(n.is_wanted and n.pool == known.pool.name for n in state.nodes.values())
            for _ in range(min(known.pool.least - wanted, self._spare(known))):
                self._order(known, "")
        lines = map(self._wanting, self._alike(any(map(self._spare, state.pools.values()))))
        merged = heapq.merge(*lines, key=lambda entry: self._order_of(entry[0]))
        for job, alike in itertools.islice(merged, _MOST_JOBS):
            if not self._fit(job, alike.left):  # Only shares differ within a shape.
                alike.misfits += 1 if job.work.memory else _MOST_MISFITS
            alike.left -= 1

    def _order_of(self, job: Job) -> tuple[bool, queue_order.Order]:
        return not job.reservations, queue_order.order_of(self._cluster, job)

    def _new_room(self, known: PoolState, node: str = "", workers: int | None = None) -> _Room:
        report, count = self._reports[known.pool.name], known.pool.workers
        devices = [size := report.device.memory] * (count if workers is None else workers)
        return _Room(node, size, devices, report.cpus, report.host_memory)

    def _count_room(self, name: str) -> None:
        node, loads = self._cluster.state.nodes[name], loads_of(self._cluster, name)
        known = self._cluster.state.pools[node.pool]
        idle = sum(
            not (load.attempts or load.worker.drained or load.worker.quarantine)
            for load in loads
            if load.worker.phase in ("present", "rejoining")
        )
        coming = max(known.pool.workers - len(node.workers), 0) * (node.phase == "starting")
        if node.is_wanted and idle + coming:
            self._rooms[node.pool].append(room := self._new_room(known, name, idle + coming))
            if loads:
                room.cpus, room.host_memory = host_room(loads[0], reserving=False)

    def _spare(self, known: PoolState) -> int:
        """How many more nodes it may be asked for now."""
        is_resting = known.until > self._cluster.state.time
        return 0 if is_resting else max(known.most - self._counts[known.pool.name], 0)

    def _order(self, known: PoolState, job: str) -> None:
        self.orders.append((known.pool.name, job))
        self._counts[known.pool.name] += 1
        self._rooms[known.pool.name].append(self._new_room(known))

    def _alike(self, can_order: bool) -> Iterable[_Alike]:
        """If nothing can be ordered, only gangs matter, for the nodes that they keep."""
        found: dict[tuple[str, Shape], _Alike] = defaultdict(lambda: _Alike({}))
        for bucket in self._cluster.queue.all():
            if not (can_order or bucket.head.work.gang):
                continue
            if type(bucket) is MergedBucket:
                for rank, job in bucket.jobs.items():
                    found[bucket.tenant, Shape.of(job)].jobs[rank] = job
            else:
                found[bucket.tenant, Shape.of(bucket.head)].jobs.update(bucket.jobs)
        return found.values()

    def _wanting(self, alike: _Alike) -> Iterator[tuple[Job, _Alike]]:
        cluster, ranks = self._cluster, sorted(alike.jobs)
        if text := (head := alike.jobs[ranks[0]]).text:  # These turns go to one more replica.
            most, has_reader = text.serving.max_replicas, not text.engine and self._has_reader(head)
            is_at_most = most and text.engine and len(replicas(cluster, text.engine)) >= most
            ranks = [] if has_reader or is_at_most or text.is_split else ranks[:1]
        elif cost := short_jobs.cost(cluster, head):
            ranks = ranks[:: max(_WORTH_A_WORKER_US // cost, 1)]
        alike.left = len(ranks)
        for rank in ranks:
            if alike.misfits < _MOST_MISFITS:
                yield alike.jobs[rank], alike
            else:
                return

    def _has_reader(self, job: Job) -> bool:
        return any(cls.listed().hosts for cls in capable(self._cluster, job))

    def _fit(self, job: Job, alike: int) -> bool:
        """`alike` jobs are still to be fitted, with this one."""
        cluster, work = self._cluster, job.work
        key = work.needs, work.memory, work.cpus, work.host_memory, work.gang, job.text and job.seq
        if key not in self._able:
            self._able[key] = pool_offers.able(cluster, job)
        if work.tenant not in self._left:
            self._left[work.tenant] = quotas.headroom(cluster, work.tenant)
        left, ways = self._left[work.tenant], []
        for known in self._able[key]:
            name = known.pool.name
            want = pool_offers.demand(cluster, job, self._reports[name])
            gpus, memory = amounts(job, want.hold, want.memory, self._reports[name].device.memory)
            if job.reservations:  # Its quota is counted already.
                gpus = memory = 0
            allowed = min(left.gpus // gpus, left.memory // max(memory, 1)) if gpus else alike
            if allowed > 0 and (more := self._nodes_for(job, known, want)) is not None:
                served = 1 if work.gang else min(alike, allowed, self._new_room(known).count(want))
                price = more and more * known.pool.price / served
                failed = known.until * (known.until > job.time)  # Since it came.
                ways.append((more > 0, failed, price, name, more, want, gpus, memory))
        if not ways:
            return False
        *_, name, more, want, gpus, memory = min(ways)
        self._place(job, cluster.state.pools[name], more, want)
        self._left[work.tenant] = quotas.Headroom(left.gpus - gpus, left.memory - memory)
        return True

    def _shares(self, job: Job, pool: str, want: Demand) -> list[tuple[_Room, int]]:
        """The rooms that would take its ranks, and how many each."""
        rooms, first, gang = self._rooms[pool], self._full[pool, want], job.work.gang
        while first < len(rooms) and rooms[first].count(want) <= 0:
            first = self._full[pool, want] = first + 1
        lacking, found = gang.size if gang else 1, []
        least = lacking if gang and gang.same_host else 1
        for index in range(first, len(rooms)):
            if (ranks := min(rooms[index].count(want), lacking)) >= least:
                found.append((rooms[index], ranks))
                if not (lacking := lacking - ranks):
                    break
        return found

    def _nodes_for(self, job: Job, known: PoolState, want: Demand) -> int | None:
        """How many new ones it takes, if it can have those."""
        lacking = job.work.gang.size if job.work.gang else 1
        if not (lacking := lacking - sum(n for _, n in self._shares(job, known.pool.name, want))):
            return 0
        if not (each := self._new_room(known).count(want)):
            return None
        more = math.ceil(lacking / each)
        is_refused = more > self._spare(known) or has_to_wait(self._cluster, job, known)
        return None if is_refused else more

    def _place(self, job: Job, known: PoolState, more: int, want: Demand) -> None:
        for _ in range(more):
            self._order(known, job.work.id)
        for room, ranks in self._shares(job, known.pool.name, want):
            self.kept.update([room.node] * bool(job.work.gang))
            for _ in range(ranks):
                room.take(want)
