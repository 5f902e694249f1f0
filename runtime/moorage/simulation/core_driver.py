"""Feeds facts to the core at the virtual time, and keeps the log if one is wanted."""

from collections.abc import Callable

from moorage.core.policy.decide import decide
from moorage.core.state.apply import apply
from moorage.core.state.cluster import Cluster
from moorage.simulation.clock import VirtualClock
from moorage.simulation.output.metrics import Tally
from moorage.store import event_log
from moorage.store.backend import StoreConnection
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.ids import new_id
from moorage_protocol.model.events import (
    SIMULATIONS_START_MS,
    Event,
    Offer,
    ReportDefined,
    WorkerOffered,
)
from moorage_protocol.model.ranges import Entry, Range
from moorage_protocol.record import digest_of


class CoreDriver:
    def __init__(self, clock: VirtualClock, db: StoreConnection | None) -> None:
        self._clock, self._db = clock, db
        self.cluster = Cluster()
        self._head = event_log.Head(log=new_id())
        self._batch: list[Entry] = []
        self.state = self.cluster.state
        self.tally = Tally(self.cluster)
        self.on_decision: Callable[[Event], None] = lambda _: None
        """Must record nothing itself: the fact's other decisions are still to come."""
        self.on_fact: Callable[[], None] = lambda: None
        self._digests: dict[int, str] = {}
        """By the identity of a report, which its fleet keeps alive."""

    def set_time(self) -> None:
        if (time := SIMULATIONS_START_MS + self._clock.now // 1000) != self.state.time:
            self.flush()
            self.state.time = time

    def offer(self, name: str, host: str, report: Report, node: str = "") -> None:
        if not (digest := self._digests.get(id(report))):
            digest = self._digests[id(report)] = digest_of(report)
        if digest not in self.state.reports:
            self.record(ReportDefined(digest, report))
        offer = Offer(name, "1", host, 0, digest, report.device.memory, node=node)
        self.record(WorkerOffered(offer))

    def record(self, fact: Event) -> None:
        self.set_time()
        self._apply(fact)
        self.on_fact()
        for decision in decide(self.cluster, fact):
            # Only a range of facts leads to one of decisions.
            assert not isinstance(decision, Range)
            self._apply(decision)
            self.on_decision(decision)

    def _apply(self, event: Event) -> None:
        self._batch.append(event)
        self.tally.see(self._clock.now, event)
        apply(self.cluster, event)

    def flush(self) -> None:
        if self._db and self._batch:
            epoch, time = self.state.epoch, self.state.time
            self._head = event_log.append(self._db, self._head, epoch, time, self._batch)
        self._batch = []
