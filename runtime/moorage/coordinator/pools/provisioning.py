"""Making the providers' nodes agree with the log's.

A node is started only after its order is on disk, and only by the coordinator that ordered it. So
none is started twice. One whose start was lost in a crash fails, and another is ordered. Stopping
is repeated until it succeeds, by any coordinator, and is also done to nodes that the log lacks.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from moorage.coordinator.pools.calls import Answer, Call, Calls
from moorage.core.policy.scaling import nodes
from moorage.core.state.cluster import Cluster
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import Pool, is_node_id, ordered_at, pool_of

log = logging.getLogger("moorage")

_AT_ONCE = 8
"""Calls of one kind to one pool's provider."""
_LIST_SECONDS, _RARELY_SECONDS = 10.0, 300.0
_RETRY_SECONDS = 10.0
_STRAGGLER_SECONDS = 30.0
"""For so long, an earlier coordinator's call may still be starting a node."""


class Provisioning:
    def __init__(
        self,
        cluster: Cluster,
        pools: tuple[Pool, ...],
        calls: Calls,
        record: Callable[[e.Event], None],
        now: float,
    ) -> None:
        self._cluster, self._calls, self._record = cluster, calls, record
        self._state, self._began = cluster.state, now
        self._list_at = {pool.name: now for pool in pools}
        self._first = cluster.state.seq
        """Nodes that are ordered after this event are its own to start."""
        self._asked: set[str] = set()
        self._started: dict[str, float] = {}
        """When each call to start a node came back."""
        self._running: dict[Call, float] = {}
        self._stop_at: dict[str, float] = {}
        self._strays: set[str] = set()
        self._is_due = False
        logged = [known.pool for known in self._state.pools.values() if not known.is_removed]
        if {pool.name: pool for pool in logged} != {pool.name: pool for pool in pools}:
            record(e.PoolsSet(pools))

    def note_worker(self, node: str) -> None:
        """One whose node the log lacks was rejected, and that node is stopped."""
        if pool_of(node) in self._list_at and is_node_id(node) and node not in self._state.nodes:
            self._strays.add(node)

    def review(self, now: float) -> None:
        """About once a second, within a cycle."""
        if not self._state.pools:
            return
        while self._calls.answers:
            answer = self._calls.answers.popleft()
            self._take(answer, self._running.pop(answer.call), now)
        if nodes.is_due(self._cluster):
            self._record(e.PoolsReviewed())
        for name, node in list(self._state.nodes.items()):
            if node.phase == "released" and node.pool not in self._list_at:
                self._cannot_stop(name, "put its pool's table back, with max = 0")
        self._is_due = True

    def _cannot_stop(self, name: str, problem: str) -> None:
        if (node := self._state.nodes.get(name)) and not node.problem:
            self._record(e.NodeFailed(name, f"cannot stop {name}: {problem}"))

    def _end(self, name: str) -> None:
        self._record(e.NodeEnded(name))
        self._asked.discard(name)
        self._started.pop(name, None)

    def _take(self, answer: Answer, began: float, now: float) -> None:
        (action, pool, name), problem = answer.call, answer.problem
        if problem:
            log.warning("the pool %s cannot %s %s: %s", pool, action, name or "its nodes", problem)
        if action == "start":
            self._started[name] = now
            if problem and self._state.nodes[name].is_wanted:
                self._record(e.NodeFailed(name, problem))
        elif action == "stop" and problem:
            self._stop_at[name] = now + _RETRY_SECONDS
            self._cannot_stop(name, problem)
        elif action == "stop":
            self._stop_at.pop(name, None)
            self._strays.discard(name)
            if (node := self._state.nodes.get(name)) and node.phase == "released":
                self._end(name)
        elif answer.nodes is not None:
            self._compare(pool, answer.nodes, began)

    def _compare(self, pool: str, listed: Mapping[str, bool], began: float) -> None:
        """A coordinator that was replaced while it was frozen leaves later nodes alone."""
        state = self._state
        self._strays.update(
            name
            for name in listed.keys() - state.nodes.keys()
            if pool_of(name) == pool and is_node_id(name) and ordered_at(name) <= state.seq
        )
        for name, node in list(state.nodes.items()):
            if node.pool == pool and node.is_wanted and not listed.get(name):
                is_own, settled = ordered_at(name) > self._first, self._began + _STRAGGLER_SECONDS
                if (self._started.get(name, began) if is_own else settled) < began:
                    what = "it has ended" if node.workers else "it ended before a worker joined"
                    self._record(e.NodeFailed(name, what))

    def _due(self, now: float) -> Iterator[Call]:
        for name, node in self._state.nodes.items():
            is_own = ordered_at(name) > self._first
            if node.phase == "starting" and is_own and name not in self._asked:
                yield Call("start", node.pool, name)
            elif node.phase == "released" and Call("start", node.pool, name) not in self._running:
                is_settled = is_own or node.workers or now >= self._began + _STRAGGLER_SECONDS
                yield from [Call("stop", node.pool, name)] * bool(is_settled)
        yield from (Call("stop", pool_of(name), name) for name in sorted(self._strays))
        yield from (Call("list", pool) for pool, at in self._list_at.items() if now >= at)

    def after_commit(self, now: float) -> None:
        if not self._is_due:
            return
        self._is_due, counts = False, Counter(call[:2] for call in self._running)
        for call in list(self._due(now)):
            is_blocked = call in self._running or now < self._stop_at.get(call.node, now)
            if is_blocked or call.pool not in self._list_at or counts[call[:2]] >= _AT_ONCE:
                continue
            counts[call[:2]] += 1
            self._running[call] = now
            if call.action == "start":
                self._asked.add(call.node)
                self._list_at[call.pool] = min(self._list_at[call.pool], now + _LIST_SECONDS)
            elif call.action == "list":
                has_nodes = any(node.pool == call.pool for node in self._state.nodes.values())
                is_recent = has_nodes or now < self._began + _RARELY_SECONDS
                self._list_at[call.pool] = now + (_LIST_SECONDS if is_recent else _RARELY_SECONDS)
            self._calls.begin(call)
