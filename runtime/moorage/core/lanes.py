"""The queue, arranged so that the first job that fits is found without a scan."""

from typing import NamedTuple

from sortedcontainers import SortedList

from moorage.core.state import Job

Rank = tuple[int, int, str]
_LEAVES = 1 << 54


class Shape(NamedTuple):
    """What the jobs of a lane have in common: all that they need, except how much memory."""

    needs: str
    shares: bool
    cpus: int
    host_memory: int

    @classmethod
    def of(cls, job: Job) -> "Shape":
        work = job.work
        return cls(work.needs, work.memory > 0, work.cpus, work.host_memory)


class Lane:
    """Queued jobs of one shape: a list per memory size, under a sparse tree of their best ranks."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._sizes: dict[int, SortedList[Rank]] = {}
        self._best: dict[int, Rank] = {}

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add(self, job: Job) -> None:
        size = job.work.memory
        if size not in self._sizes:
            self._sizes[size] = SortedList()
        self._sizes[size].add(job.rank)
        if size:
            self._raise(size)

    def remove(self, job: Job) -> None:
        size = job.work.memory
        self._sizes[size].remove(job.rank)
        if not self._sizes[size]:
            del self._sizes[size]
        if size:
            self._raise(size)

    def first(self, room: int) -> Rank | None:
        """The best rank among jobs that ask for at most `room` bytes."""
        if not self.shape.shares:
            return self._sizes[0][0]
        best = None
        node = _LEAVES + max(room, 0) + 1
        while node > 1:
            if node & 1 and (rank := self._best.get(node - 1)) and (best is None or rank < best):
                best = rank
            node >>= 1
        return best

    def _raise(self, size: int) -> None:
        node = _LEAVES + size
        best = self._sizes[size][0] if size in self._sizes else None
        while node and self._best.get(node) != best:
            if best is None:
                del self._best[node]
            else:
                self._best[node] = best
            if (other := self._best.get(node ^ 1)) and (best is None or other < best):
                best = other
            node >>= 1
