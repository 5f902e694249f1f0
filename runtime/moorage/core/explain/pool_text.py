"""What `explain` and `moorage pools` say about pools."""

from collections.abc import Iterator

from moorage.core.policy import pool_offers
from moorage.core.policy.scaling.plan import has_to_wait
from moorage.core.state.cluster import Cluster
from moorage.core.state.pools import PoolState
from moorage.core.state.records import Job, State
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.explanations import plural
from moorage_protocol.model.views import NodeInfo, PoolInfo


def _ago(state: State, time: int) -> str:
    return show_seconds(max(abs(state.time - time), 1000) // 1000)


def _outlook(cluster: Cluster, job: Job, known: PoolState) -> str:
    state, name = cluster.state, known.pool.name
    nodes = {node: each for node, each in state.nodes.items() if each.pool == name}
    starting = [node for node, each in nodes.items() if each.phase == "starting"]
    if own := [node for node in starting if nodes[node].job == job.work.id]:
        return (
            f"is starting {', '.join(own[:3])} for it, since {_ago(state, nodes[own[0]].ordered)}"
        )
    if known.until > state.time:
        return f"is tried again in {_ago(state, known.until)}, as it has failed: {known.problem}"
    if starting:
        return f"is starting {plural(len(starting), 'node')}"
    if len(nodes) >= known.most:
        return f"has its maximum of {plural(known.most, 'node')}"
    if has_to_wait(cluster, job, known):
        return f"may start a node for it in {_ago(state, job.time + known.pool.wait_ms)}"
    return "could start a node for it"


def verdict(pool: str, misses: tuple[Miss, ...]) -> str:
    said = f"cannot run it: {'; '.join(map(str, misses))}" if misses else "could run it"
    return f"The pool {pool} {said}."


def reasons(cluster: Cluster, job: Job) -> Iterator[str]:
    """For a job that waits, or was just refused."""
    for name, known in cluster.state.pools.items():
        if not known.most:
            yield f"The pool {name} may have no nodes."
        elif misses := pool_offers.misses(cluster, job, known):
            yield verdict(name, misses)
        elif job.work.id in cluster.state.jobs:
            yield f"The pool {name} {_outlook(cluster, job, known)}."


def pool_infos(state: State) -> Iterator[PoolInfo]:
    for name, known in state.pools.items():
        pool, own = known.pool, {n: node for n, node in state.nodes.items() if node.pool == name}
        yield PoolInfo(
            *(name, pool.provider, pool.offers.device.model, pool.workers, pool.least, known.most),
            price=pool.price,
            cost=known.cost + sum(node.cost(state.time) for node in own.values()),
            nodes=tuple(
                NodeInfo(n, node.phase, node.ordered, tuple(node.workers), node.job, node.why)
                for n, node in own.items()
            ),
            problem=next((node.problem for node in own.values() if node.problem), known.problem),
            until=known.until if known.until > state.time else None,
        )
