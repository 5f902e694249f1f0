"""Who ran what, where, when and why there: a row for each attempt, rank and refusal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from moorage.audit.reports.charges import Amounts, Charge, Charges
from moorage.audit.reports.period_spans import PeriodSpans
from moorage.audit.reports.prices import Prices
from moorage.audit.time_ranges import Period
from moorage.core.explain.attempt_spans import AttemptSpan, Refusal
from moorage.core.explain.event_text import why_there
from moorage.store import scratch
from moorage.store.reading.source import LogSource
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.explanations import ending_text, plural
from moorage_protocol.model.work import Work


class AttemptRow(msgspec.Struct, gc=False):
    job: str
    name: str
    kind: str
    user: str
    tenant: str
    session: str | None
    attempt: int
    rank: int | None
    """None outside a gang."""
    worker: str
    host: str
    gpu: str
    device: str
    simulated: bool
    hold: str
    share: float
    start: int
    end: int | None
    status: str
    ending: str
    rule: str
    why: str
    ticket: int
    tags: str
    amounts: Amounts
    """Those within the period."""

    def fields(self) -> dict[str, object]:
        own = msgspec.structs.asdict(self)
        return own | msgspec.structs.asdict(own.pop("amounts"))


COLUMNS = (*AttemptRow.__struct_fields__[:-1], *Amounts.__struct_fields__)


def _uuid(text: str) -> str:
    return text.strip().lower().removeprefix("gpu-").removeprefix("mig-")


class Selection(NamedTuple):
    """A span must match all that is given."""

    user: str | None = None
    tenant: str | None = None
    worker: str | None = None
    host: str | None = None
    gpu: str | None = None
    """The start of a UUID, in any letter case, with or without `GPU-`."""

    def has(self, span: AttemptSpan | Refusal) -> bool:
        if self.user not in (None, span.work.submitter) or self.tenant not in (
            None,
            span.work.tenant,
        ):
            return False
        if isinstance(span, Refusal):
            return (self.worker, self.host, self.gpu) == (None, None, None)
        offer = span.offer
        return (
            self.worker in (None, offer.name)
            and (self.host is None or self.host.lower() == offer.host.lower())
            and (self.gpu is None or _is_gpu(offer.gpu, self.gpu))
        )


def _is_gpu(uuid: str, start: str) -> bool:
    whole = uuid.lower().startswith(start.strip().lower())
    return bool(uuid) and (whole or _uuid(uuid).startswith(_uuid(start)))


def _whose(work: Work) -> dict[str, Any]:
    kind = "service" if work.service else work.kind
    who = {"user": work.submitter, "tenant": work.tenant, "session": work.session or None}
    return {"job": work.id, "name": work.name, "kind": kind, "tags": ", ".join(work.tags), **who}


def _refusal_row(refusal: Refusal, amounts: Amounts) -> AttemptRow:
    work, outcome = refusal.work, refusal.outcome
    why = str(outcome.miss or "no worker could run it")
    why = "it could not start before a job that waited for it" if outcome.awaited_by else why
    why = ending_text(outcome.ending) if outcome.ending else why
    blank: dict[str, Any] = dict.fromkeys(("worker", "host", "gpu", "device", "hold", "rule"), "")
    return AttemptRow(
        **_whose(work),
        **blank,
        attempt=0,
        rank=None,
        simulated=False,
        share=0.0,
        start=refusal.time,
        end=refusal.time,
        status="refused",
        ending="refused",
        why=why,
        ticket=refusal.seq,
        amounts=amounts,
    )


def _row(span: AttemptSpan, amounts: Amounts) -> AttemptRow:
    work, placed, offer, ending = span.work, span.placed, span.offer, span.ending
    is_suspended = bool(span.suspended) and not span.suspended[-1][1]
    unended = "suspended" if is_suspended else "running"
    how = ending_text(ending) if ending else f"still {unended}"
    if spans := [end - since for since, until in span.suspended if (end := until or span.end)]:
        how += f"; suspended {plural(len(spans), 'time')}, for {show_seconds(sum(spans) / 1000)}"
    return AttemptRow(
        **_whose(work),
        attempt=placed.attempt,
        rank=span.rank if work.gang else None,
        worker=offer.name,
        host=offer.host,
        gpu=offer.gpu,
        device=span.device.model,
        simulated=span.device.simulated,
        hold=placed.hold,
        share=round(span.share, 6),
        start=span.start,
        end=span.end,
        status=ending.status if ending else unended,
        ending=f"{how}; preempted by job {span.room_for}" if span.room_for else how,
        rule=placed.rule,
        why=why_there(placed),
        ticket=span.ticket,
        amounts=amounts,
    )


def attempts(
    source: LogSource,
    period: Period,
    selection: Selection,
    prices: Prices | None = None,
    names_others: bool = True,
) -> Iterator[AttemptRow]:
    """Those that overlap the period, in the order in which they were placed."""
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(AttemptRow).decode
    spans, charges = PeriodSpans(source, period), Charges(period, prices)

    def numbered(span: AttemptSpan | Refusal) -> tuple[int, bytes]:
        if isinstance(span, Refusal):
            row = _refusal_row(span, Charge().shown(bool(prices)))
        else:
            if not names_others:
                span.placed = msgspec.structs.replace(span.placed, over="")
                span.room_for = span.room_for and "(hidden)"
            row = _row(span, charges.total(span, spans.now).shown(bool(prices)))
        return row.ticket << 16 | (row.rank or 0), encode(row)

    # They come as they end. One long job would hold back all later ones, so sort on disk.
    yield from map(decode, scratch.in_order(map(numbered, filter(selection.has, spans))))
