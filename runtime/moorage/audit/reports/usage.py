"""What was used, added up by tenant, user, device, tag, key or date."""

import re
from collections import Counter, defaultdict

import msgspec

from moorage.audit.reports.attempts import Selection
from moorage.audit.reports.charges import Amounts, Charge, Charges
from moorage.audit.reports.period_spans import PeriodSpans
from moorage.audit.reports.prices import Prices
from moorage.audit.time_ranges import DAY, Period
from moorage.core.explain.attempt_spans import AttemptSpan, Refusal
from moorage.store.reading.source import LogSource
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.dates import utc
from moorage_protocol.limits import USAGE_ROWS
from moorage_protocol.model.explanations import model_text
from moorage_protocol.model.work import array_tag
from moorage_protocol.record import Record

GROUPINGS = "tenant", "user", "gpu_model", "model", "tag", "key", "day", "month"
_DATE_LENGTHS = {"day": 10, "month": 7}
_TAG = "tag:"


class UsageQuery(Record, frozen=True):
    period: Period
    selection: Selection
    by: tuple[str, ...]
    """Without any, it asks for the rows of jobs."""
    prices: Prices | None = None


class UsageRow(msgspec.Struct):
    group: tuple[str, ...]
    amounts: Amounts
    refused: int

    @property
    def gpu_utilization(self) -> float | None:
        measured = self.amounts.measured_seconds
        return round(self.amounts.busy_seconds / measured, 4) if measured else None

    def fields(self, by: tuple[str, ...]) -> dict[str, object]:
        named = dict(zip(by, self.group, strict=True)) | msgspec.structs.asdict(self.amounts)
        return named | {"gpu_utilization": self.gpu_utilization, "refused": self.refused}


def columns(by: tuple[str, ...]) -> tuple[str, ...]:
    return *by, *Amounts.__struct_fields__, "gpu_utilization", "refused"


def read_groupings(given: str | None) -> tuple[str, ...]:
    """Two tenants may each have a key of one name, so the tenant comes with `key`."""
    found = []
    for word in filter(None, map(str.strip, (given or "").split(","))):
        if named := re.fullmatch(r"(?i)tag\s*[:=]\s*(.+)", word):
            found.append(_TAG + named[1])
        elif (name := re.sub(r"[- ]", "_", word.lower())) in GROUPINGS:
            found += ["tenant", name] if name == "key" else [name]
        else:
            raise unknown("grouping", word, (*GROUPINGS, f"{_TAG}NAME"))
    return tuple(dict.fromkeys(found or ["tenant"]))


def _tag_value(tags: tuple[str, ...], name: str) -> str:
    return ", ".join(sorted({t.partition("=")[2] for t in tags if t.startswith(f"{name}=")}))


def _name(grouping: str, span: AttemptSpan | Refusal, day: int, keys: set[str]) -> str:
    """A job is in just one group, so one with several tags is under all of them together."""
    work = span.work
    match grouping:
        case "tenant":
            return work.tenant
        case "user":
            return work.submitter
        case "day" | "month":
            return utc(day)[: _DATE_LENGTHS[grouping]]
        case "tag":
            return ", ".join(sorted({t for t in work.tags if not t.startswith(array_tag(""))}))
        case "key":
            of_api = _tag_value(work.tags, "key") if work.traits.is_inference else ""
            return of_api or work.submitter * (work.submitter in keys)
    if grouping.startswith(_TAG):
        return _tag_value(work.tags, grouping.removeprefix(_TAG))
    if isinstance(span, Refusal):
        return ""
    return (
        span.model if grouping == "model" else model_text(span.device.model, span.device.simulated)
    )


def usage(source: LogSource, query: UsageQuery) -> list[UsageRow]:
    """By date if they are grouped so, and then the most time on GPUs first."""
    sums, refused = defaultdict[tuple[str, ...], Charge](Charge), Counter[tuple[str, ...]]()
    spans, charges = PeriodSpans(source, query.period), Charges(query.period, query.prices)
    for span in filter(query.selection.has, spans):
        if isinstance(span, Refusal):
            days = [(span.time - span.time % DAY, Charge())]
        else:
            days = [*charges.by_day(span, spans.now)]
        for day, charge in days:
            group = tuple([_name(each, span, day, spans.keys) for each in query.by])
            sums[group] += charge
            refused[group] += isinstance(span, Refusal)
        if len(sums) > USAGE_ROWS:
            raise InvalidValue(f"that makes over {USAGE_ROWS:,} rows. Group by less, or filter.")
    dates = [at for at, each in enumerate(query.by) if each in _DATE_LENGTHS]
    order = sorted(
        sums, key=lambda group: ([group[at] for at in dates], -sums[group].gpu_us, group)
    )
    return [
        UsageRow(group, sums[group].shown(bool(query.prices)), refused[group]) for group in order
    ]
