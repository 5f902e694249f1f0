"""Measures for how long the pools' nodes were paid for. Times are microseconds."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from moorage.core.state.records import State
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import Pool, pool_of


@dataclass(slots=True)
class _Node:
    pool: Pool
    """As it was at the order."""
    ordered: int
    ended: int | None = None


class PaidTime(NamedTuple):
    pool: Pool
    start: int
    end: int


class NodeTimes:
    def __init__(self, state: State) -> None:
        self._state = state
        self._nodes: dict[str, _Node] = {}
        self.pool_by_worker: dict[str, str] = {}
        """Empty for a permanent one."""
        self.busy: defaultdict[str, float] = defaultdict(float)
        """By pool. Each pool that there has been is here."""

    def see(self, now: int, event: e.Event) -> None:
        match event:
            case e.PoolsSet(pools):
                self.busy.update({pool.name: self.busy[pool.name] for pool in pools})
            case e.NodeOrdered(node=node):
                self._nodes[node] = _Node(self._state.pools[pool_of(node)].pool, now)
            case e.NodeEnded(node):
                self._nodes[node].ended = now
            case e.WorkerAdmitted(offer=offer):
                self.pool_by_worker[offer.name] = pool_of(offer.node)

    def paid(self, last: int) -> list[PaidTime]:
        """From the first arrival to the `last` event of a job, and the idle time that follows."""
        times = []
        for node in self._nodes.values():
            latest = last + node.pool.idle_ms * 1000
            end = last if node.ended is None else min(node.ended, latest)
            if node.ordered <= last and node.ordered < end:
                times.append(PaidTime(node.pool, node.ordered, end))
        return times
