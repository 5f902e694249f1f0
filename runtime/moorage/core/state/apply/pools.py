"""Events of pools and their nodes."""

from msgspec.structs import replace

from moorage.core.state.cluster import Cluster
from moorage.core.state.pools import Node, PoolState, shortfall
from moorage.core.state.records import Inconsistent, State, Worker
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import pool_of


def _drop_removed(state: State) -> None:
    in_use = {node.pool for node in state.nodes.values()}
    state.pools = {n: pool for n, pool in state.pools.items() if n in in_use or not pool.is_removed}


def on_set(cluster: Cluster, event: e.PoolsSet) -> None:
    """A pool whose terms have changed is tried again at once."""
    state, given = cluster.state, {pool.name: pool for pool in event.pools}
    for name, known in state.pools.items():
        known.is_removed = name not in given
    for name, pool in given.items():
        if not (before := state.pools.get(name)) or before.pool != pool:
            state.pools[name] = PoolState(pool, cost=before.cost if before else 0.0)
    _drop_removed(state)
    cluster.review_waiting()


def on_ordered(cluster: Cluster, event: e.NodeOrdered) -> None:
    state = cluster.state
    pool = state.pools[pool_of(event.node)].pool
    if event.node in state.nodes:
        raise Inconsistent(f"node {event.node} was ordered twice")
    state.nodes[event.node] = Node(pool.name, state.time, pool.price, event.job)


def join(cluster: Cluster, worker: Worker) -> None:
    """Before the worker is added to the fleet."""
    state, offer = cluster.state, worker.offer
    node = state.nodes[offer.node]
    known, worker.drained = state.pools[node.pool], worker.drained or not node.is_wanted
    if offer.name not in node.workers:
        node.workers.append(offer.name)
        node.joined = node.active = state.time
    if node.phase == "starting" and len(node.workers) >= known.pool.workers:
        node.phase, known.problem = "ready", known.problem * (known.until > state.time)
    found = replace(state.reports[offer.report], labels=known.pool.offers.labels)
    if found == known.found:
        known.available = max(known.available, offer.available)
    elif node.is_wanted and not shortfall(known.pool, found):
        known.found, known.available = found, offer.available
        cluster.review_waiting()


def on_drained(cluster: Cluster, event: e.NodeDrained) -> None:
    node = cluster.state.nodes[event.node]
    node.phase, node.why = "draining", event.why
    for load in filter(None, map(cluster.fleet.loads.get, node.workers)):
        if load.worker.offer.node == event.node:
            load.worker.drained = True
            cluster.fleet.changed(load)


def on_failed(cluster: Cluster, event: e.NodeFailed) -> None:
    if (node := cluster.state.nodes[event.node]).phase == "released":
        node.problem = event.problem


def on_released(cluster: Cluster, event: e.NodeReleased) -> None:
    cluster.state.nodes[event.node].phase = "released"


def on_ended(cluster: Cluster, event: e.NodeEnded) -> None:
    state = cluster.state
    if (node := state.nodes.pop(event.node)).phase != "released":
        raise Inconsistent(f"node {event.node} has not been released")
    state.pools[node.pool].cost += node.cost(state.time)
    _drop_removed(state)


def on_backed_off(cluster: Cluster, event: e.PoolBackedOff) -> None:
    known = cluster.state.pools[event.pool]
    known.failures = known.failures_at(cluster.state.time) + 1
    known.until, known.problem = event.until, event.problem
