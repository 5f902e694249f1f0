"""`apply`: the one way in which a state and its indexes change."""

from moorage.core.event_table import by_event
from moorage.core.state.apply import (
    chats,
    jobs,
    pools,
    ranges,
    sessions,
    settings,
    suspensions,
    workers,
)
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage_protocol.model import events as e
from moorage_protocol.model.ranges import FACTS, Entry

_APPLY = by_event(chats, jobs, pools, ranges, sessions, settings, suspensions, workers)
"""On other events only later decisions, or workers, act."""
_FACTS = frozenset((*e.Fact.__subclasses__(), *FACTS))


def apply(cluster: Cluster, event: Entry) -> None:
    state = cluster.state
    state.seq += 1
    if (kind := type(event)) in _FACTS:
        # These spare the policy a search. A snapshot has none, so none outlasts its fact.
        cluster.sessions.touched.clear()
        cluster.queue.woken.clear()
        cluster.fleet.freed.clear()
        cluster.fleet.shaken = False
        if cluster.caches.due or cluster.queue.woken_to_prefetch:
            cluster.caches.due.clear()
            cluster.caches.changed.clear()
            cluster.queue.woken_to_prefetch.clear()
        if state.time >= state.halving and kind is not e.ClockStepped:
            cluster.accounts.halve()
    try:
        if change := _APPLY.get(kind):
            change(cluster, event)
    except KeyError as error:
        raise Inconsistent(f"it names {error}, which does not exist at that point") from None
