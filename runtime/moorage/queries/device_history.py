"""What held the devices, for the timeline.

`audit jobs` follows the log from its start. This gives the same `AttemptSpans` only a slice of it,
and looks up how each attempt in that slice began.
"""

import functools
import itertools
from collections.abc import Iterator

from moorage.core.explain.attempt_spans import AttemptSpan, AttemptSpans
from moorage.core.explain.worker_view import worker_row
from moorage.core.state.records import Attempt, Job
from moorage.queries import event_search
from moorage.store.records import Records
from moorage_protocol.model import events as e
from moorage_protocol.model.views import HistorySlice, Running, Span, SuspensionMark
from moorage_protocol.model.work import ON_DEVICE
from moorage_protocol.wire import messages as m

_EVENTS = 2000
"""How many one answer reads."""
_WORKERS, _ATTEMPTS = 100, 256


def _begin(
    records: Records, spans: AttemptSpans, job: Job, ticket: int, time: int, placed: e.Placed
) -> None:
    """A worker that has since left or changed is known only by the placement's report."""
    state = records.cluster.state

    def offer_of(name: str) -> e.Offer:
        known = state.workers.get(name) or state.absent.get(name)
        if known and (known.offer.report == placed.report or name != placed.workers[0]):
            return known.offer
        return e.Offer(name, "-", "", 0, placed.report, 0)

    offers = [*map(offer_of, placed.workers)]
    spans.begin(ticket, time, placed, job.work, offers, state.reports)


def _shown(span: AttemptSpan, job: Job) -> Span:
    work, placed = span.work, span.placed
    return Span(
        job=work.id,
        name=work.name,
        tenant=work.tenant,
        submitted=job.seq,
        ticket=span.ticket,
        worker=span.offer.name,
        rank=span.rank,
        ranks=len(placed.workers),
        start=span.start,
        end=span.end,
        status=span.ending.status if span.ending else "running",
        share=0 if placed.hold == "whole" else span.share,
        simulated=span.device.simulated,
    )


def _latest_marks(attempt: Attempt) -> Iterator[SuspensionMark]:
    """A suspension may have begun before all the events that the timeline has read."""
    for each in attempt.suspensions.latest[-2:] if attempt.suspensions else ():
        if each.stage != "suspending":
            yield SuspensionMark(attempt.ticket, each.since, True)
        if each.stage in ("resuming", "over"):
            yield SuspensionMark(attempt.ticket, each.until, False)


def running(records: Records, names: tuple[str, ...], scope: str) -> Running:
    cluster, spans = records.cluster, AttemptSpans()
    loads = [cluster.fleet.loads[name] for name in names[:_WORKERS] if name in cluster.fleet.loads]
    found, marks = list[Span](), list[SuspensionMark]()
    for load in loads:
        held = (job for job in load.attempts.values() if job.attempts[-1].placed.hold in ON_DEVICE)
        for job in itertools.islice((j for j in held if scope in ("", j.work.tenant)), _ATTEMPTS):
            if (attempt := job.attempts[-1]).ticket not in spans.open:
                _begin(records, spans, job, attempt.ticket, attempt.time, attempt.placed)
                marks += _latest_marks(attempt)
            found.append(_shown(spans.open[attempt.ticket][load.name], job))
    rows = tuple(worker_row(load, scope) for load in loads)
    tenants = (scope,) if scope else tuple(cluster.state.accounts)
    return Running(rows, tuple(found), tuple(marks), tenants)


class _Slice:
    def __init__(self, records: Records, scope: str) -> None:
        self._records, self._scope, self._spans = records, scope, AttemptSpans()
        self._elsewhere: set[int] = set()
        """The tickets that are known to hold no device, which spares looking for their jobs."""
        self._batch_with = functools.lru_cache(8)(lambda seq: event_search.batch_with(records, seq))
        self.spans: list[Span] = []
        self.marks: list[SuspensionMark] = []

    def _job(self, job_id: str) -> Job | None:
        if not (job := self._records.cluster.state.jobs.get(job_id)):
            entry = self._records.finished_jobs.get(job_id)
            job = entry.job if entry else None
        return job if job and self._scope in ("", job.work.tenant) else None

    def _placement(self, job: Job, ticket: int) -> tuple[int, e.Placed]:
        for attempt in job.attempts:
            if attempt.ticket == ticket:
                self.marks += _latest_marks(attempt)
                return attempt.time, attempt.placed
        batch = self._batch_with(ticket)  # A job keeps only its latest attempts.
        placed = batch.events[ticket - batch.first]
        assert type(placed) is e.Placed
        return batch.time, placed

    def _end(self, seq: int, time: int, event: e.AttemptEnded | e.AttemptLost, job: Job) -> None:
        spans = self._spans
        if event.ticket not in spans.open:
            if event.ending.status == "returned" and not job.work.gang:
                return  # It never ran, and its job has no record of it.
            began, placed = self._placement(job, event.ticket)
            if placed.hold not in ON_DEVICE:
                return
            _begin(self._records, spans, job, event.ticket, began, placed)
        spans.time = time
        if isinstance(span := spans.see(seq, event), AttemptSpan):
            self.spans.append(_shown(span, job))

    def see(self, seq: int, time: int, event: e.Event) -> None:
        if type(event) is e.Placed and event.hold not in ON_DEVICE:
            self._elsewhere.add(seq)
        elif type(event) is e.AttemptEnded or type(event) is e.AttemptLost:
            if event.ticket not in self._elsewhere and (job := self._job(event.job)):
                self._end(seq, time, event, job)
        elif isinstance(event, e.AttemptSuspended | e.ResumeOrdered) and self._job(event.job):
            self.marks.append(SuspensionMark(event.ticket, time, type(event) is e.AttemptSuspended))


def history(records: Records, asked: m.SurveyHistory, scope: str) -> HistorySlice:
    last = min(asked.before - 1, records.head.seq) if asked.before else records.head.seq
    first, found, times = max(asked.after, last - _EVENTS) + 1, _Slice(records, scope), []
    for batch in event_search.batches(records, first, last):
        times.append(batch.time)
        for seq, event in enumerate(batch.events, batch.first):
            if first <= seq <= last:
                found.see(seq, batch.time, event)
    before = first if first > asked.after + 1 else 0
    return HistorySlice((*found.spans,), (*found.marks,), last, before, min(times, default=0))
