"""The current policy: the rule of the fact, then placement, then what sessions call for.

Suspended jobs are looked at before placement, and again at the end if the queue outranks them.
"""

from collections.abc import Iterable

from moorage.core.event_table import by_event
from moorage.core.policy import parking
from moorage.core.policy.kinds.registry import KINDS, OWN_RULES
from moorage.core.policy.outcomes import Decisions
from moorage.core.policy.placement import placement, prefetching
from moorage.core.policy.rules import jobs, suspensions, workers
from moorage.core.policy.scaling import nodes
from moorage.core.policy.suspension import resuming
from moorage.core.state.cluster import Cluster
from moorage_protocol.model.events import Queued
from moorage_protocol.model.ranges import Entry

_RULES = by_event(jobs, nodes, suspensions, workers) | OWN_RULES


def _is_saturated(cluster: Cluster, session_id: str) -> bool:
    calls = cluster.sessions.calls.get(session_id)
    if not calls or len(calls.sent) < cluster.state.parameters.call_window:
        return False
    job = cluster.sessions.live.get(session_id)
    return job is not None and not job.text and job.phase == "running"


class Policy:
    def decide(self, cluster: Cluster, fact: Entry, cause: int) -> Decisions:
        yield from self.rule(cluster, fact, cause)
        while due := cluster.gates.due:
            job = due[min(due)]
            yield Queued(cause, job.work.id, job.counted, job.avoid)
        fleet, queue = cluster.fleet, cluster.queue
        while fleet.in_suspension and (events := resuming.next_step(cluster, cause, False)):
            yield from events
        if (fleet.freed or queue.woken or fleet.shaken) and queue.buckets:
            yield from self.place(cluster, cause)
        if cluster.sessions.touched or cluster.sessions.live:
            yield from self.follow_up(cluster, cause)
        while fleet.in_suspension and (events := resuming.next_step(cluster, cause, True)):
            yield from events
            yield from self.follow_up(cluster, cause)
        if queue.to_prefetch and cluster.caches.open:
            yield from prefetching.orders(cluster, cause)

    def rule(self, cluster: Cluster, fact: Entry, cause: int) -> Iterable[Entry]:
        return rule(cluster, fact, cause) if (rule := _RULES.get(type(fact))) else ()

    def place(self, cluster: Cluster, cause: int) -> Iterable[Entry]:
        return placement.place(cluster, cause)

    def follow_up(self, cluster: Cluster, cause: int) -> Decisions:
        """After a fact's other decisions: what each session that they touched now calls for."""
        sessions = cluster.sessions
        if len(sessions.touched) == 1 and not cluster.queue.buckets:
            (only,) = sessions.touched
            if _is_saturated(cluster, only):  # As after each submission of a long pipeline.
                return
        done: dict[str, int] = {}
        # A decision about one session can touch another, whose call waited for it.
        while pending := [s for s in sorted(sessions.touched) if done.get(s) != cluster.state.seq]:
            for session_id in pending:
                if job := sessions.live.get(session_id):
                    yield from KINDS[job.work.kind].advance(cluster, cause, job)
                done[session_id] = cluster.state.seq
        if cluster.queue.buckets:
            yield from self.place(cluster, cause)
            if sessions.rested:
                yield from parking.make_room(cluster, cause)
