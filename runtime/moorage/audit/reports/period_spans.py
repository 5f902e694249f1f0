"""The attempts of a period, by reading the log from its start."""

from collections.abc import Iterator

from moorage.audit import time_ranges
from moorage.audit.time_ranges import Period
from moorage.core.explain.attempt_spans import AttemptSpan, AttemptSpans, Refusal
from moorage.store.errors import Damage
from moorage.store.reading import scans
from moorage.store.reading.source import LogSource


class PeriodSpans:
    """Iterates over those that overlap a period: as they end, and then those that have not.

    The jobs that were refused in the period come among them.
    """

    def __init__(self, source: LogSource, period: Period) -> None:
        self._source, self._period = source, period
        self._spans = AttemptSpans(period.until)
        self._present = time_ranges.now() if scans.is_live(source) else 0
        self.keys = self._spans.keys

    @property
    def now(self) -> int:
        """Up to when running work counts: the present if a coordinator runs, or the last event."""
        return max(self._spans.time, self._present)

    def __iter__(self) -> Iterator[AttemptSpan | Refusal]:
        (since, until), spans = self._period, self._spans
        for batch, _ in scans.batches(self._source):
            spans.time = time = batch.time
            if time >= until and not spans.open:
                return
            for seq, event in enumerate(batch.events, batch.first):
                try:
                    span = spans.see(seq, event)
                except KeyError as error:
                    raise Damage(seq, f"it names {error}, which does not exist") from None
                if isinstance(span, Refusal):
                    yield from [span] * (since <= time < until)
                elif span and (time > since or span.start >= since):
                    yield span
        for ranks in spans.open.values():
            yield from ranks.values()
