"""The queue, arranged so that the first job that fits is found without a scan."""

from bisect import bisect_right
from heapq import heappop, heappush

from msgspec import Struct
from msgspec.structs import replace

from moorage.core.state.amounts_index import AmountTree, Fits
from moorage.core.state.records import Job, State
from moorage.core.state.size_rank_index import SizeRankIndex
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.work import Gang


class Shape(Struct, frozen=True, gc=False):
    """What the jobs of a bucket have in common: all that they need, except how large a share."""

    needs: str
    shares: bool
    cpus: int
    host_memory: int
    engine: str | None = None
    """Of chats and turns. Empty for those that have yet to be read."""
    size: int = 0
    """The memory of those, a gang, or a job that avoids a worker. Of turns, their size's bits."""
    gang: Gang | None = None
    avoid: str = ""
    reserved: int = 0
    """Negative for one job alone: with reservations, each gang and each under a quota differs."""

    @staticmethod
    def of(job: Job) -> "Shape":
        work, reserved = job.work, 1 if job.reservations else 0
        if text := job.text:
            serving = text.serving
            size = text.prompt.tokens.bit_length() if text.prompt else serving.memory
            amounts = serving.cpus, serving.host_memory
            return Shape(work.needs, False, *amounts, text.engine, size, reserved=reserved)
        shares, size = work.memory > 0 and not work.gang, 0
        if work.gang or job.avoid:
            size = work.memory
        cpus, memory = work.cpus, work.host_memory
        return Shape(work.needs, shares, cpus, memory, None, size, work.gang, job.avoid, reserved)


class Bucket(SizeRankIndex):
    """One tenant's queued jobs of one shape. Those that do not share have the size 0."""

    __slots__ = ("jobs", "plain", "shape", "tenant", "verdicts")

    def __init__(self, shape: Shape, tenant: str = "") -> None:
        super().__init__()
        self.shape, self.tenant = shape, tenant
        self.jobs: dict[int, Job] = {}
        """By rank."""
        self.verdicts: dict[str, tuple[Miss, ...]] = {}
        self.plain = False
        """Its jobs want nothing but one device, or a share of one."""

    def __len__(self) -> int:
        return len(self.jobs)

    def enter(self, job: Job) -> bool:
        """False if a job that is no larger is ahead of it."""
        self.jobs[rank := job.rank] = job
        return self.add(job.work.memory if self.shape.shares else 0, rank)

    def leave(self, job: Job) -> None:
        del self.jobs[rank := job.rank]
        self.remove(rank)

    @property
    def is_in_rank_order(self) -> bool:
        """Whether its jobs start strictly by rank, so that it can take and give up ranges."""
        return type(self) is Bucket and not self.shape.shares

    def enter_behind(self, first: Job, rest: list[Job]) -> None:
        """The rest of a range, whose first job has entered."""
        ranks = range(first.rank + 1, first.rank + 1 + len(rest))
        self.jobs.update(zip(ranks, rest, strict=True))
        self.add_behind(ranks)

    def behind(self, first: Job, most: int) -> list[Job]:
        """Up to so many jobs that follow one in its range, with no gap, and have never run."""
        ranks = range(first.rank + 1, first.rank + min(most + 1, first.range_end - first.seq))
        found = []
        for job in map(self.jobs.get, ranks):
            if job is None or job.attempts or job.counted or job.cancelling or job.updated:
                break
            found.append(job)
        return found

    def leave_behind(self, first: Job, count: int) -> list[Job]:
        """Take out so many that follow one, which stays."""
        self.remove_behind(ranks := range(first.rank + 1, first.rank + 1 + count))
        return [*map(self.jobs.pop, ranks)]

    @property
    def head(self) -> Job:
        return self.jobs[self.ranks[-1]]

    def first(self, room: int, cpus: int = 0, host_memory: int = 0) -> Job | None:
        """Among the jobs that ask for a share of at most `room` bytes, or for none.

        The host's amounts count only where the jobs differ in them.
        """
        step = bisect_right(self.sizes, room if room > 0 else 0)
        return self.jobs[self.ranks[step - 1]] if step else None

    def first_for(self, report: Report) -> Job | None:
        return self.first(report.device.memory, report.cpus, report.host_memory)


