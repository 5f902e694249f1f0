"""Committed events by their numbers, and what a decision rested on."""

import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from moorage.core.explain import worker_view
from moorage.core.explain.event_text import line
from moorage.core.explain.jobs import explain_job, job_info
from moorage.core.policy import eligibility
from moorage.store.records import Records
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.errors import InvalidValue
from moorage_protocol.model import events as e
from moorage_protocol.model.ranges import StoredBatch
from moorage_protocol.model.views import ClassOffer, EventDetail, EventRow, EventsPage
from moorage_protocol.wire.frames import Undecodable

_LINE = 600
_FOLLOWING = 20
_CLASSES = 24


_decode = msgspec.msgpack.Decoder(StoredBatch).decode


def _row(batch: e.Batch, seq: int) -> EventRow:
    event = batch.events[seq - batch.first]
    kind, _, text = line(event).lstrip().partition(" ")
    job = event.work.id if isinstance(event, e.JobSubmitted) else getattr(event, "job", "")
    return EventRow(seq, batch.time, kind, text[:_LINE], getattr(event, "cause", 0), job)


def _damaged(seq: int) -> InvalidValue:
    """Not a `LogError`: looking at an old event must not stop the coordinator."""
    return InvalidValue(f"event {seq} cannot be read. `moorage audit verify` says what is wrong.")


def _decoded(body: bytes, seq: int) -> e.Batch:
    try:
        found = _decode(body).expanded()
    except Undecodable:
        raise _damaged(seq) from None
    if not 0 <= seq - found.first < len(found.events):
        raise _damaged(seq)
    return found


def batch_with(records: Records, seq: int) -> e.Batch:
    return _decoded(records.batch_with(seq), seq)


def batches(records: Records, first: int, last: int) -> Iterator[e.Batch]:
    """Those that have any of these events."""
    if first <= last:
        yield batch_with(records, first)
        yield from (_decoded(body, seq) for seq, body in records.batches_after(first, last))


def _backwards(records: Records, seq: int) -> Iterator[EventRow]:
    while seq > 0:
        batch = batch_with(records, seq)
        yield from (_row(batch, each) for each in range(seq, batch.first - 1, -1))
        seq = batch.first - 1


def events(records: Records, before: int, limit: int) -> EventsPage:
    newest = min(before - 1, records.head.seq) if before else records.head.seq
    return EventsPage(tuple(itertools.islice(_backwards(records, newest), limit)))


def detail(records: Records, seq: int) -> EventDetail | None:
    if not 0 < seq <= records.head.seq:
        return None
    batch = batch_with(records, seq)
    event, row = batch.events[seq - batch.first], _row(batch, seq)
    fact = row.cause or seq  # A decision is in the batch of its cause.
    numbered = enumerate(batch.events, batch.first)
    caused = (_row(batch, n) for n, other in numbered if getattr(other, "cause", 0) == fact)
    found = EventDetail(row, event, _row(batch, fact), (*itertools.islice(caused, _FOLLOWING),))
    return _with_grounds(records, found)


def _with_grounds(records: Records, found: EventDetail) -> EventDetail:
    cluster, state, event = records.cluster, records.cluster.state, found.event
    sizes = {cls.digest: len(cls.members) for cls in worker_view.ordered_classes(cluster)}
    if isinstance(event, e.Verdict):
        report, size = state.reports[event.report], sizes.get(event.report, 0)
        offer = ClassOffer(event.report, report, size, event.misses)
        return replace(found, needs=state.needs[event.needs], classes=(offer,), class_count=1)
    entry, summary = None, ""
    if job := state.jobs.get(found.row.job):
        info = job_info(cluster, job)
    elif found.row.job and (entry := records.finished_jobs.get_if_there(found.row.job)):
        job, info = entry.job, job_info(cluster, entry.job, entry.outcome, entry.time)
    else:
        return found
    verdicts = state.verdicts.get(job.work.needs, {})
    digests: list[str] = []
    # A reader was placed before the model's needs were known, and a call goes to its session.
    if isinstance(event, e.Placed) and event.rule not in ("reader", "session"):
        digests = list(dict.fromkeys([event.report, *sizes]))
    elif isinstance(event, e.JobFinished) and entry:
        summary = explain_job(cluster, job, entry.outcome, entry.time).summary
        sizes = dict(event.outcome.fleet)
        digests = list(sizes)
    digests = [digest for digest in digests if digest in verdicts]
    needs = state.needs_of(job.work)
    # CPU workers stand in for a gang's GPUs only where there are none, as they did if chosen.
    rivals = [event.report] if isinstance(event, e.Placed) else digests
    only_gpus = needs.gpus and needs.gpu is None
    only_gpus = only_gpus and any(state.reports[digest].device.gpu for digest in rivals)

    def judged(digest: str) -> ClassOffer:
        report = state.reports[digest]
        misses = verdicts[digest] + eligibility.shortfalls(state, job, report)
        misses += (Miss("gpu"),) if only_gpus and not report.device.gpu else ()
        return ClassOffer(digest, report, sizes.get(digest, 0), misses)

    classes = tuple(map(judged, digests[:_CLASSES]))
    return replace(
        found, job=info, summary=summary, needs=needs, classes=classes, class_count=len(digests)
    )
