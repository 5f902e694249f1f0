"""The best rank among entries of at most some size, found by one binary search."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush

_BLOCK = 32
_NONE = 1 << 100


class _Heads:
    """One rank for each size, in blocks, so that the least of a range of sizes is quickly found."""

    __slots__ = ("_least", "_ranks", "_sizes", "_starts")

    def __init__(self) -> None:
        # Arrays, since a search of a list would fetch each number from elsewhere in memory.
        self._starts = array("q", [0])
        self._sizes = [array("q")]
        self._ranks: list[list[int]] = [[]]
        self._least = [_NONE]

    def insert(self, size: int, rank: int) -> None:
        block = bisect_right(self._starts, size) - 1
        sizes, ranks = self._sizes[block], self._ranks[block]
        at = bisect_left(sizes, size)
        sizes.insert(at, size)
        ranks.insert(at, rank)
        if len(sizes) > _BLOCK:
            half = _BLOCK // 2
            self._starts.insert(block + 1, sizes[half])
            self._sizes[block : block + 1] = sizes[:half], sizes[half:]
            self._ranks[block : block + 1] = ranks[:half], ranks[half:]
            self._least[block : block + 1] = min(ranks[:half]), min(ranks[half:])
        elif rank < self._least[block]:
            self._least[block] = rank

    def change(self, size: int, rank: int | None) -> None:
        block = bisect_right(self._starts, size) - 1
        sizes, ranks = self._sizes[block], self._ranks[block]
        at = bisect_left(sizes, size)
        old = ranks[at]
        if rank is None:
            del sizes[at], ranks[at]
        else:
            ranks[at] = rank
        if not sizes and block:
            del self._starts[block], self._sizes[block], self._ranks[block], self._least[block]
        elif old == self._least[block] or (rank is not None and rank < old):
            self._least[block] = min(ranks) if ranks else _NONE

    def least(self, low: int, high: int) -> int:
        """Among the sizes from `low` up to but not including `high`."""
        starts = self._starts
        block = bisect_right(starts, low) - 1
        sizes, ranks = self._sizes[block], self._ranks[block]
        start = bisect_left(sizes, low)
        if block + 1 == len(starts) or high <= starts[block + 1]:
            ranks = ranks[start : bisect_left(sizes, high)]
            return min(ranks) if ranks else _NONE
        last, least = bisect_left(starts, high) - 1, self._least
        found = min(least[block + 1 : last]) if last > block + 1 else _NONE
        if least[block] < found and start < len(ranks) and (edge := min(ranks[start:])) < found:
            found = edge
        if least[last] < found and (end := bisect_left(self._sizes[last], high)):
            found = min(found, *self._ranks[last][:end])
        return found


class SizeRankIndex:
    """`sizes` and `ranks` hold each entry that outranks all those of its size or less.

    So sizes rise and ranks fall from step to step, and the last step is the best entry of all.
    A removed rank stays in the heap of its size until it comes to the top.
    """

    __slots__ = ("_entries", "_heads", "_heaps", "ranks", "sizes")

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.ranks: list[int] = []
        self._entries: dict[int, int] = {}
        self._heaps: dict[int, list[int]] = {}
        self._heads = _Heads()

    def add(self, size: int, rank: int) -> bool:
        """True if it is a step. The size 0 is only for an index that has no other."""
        self._entries[rank] = size
        if not size:
            heappush(only := self._heaps.get(0) or self._heaps.setdefault(0, []), rank)
            if is_first := only[0] == rank:
                self.sizes, self.ranks = [0], [rank]
            return is_first
        if heap := self._heaps.get(size):
            heappush(heap, rank)
            if heap[0] != rank:
                return False
            self._heads.change(size, rank)
        else:
            self._heaps[size] = [rank]
            self._heads.insert(size, rank)
        sizes, ranks = self.sizes, self.ranks
        end = bisect_right(sizes, size)
        if end and ranks[end - 1] < rank:
            return False
        start = end - (end > 0 and sizes[end - 1] == size)
        while end < len(ranks) and ranks[end] > rank:
            end += 1
        sizes[start:end], ranks[start:end] = (size,), (rank,)
        return True

    def add_behind(self, ranks: Sequence[int]) -> None:
        """Entries of size 0 that are all behind one that is there."""
        self._entries.update(dict.fromkeys(ranks, 0))
        heap = self._heaps[0]
        for rank in ranks:
            heappush(heap, rank)

    def remove_behind(self, ranks: Sequence[int]) -> None:
        """Entries that are all behind one of their size that stays."""
        for rank in ranks:
            del self._entries[rank]

    def remove(self, rank: int) -> None:
        entries, sizes, ranks = self._entries, self.sizes, self.ranks
        size = entries.pop(rank)
        heap = self._heaps[size]
        if heap[0] != rank:
            return
        while heap and heap[0] not in entries:
            heappop(heap)
        if not size:
            self.sizes, self.ranks = sizes if heap else [], heap[:1]
            return
        if not heap:
            del self._heaps[size]
        self._heads.change(size, heap[0] if heap else None)
        step = bisect_right(sizes, size) - 1
        if ranks[step] != rank:
            return
        del sizes[step], ranks[step]
        high = sizes[step] if step < len(sizes) else _NONE
        worst = ranks[step - 1] if step else _NONE
        while high > size and (found := self._heads.least(size, high)) < worst:
            high = entries[found]
            sizes.insert(step, high)
            ranks.insert(step, found)