class MergedBucket(Bucket):
    """Jobs of many shapes that the same classes of workers can take.

    Searches visit every bucket, so beyond a few buckets a tenant's further shapes are merged.
    """

    __slots__ = ("_amounts",)

    def __init__(self, shape: Shape, tenant: str) -> None:
        super().__init__(shape, tenant)
        self._amounts = AmountTree()

    def enter(self, job: Job) -> bool:
        super().enter(job)
        self._amounts.add(job.rank, (job.work.memory, job.work.cpus, job.work.host_memory))
        return True

    def leave(self, job: Job) -> None:
        super().leave(job)
        self._amounts.remove(job.rank)

    def first_where(self, fits: Fits) -> Job | None:
        rank = self._amounts.first(fits)
        return None if rank is None else self.jobs[rank]

    def first(self, room: int, cpus: int = 0, host_memory: int = 0) -> Job | None:
        room, cpus, host_memory = max(room, 0), max(cpus, 0), max(host_memory, 0)
        return self.first_where(lambda m, c, h: m <= room and c <= cpus and h <= host_memory)


class Queue:
    def __init__(self, state: State) -> None:
        self._state = state
        self.tenants: dict[str, dict[Shape, Bucket]] = {}
        """Those that have queued jobs."""
        self.buckets: dict[int, Bucket] = {}
        """Of each queued job, by its sequence number."""
        self._priorities: dict[int, int] = {}
        self._highest: list[int] = []
        """A heap of those, negated. One that no job has stays until it comes to the top."""
        self._merged: dict[str, dict[int, Job]] = {}
        """By their needs."""
        self.top = 0
        """The highest priority."""
        self.least = 0
        """No plain bucket has a smaller share."""
        self.special = 0
        """How many buckets are not plain."""
        self._emptied: Bucket | None = None
        """In a cluster with room, each job would otherwise make a bucket and drop it."""
        self.avoiding: set[Bucket] = set()
        self.to_prefetch: dict[Bucket, SizeRankIndex] = {}
        """Of each bucket, the jobs with large inputs that no worker has been told to fetch."""
        self.woken_to_prefetch: set[Bucket] = set()
        """Those that have a new first one since the fact."""
        self.woken: dict[Bucket, Job | None] = {}
        """Those in which a job may have become able to start since the fact, and which if one."""

    def all(self) -> list[Bucket]:
        return [bucket for buckets in self.tenants.values() for bucket in buckets.values()]

    def join(self, job: Job) -> None:
        """Add a job that has just become queued."""
        buckets = self.tenants.get(job.work.tenant, ())
        is_crowded = len(buckets) >= self._state.parameters.most_buckets
        job.is_merged = is_crowded and not (job.text or job.avoid or Shape.of(job) in buckets)
        self.add(job)

    def _merged_for(self, job: Job, shape: Shape) -> Bucket:
        state, work = self._state, job.work
        granted = sorted(
            report for report, misses in state.verdicts[work.needs].items() if not misses
        )
        alike = f"{state.needs[work.needs].gpu} {' '.join(granted)}"
        shape = Shape(alike, shape.shares, min(shape.cpus, 1), 0, gang=shape.gang)
        if (merged := (buckets := self.tenants[work.tenant]).get(shape)) is None:
            merged = buckets[shape] = MergedBucket(shape, work.tenant)
            merged.verdicts = dict.fromkeys(granted, ())
            self.special += 1
        self._merged.setdefault(work.needs, {})[job.seq] = job
        return merged

    def regroup(self, needs: str | None = None) -> None:
        """After the verdicts on these needs, or on any, have changed."""
        self._emptied = None
        groups = self._merged.values() if needs is None else [self._merged.get(needs, {})]
        for job in [job for group in groups for job in group.values()]:
            self.remove(job)
            self.add(job)

    def add(self, job: Job, wake: bool = True) -> None:
        state, work, shape = self._state, job.work, Shape.of(job)
        tenant = work.tenant if state.parameters.queues_by_tenant else ""
        if job.reservations and (work.gang or state.accounts[tenant].limited):
            shape = replace(shape, reserved=-job.seq)
        if (buckets := self.tenants.get(tenant)) is None:
            buckets = self.tenants[tenant] = {}
        bucket = (
            self._merged_for(job, shape)
            if job.is_merged and not job.reservations
            else buckets.get(shape)
        )
        if bucket is None:
            bucket = self._emptied
            if bucket is None or bucket.jobs or bucket.shape != shape or bucket.tenant != tenant:
                bucket = Bucket(shape, tenant)
                bucket.verdicts = state.verdicts[work.needs]
                special = shape.cpus or shape.host_memory or shape.gang or shape.avoid or job.text
                on_host = state.needs[work.needs].gpu is False
                bucket.plain = not (special or on_host or shape.reserved < 0)
            buckets[shape] = bucket
            self.special += not bucket.plain
            if shape.avoid:
                self.avoiding.add(bucket)
        self.buckets[job.seq] = bucket
        if job.has_large_inputs and work.id not in state.prefetches:
            self.list_for_prefetch(job)
        if work.priority in self._priorities:
            self._priorities[work.priority] += 1
        else:
            self._priorities[work.priority] = 1
            heappush(self._highest, -work.priority)
            self.top = -self._highest[0]
        if 0 < work.memory < self.least:
            self.least = work.memory
        if not bucket.enter(job) or not wake:
            if bucket in self.woken:  # It may be behind one that starts, and then start too.
                self.woken[bucket] = None
        else:
            self.woken[bucket] = None if bucket in self.woken else job

    def remove(self, job: Job) -> None:
        bucket, priority = self.buckets.pop(job.seq), job.work.priority
        bucket.leave(job)
        if job.has_large_inputs and job.work.id not in self._state.prefetches:
            self.unlist_for_prefetch(job, bucket)
        if type(bucket) is MergedBucket:
            del self._merged[job.work.needs][job.seq]
            if not self._merged[job.work.needs]:
                del self._merged[job.work.needs]
        self._priorities[priority] -= 1
        if priority == self.top:
            highest = self._highest
            while highest and not self._priorities[-highest[0]]:
                del self._priorities[-heappop(highest)]
            self.top = -highest[0] if highest else 0
        if not bucket.jobs:
            buckets, self._emptied = self.tenants[bucket.tenant], bucket
            del buckets[bucket.shape]
            if not buckets:
                del self.tenants[bucket.tenant]
            self.woken.pop(bucket, None)
            self.avoiding.discard(bucket)
            self.special -= not bucket.plain
        elif job.text:  # The next turn may fit where this one did not.
            self.woken[bucket] = None
        elif self.woken and self.woken.get(bucket) is job:
            del self.woken[bucket]

    def list_for_prefetch(self, job: Job) -> None:
        bucket = self.buckets[job.seq]
        if (index := self.to_prefetch.get(bucket)) is None:
            index = self.to_prefetch[bucket] = SizeRankIndex()
        if index.add(job.work.memory if bucket.shape.shares else 0, job.rank):
            self.woken_to_prefetch.add(bucket)

    def unlist_for_prefetch(self, job: Job, bucket: Bucket) -> None:
        (index := self.to_prefetch[bucket]).remove(job.rank)
        if not index.ranks:
            del self.to_prefetch[bucket]

    def enter_behind(self, first: Job, rest: list[Job]) -> None:
        """The rest of a range, whose first job is in a bucket that is in rank order."""
        bucket = self.buckets[first.seq]
        bucket.enter_behind(first, rest)
        self.buckets.update(dict.fromkeys(range(first.seq + 1, first.range_end), bucket))
        self._priorities[first.work.priority] += len(rest)
        if bucket in self.woken:
            self.woken[bucket] = None

    def leave_behind(self, first: Job, count: int) -> list[Job]:
        rest = self.buckets[first.seq].leave_behind(first, count)
        for job in rest:
            del self.buckets[job.seq]
        self._priorities[first.work.priority] -= count
        return rest

    def find_least(self) -> None:
        sizes = [
            bucket.sizes[0] for buckets in self.tenants.values() for bucket in buckets.values()
        ]
        self.least = min(filter(None, sizes), default=1 << 60)

    def wake(self, tenant: str | None = None) -> None:
        buckets = self.all() if tenant is None else self.tenants.get(tenant, {}).values()
        self.woken.update(dict.fromkeys(buckets))
