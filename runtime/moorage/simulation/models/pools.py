"""Plays the pools' providers, and the coordinator's review of them."""

from collections.abc import Iterator, Sequence

from moorage.core.policy.scaling import nodes
from moorage.core.policy.scaling.plan import loads_of
from moorage.core.state.pools import Node
from moorage.simulation.clock import SECOND, VirtualClock
from moorage.simulation.core_driver import CoreDriver
from moorage.simulation.inputs.pools import SimulatedPool
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import pool_of

_FRUITLESS_ROUNDS = 3


class SimulatedProviders:
    """A coordinator looks every second. This looks only after a fact, and when a time is up."""

    def __init__(
        self, clock: VirtualClock, core: CoreDriver, pools: Sequence[SimulatedPool]
    ) -> None:
        self._clock, self._core, self._state = clock, core, core.state
        self._pools = {each.pool.name: each for each in pools}
        self._seconds: set[int] = set()
        """Those at which it will look."""
        self._fruitless = 0
        """Nodes that were given back since a job last came, started or ended."""
        self._most_nodes = sum(each.pool.most for each in pools)
        self.has_given_up = False

    def start(self) -> None:
        """The nodes of each minimum are there before the first job."""
        self._core.on_fact = self._changed
        self._core.record(e.PoolsSet(tuple(each.pool for each in self._pools.values())))
        self._look()
        for node in list(self._state.nodes):
            self._join(node)

    def _changed(self) -> None:
        self._look_at(self._clock.now // SECOND + 1)

    def decided(self, decision: e.Event) -> None:
        match decision:
            case e.NodeOrdered(node=node) if self._clock.now:
                self._clock.after(self._pools[pool_of(node)].startup_ms * 1000, self._join, node)
            case e.NodeReleased(node=node):
                self._fruitless += 1
                self._clock.after(0, self._end, node)
            case e.Queued() | e.Placed() | e.JobFinished():
                self._fruitless = 0

    def submitted(self) -> None:
        self._fruitless = 0
        for each in self._pools.values():
            self._look_after(self._state.time + each.pool.wait_ms)

    def _look_after(self, time: int) -> None:
        """`time` is the log's."""
        self._look_at(-((e.SIMULATIONS_START_MS - time) // 1000))

    def _look_at(self, second: int) -> None:
        if second * SECOND > self._clock.now and second not in self._seconds:
            self._seconds.add(second)
            self._clock.after(second * SECOND - self._clock.now, self._look)

    def _look(self) -> None:
        self._seconds.discard(self._clock.now // SECOND)
        self._core.set_time()
        cluster = self._core.cluster
        is_in_vain = self._fruitless > _FRUITLESS_ROUNDS * self._most_nodes
        if is_in_vain and not any(load.jobs for load in cluster.fleet.loads.values()):
            self.has_given_up = True  # Or the run would never end.
            return
        # A plan for a long queue is slow, and changes nothing while all nodes are there and busy.
        has_room = len(self._state.nodes) < self._most_nodes
        if (has_room or any(self._empty_nodes())) and nodes.is_due(cluster):
            self._core.record(e.PoolsReviewed())
        for node in self._empty_nodes():
            self._look_after(node.active + self._pools[node.pool].pool.idle_ms)

    def _empty_nodes(self) -> Iterator[Node]:
        for name, node in self._state.nodes.items():
            loads = loads_of(self._core.cluster, name)
            if loads and not any(load.attempts for load in loads):
                yield node

    def _join(self, node: str) -> None:
        pool, report, _ = self._pools[pool_of(node)]
        for index in range(pool.workers):
            self._core.offer(f"{node}-{index}", node, report, node)

    def _end(self, node: str) -> None:
        for worker in self._state.nodes[node].workers:
            self._core.record(e.WorkerGone(worker, "left"))
            self._core.record(e.WorkerOverdue(worker))
        self._core.record(e.NodeEnded(node))
