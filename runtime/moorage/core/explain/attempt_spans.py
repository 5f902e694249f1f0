"""Each attempt's time on each of its workers, from the events alone.

The audit's reports and the dashboard's timeline both come from here. This follows only jobs and
workers, and not the core's whole state, which would halve its speed.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from moorage_protocol.capabilities.worker_report import Device, Report
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending, Outcome, Work


class AttemptSpan(Struct, gc=False):
    work: Work
    placed: e.Placed
    ticket: int
    rank: int
    offer: e.Offer
    device: Device
    start: int
    charged_from: int | None
    """When it began to count as use of the device. None if it was always behind another."""
    end: int | None = None
    ending: Ending | None = None
    room_for: str = ""
    suspended: tuple[tuple[int, int | None], ...] = ()
    """From when and until when it held no device."""
    model: str = ""
    """Of a turn."""

    @property
    def share(self) -> float:
        """How much of a GPU it holds, or of a worker that has none."""
        placed, memory = self.placed, self.device.memory or 1
        whole = self.offer.gpu_memory or memory
        if placed.route:
            return placed.route.plan.memory / whole
        if placed.hold == "share":
            return self.work.memory / whole
        return memory / whole if placed.hold == "whole" else 0.0


class Refusal(Struct, gc=False):
    work: Work
    seq: int
    time: int
    outcome: Outcome


def _reservation_of(placed: e.Placed, worker: str) -> tuple[str, str] | None:
    """Of the attempts that share a reservation, only the first is charged."""
    if placed.route:
        return worker, placed.route.engine
    return (worker, "") if placed.hold == "whole" else None


class AttemptSpans:
    """Set `time` to that of each batch, and let it `see` the batch's events."""

    def __init__(self, until: int = 1 << 62) -> None:
        """Attempts that are placed from the time `until` on are left out."""
        self._until = until
        self._works: dict[str, Work] = {}
        self._reports: dict[str, Report] = {}
        self._offers: dict[str, e.Offer] = {}
        self._sharers: dict[tuple[str, str], dict[int, AttemptSpan]] = {}
        self._models: dict[str, str] = {}
        self._model_of: dict[str, str] = {}
        self.open: dict[int, dict[str, AttemptSpan]] = {}
        """Those that have not ended, by ticket and worker."""
        self.keys: set[str] = set()
        """The names of the access keys so far."""
        self.time = 0

    def see(self, seq: int, event: e.Event) -> AttemptSpan | Refusal | None:
        """What the event ends. Raises KeyError if it names something that was not seen."""
        if type(event) is e.JobSubmitted or type(event) is e.JobUpdated:
            self._works[event.work.id] = event.work
        elif type(event) is e.Placed:
            if self.time < self._until:
                offers = [self._offers[worker] for worker in event.workers]
                self.begin(seq, self.time, event, self._works[event.job], offers, self._reports)
        elif type(event) is e.JobFinished:
            work = self._works.pop(event.job)
            self._model_of.pop(event.job, None)
            if event.outcome.state == "refused":
                return Refusal(work, seq, self.time, event.outcome)
        elif type(event) is e.AttemptEnded or type(event) is e.AttemptLost:
            return self._end(event.ticket, event.worker, event.ending)
        elif type(event) is e.InputRead:
            self._model_of[event.job] = self._models[event.model]
            return self._end(event.ticket, "", event.ending)
        elif type(event) is e.StopOrdered:
            for span in self.open.get(event.ticket, {}).values():
                span.room_for = event.room_for
        elif type(event) is e.AttemptSuspended:
            for span in self.open.get(event.ticket, {}).values():
                span.suspended += ((self.time, None),)
                self._leave_sharers(span, self.time)
        elif type(event) is e.ResumeOrdered:
            for span in self.open.get(event.ticket, {}).values():
                span.suspended = (*span.suspended[:-1], (span.suspended[-1][0], self.time))
                if key := _reservation_of(span.placed, span.offer.name):
                    self._sharers[key] = {span.ticket: span}
        elif type(event) is e.WorkerAdmitted:
            self._offers[event.offer.name] = event.offer
        elif type(event) is e.WorkerOverdue:
            del self._offers[event.worker]
        elif type(event) is e.ReportDefined:
            self._reports[event.digest] = event.report
        elif type(event) is e.ModelDefined:
            self._models[event.digest] = event.model.pin.name
        elif type(event) is e.KeyAdded:
            self.keys.add(event.key.name)
        return None

    def begin(
        self,
        ticket: int,
        time: int,
        placed: e.Placed,
        work: Work,
        offers: Sequence[e.Offer],
        reports: Mapping[str, Report],
    ) -> None:
        """Also for an attempt that was placed before the first event that is seen."""
        ranks = self.open.setdefault(ticket, {})
        for rank, offer in enumerate(offers):
            worker, device = offer.name, reports[offer.report].device
            span = AttemptSpan(work, placed, ticket, rank, offer, device, time, time)
            ranks[worker], span.model = span, self._model_of.get(work.id, "")
            if key := _reservation_of(placed, worker):
                if sharers := self._sharers.setdefault(key, {}):
                    span.charged_from = None
                sharers[ticket] = span

    def _end(self, ticket: int, worker: str, ending: Ending) -> AttemptSpan | None:
        """None if it began after the period, or never started."""
        if (ranks := self.open.get(ticket)) is None:
            return None
        span = ranks.pop(worker or next(iter(ranks)))
        if not ranks:
            del self.open[ticket]
        span.end, span.ending = self.time, ending
        # A gang holds all of its workers, also those whose ranks were never sent.
        ran = ending.status != "returned" or span.work.gang is not None
        self._leave_sharers(span, self.time if ran else span.charged_from or 0)
        return span if ran else None

    def _leave_sharers(self, span: AttemptSpan, freed: int) -> None:
        key = _reservation_of(span.placed, span.offer.name)
        if key and (sharers := self._sharers.get(key, {})).pop(span.ticket, None):
            if not sharers:
                del self._sharers[key]
            elif span.charged_from is not None:
                following = next(iter(sharers.values()))
                following.charged_from = max(freed, following.start)
