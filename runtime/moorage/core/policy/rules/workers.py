"""Facts of workers."""

from moorage.core.policy import quarantine
from moorage.core.policy.outcomes import (
    Decisions,
    verdicts,
)
from moorage.core.policy.rules.jobs import settle
from moorage.core.policy.scaling import nodes
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model import events as e
from moorage_protocol.model.work import RETURNED, Ending

_GONE = {
    "silent": Ending("lost", detail="it fell silent"),
    "died": Ending("lost", detail="it died"),
    "revoked": Ending("lost", detail="its key was revoked"),
    # It reported all that it had before it left, so what remains never reached it.
    "left": RETURNED,
}
_SUCCEEDED_BY = Ending("lost", detail="its successor joined")


def _lose_attempts(cluster: Cluster, cause: int, worker: str, ending: Ending) -> Decisions:
    for ticket, job in sorted(cluster.fleet.loads[worker].attempts.items()):
        if not job.work.traits.runs_in_parent:
            yield e.AttemptLost(cause, job.work.id, ticket, ending, worker if job.work.gang else "")
            yield from settle(cluster, cause, job, ticket, worker)


def _objection(cluster: Cluster, offer: e.Offer) -> str | None:
    workers, reports = cluster.state.workers, cluster.state.reports
    holder = workers.get(offer.name)
    holds = cluster.state.parameters.keeps_name
    if holder and holder.phase in holds and holder.offer.incarnation > offer.incarnation:
        return f"a newer process has taken over the name {offer.name}"
    names = sorted(cluster.fleet.gpus.get(offer.gpu, ())) if offer.gpu else []
    others = [workers[n].offer for n in names if n != offer.name and workers[n].phase != "away"]
    if others and not all(sharer.gpu_memory for sharer in (offer, *others)):
        return (
            f"{others[0].name} already serves {offer.gpu}. Workers share a GPU only when each "
            "is given --memory-limit."
        )
    total = sum(reports[sharer.report].device.memory for sharer in (offer, *others))
    if others and total > offer.gpu_memory:
        return (
            f"the memory limits on {offer.gpu} would add up to {show_bytes(total)}, and it has "
            f"{show_bytes(offer.gpu_memory)}. Give a lower --memory-limit."
        )
    return None


def on_offered(cluster: Cluster, event: e.WorkerOffered, cause: int) -> Decisions:
    offer = event.offer
    if objection := _objection(cluster, offer):
        yield e.WorkerRejected(cause, offer.incarnation, objection)
        return
    if offer.node and (objection := nodes.objection(cluster, offer)):
        yield e.WorkerRejected(cause, offer.incarnation, objection)
        if offer.node in cluster.state.nodes:
            yield from nodes.fail(cluster, cause, offer.node, objection)
        return
    before = cluster.state.workers.get(offer.name)
    if before and before.offer.incarnation != offer.incarnation:
        yield from _lose_attempts(cluster, cause, offer.name, _SUCCEEDED_BY)
    yield e.WorkerAdmitted(cause, offer)
    for needs in sorted(cluster.wanted):
        yield from verdicts(cluster, cause, needs)


def on_unreadable(cluster: Cluster, event: e.OfferUnreadable, cause: int) -> Decisions:
    yield e.WorkerRejected(cause, event.incarnation, event.problem)


def on_gone(cluster: Cluster, event: e.WorkerGone, cause: int) -> Decisions:
    return _lose_attempts(cluster, cause, event.worker, _GONE[event.why])


def on_drain(cluster: Cluster, event: e.DrainRequested, cause: int) -> Decisions:
    yield from () if event.undo else quarantine.vacate(cluster, cause, event.worker)


def on_probe_failed(cluster: Cluster, event: e.ProbeFailed, cause: int) -> Decisions:
    if event.worker not in cluster.state.workers:
        raise Inconsistent(f"there is no worker {event.worker}")
    return quarantine.quarantine(
        cluster, cause, event.worker, f"its device failed: {event.problem}"
    )
