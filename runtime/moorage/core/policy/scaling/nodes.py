"""Ordering nodes, and giving them back. Each is drained first, and released once it is empty."""

from msgspec.structs import replace

from moorage.core.policy import parking, quarantine
from moorage.core.policy.outcomes import Decisions
from moorage.core.policy.scaling.plan import Plan, loads_of
from moorage.core.state.cluster import Cluster
from moorage.core.state.pools import shortfall
from moorage.core.state.records import Job
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import node_id

_FIRST_BACKOFF_MS, _LONGEST_BACKOFF_MS = 30_000, 1_800_000
_PROVEN_MS = 300_000
"""The end of a node that was ready for so long is no failure of its pool."""


def _drain(cluster: Cluster, cause: int, name: str, why: str) -> Decisions:
    yield e.NodeDrained(cause, name, why)
    for load in loads_of(cluster, name):
        yield from quarantine.vacate(cluster, cause, load.name)


def fail(cluster: Cluster, cause: int, name: str, problem: str) -> Decisions:
    """Nodes that fail together count as one failure."""
    state, node = cluster.state, cluster.state.nodes[name]
    is_new = node.phase == "starting" or state.time - node.joined < _PROVEN_MS
    if node.is_wanted and is_new and (known := state.pools[node.pool]).until <= state.time:
        rest = min(_FIRST_BACKOFF_MS << min(known.failures_at(state.time), 16), _LONGEST_BACKOFF_MS)
        yield e.PoolBackedOff(cause, node.pool, state.time + rest, problem)
    if node.is_wanted:
        yield from _drain(cluster, cause, name, problem)


def objection(cluster: Cluster, offer: e.Offer) -> str:
    """Why a worker that names a node is not admitted."""
    state = cluster.state
    if not (node := state.nodes.get(offer.node)) or node.phase == "released":
        return f"the node {offer.node} was given back, or was never ordered"
    if offer.name in node.workers:
        return ""
    report = state.reports[offer.report]
    report = replace(report, device=replace(report.device, memory=offer.available))
    short = shortfall(state.pools[node.pool].pool, report)
    return short and f"{offer.name} has less than the pool {node.pool} declares ({short})"


def _idle_sessions(cluster: Cluster, name: str, since: int) -> list[Job] | None:
    """None if it holds anything else, or one that would not come back as it is."""
    jobs = [job for load in loads_of(cluster, name) for job in load.attempts.values()]
    for job in jobs:
        if not (session := job.session) or session.pinned or session.active > since:
            return None
        attempt = job.attempts[-1]
        if (
            attempt.suspension
            or attempt.opened is None
            or not cluster.sessions.is_idle(job.work.id)
        ):
            return None
    return jobs


def _review_node(cluster: Cluster, cause: int, name: str, plan: Plan, wanted: int) -> Decisions:
    """Its pool has `wanted` nodes that are starting or ready."""
    state, node, loads = cluster.state, cluster.state.nodes[name], loads_of(cluster, name)
    known = state.pools[node.pool]
    pool, since = known.pool, state.time - known.pool.idle_ms
    sound = sum(not load.worker.quarantine for load in loads)
    is_busy = any(load.attempts for load in loads)
    if node.phase == "starting" and state.time - node.ordered >= pool.start_ms:
        joined = f"{len(node.workers)} of {pool.workers} workers"
        yield from fail(
            cluster, cause, name, f"{joined} joined in {show_seconds(pool.start_ms / 1000)}"
        )
    elif wanted > known.most:
        yield from _drain(cluster, cause, name, "its pool has more nodes than it may")
    elif loads and (short := shortfall(pool, loads[0].cls.report)):
        yield from _drain(cluster, cause, name, f"its pool now declares more ({short})")
    elif (
        node.phase == "ready"
        and sound < min(pool.workers, len(node.workers))
        and not (sound and is_busy)
    ):
        yield from fail(cluster, cause, name, f"{sound} of {len(node.workers)} workers still work")
    elif node.phase == "ready" and all(load.worker.drained for load in loads):
        yield from _drain(cluster, cause, name, "its workers were drained")
    elif node.phase == "ready" and wanted > pool.least and node.active <= since:
        is_kept = name in plan.kept or any(load.reservation for load in loads)
        sessions = None if is_kept else _idle_sessions(cluster, name, since)
        for job in sessions or ():
            yield from parking.park(cause, job, "idle_node")
        if sessions == [] and any(load.worker.phase == "away" for load in loads):
            yield from fail(cluster, cause, name, "it has lost a worker")
        elif sessions == []:
            yield from _drain(
                cluster, cause, name, f"it was idle for {show_seconds(pool.idle_ms / 1000)}"
            )


def review(cluster: Cluster, cause: int) -> Decisions:
    state, plan = cluster.state, Plan(cluster)
    wanted = dict.fromkeys(state.pools, 0)
    for node in state.nodes.values():
        wanted[node.pool] += node.is_wanted
    for name, node in reversed(state.nodes.items()):
        if node.is_wanted:
            yield from _review_node(cluster, cause, name, plan, wanted[node.pool])
            wanted[node.pool] -= not node.is_wanted
        if node.phase == "draining" and not any(ld.attempts for ld in loads_of(cluster, name)):
            yield e.NodeReleased(cause, name)
    for pool, job in plan.orders:
        if state.pools[pool].until <= state.time:  # It may just have failed.
            yield e.NodeOrdered(cause, node_id(pool, state.time, state.seq + 1), job)


def is_due(cluster: Cluster) -> bool:
    """Whether a review would decide anything."""
    return bool(cluster.state.pools) and next(review(cluster, 0), None) is not None


def on_reviewed(cluster: Cluster, event: e.PoolsReviewed, cause: int) -> Decisions:
    return review(cluster, cause)


def on_failed(cluster: Cluster, event: e.NodeFailed, cause: int) -> Decisions:
    return fail(cluster, cause, event.node, event.problem)
