"""What an attempt has used on each day. Both the rows of jobs and usage add these up."""

import functools
from collections.abc import Iterator

import msgspec

from moorage.audit.reports.prices import BILLION, Prices
from moorage.audit.time_ranges import DAY, Period
from moorage.core.explain.attempt_spans import AttemptSpan

_HOUR_US, _KWH_MJ, _MILLION = 3600 * 10**6, 3600 * 10**6, 10**6


class Amounts(msgspec.Struct, gc=False):
    """As they are shown."""

    gpu_seconds: float
    cpu_worker_seconds: float
    simulated_seconds: float
    measured_seconds: float
    """Those for which the GPU's utilisation is known,"""
    busy_seconds: float
    """and in which it was computing."""
    energy_joules: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None


class Charge(msgspec.Struct, gc=False):
    """In whole numbers, so that no order of adding gives another sum."""

    gpu_us: int = 0
    cpu_worker_us: int = 0
    simulated_us: int = 0
    measured_us: int = 0
    busy_us: int = 0
    energy_mj: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost: int = 0

    def __add__(self, other: "Charge") -> "Charge":
        return Charge(*map(int.__add__, *map(msgspec.structs.astuple, (self, other))))

    def shown(self, is_priced: bool) -> Amounts:
        return Amounts(
            gpu_seconds=self.gpu_us / _MILLION,
            cpu_worker_seconds=self.cpu_worker_us / _MILLION,
            simulated_seconds=self.simulated_us / _MILLION,
            measured_seconds=self.measured_us / _MILLION,
            busy_seconds=self.busy_us / _MILLION,
            energy_joules=self.energy_mj / 1000,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            cost=self.cost / BILLION if is_priced else None,
        )


def _rounded(amount: int, price: int, per: int) -> int:
    return (amount * price + per // 2) // per


class Charges:
    def __init__(self, period: Period, prices: Prices | None) -> None:
        self._period, self._prices = period, prices
        self._of_hour = functools.cache(prices.of_hour) if prices else None
        self._of_tokens = functools.cache(prices.of_tokens) if prices else None

    def by_day(self, span: AttemptSpan, now: int) -> Iterator[tuple[int, Charge]]:
        """With the start of each day. A span that has not ended counts up to `now`."""
        since, until = self._period
        end = now if span.end is None else span.end
        last = max(end - 1, span.start)
        start, stop = max(span.start, since), min(last + 1, until)
        for day in range(start - start % DAY, stop, DAY) if start < stop else ():
            piece = max(day, start), min(day + DAY, stop)
            yield day, self._charge(span, end, *piece, is_last=piece[1] > last)

    def total(self, span: AttemptSpan, now: int) -> Charge:
        return sum((charge for _, charge in self.by_day(span, now)), Charge())

    def _charge(self, span: AttemptSpan, end: int, start: int, stop: int, is_last: bool) -> Charge:
        """Each is a difference of totals so far, so that periods which adjoin add up too."""

        def ms_by(time: int, first: int | None) -> int:
            so_far = Period(first or 0, min(time, end))
            away = sum(so_far.clip(since, until or end) for since, until in span.suspended)
            return 0 if first is None else so_far.clip(0, end) - away

        def part(per_ms: float, first: int | None) -> int:
            return round(per_ms * ms_by(stop, first)) - round(per_ms * ms_by(start, first))

        charge, ending = Charge(), span.ending
        held = part(span.share * 1000, span.charged_from)
        if span.device.simulated:
            charge.simulated_us = held
        elif span.device.gpu:
            charge.gpu_us = held
        else:
            charge.cpu_worker_us = held
        if ending and (usage := ending.usage):
            if usage.gpu_utilization is not None:
                busy = span.share * 1000 * min(usage.gpu_utilization, 1)
                charge.measured_us, charge.busy_us = held, part(busy, span.charged_from)
            if energy := (usage.energy_joules or 0) * 1000:
                ran = ms_by(end, span.start)
                charge.energy_mj = part(energy / ran, span.start) if ran else round(energy)
        if ending and (tokens := ending.tokens) and is_last:
            charge.prompt_tokens, charge.cached_tokens = tokens.prompt, tokens.cached
            charge.completion_tokens = tokens.completion
        charge.cost = self._cost(span, charge, held)
        return charge

    def _cost(self, span: AttemptSpan, charge: Charge, held_us: int) -> int:
        """A model that has prices for its tokens is paid by those alone."""
        if not (self._prices and self._of_hour and self._of_tokens):
            return 0
        if span.model and (each := self._of_tokens(span.model)):
            computed = charge.prompt_tokens - charge.cached_tokens
            cost = computed * each.prompt + charge.cached_tokens * each.cached
            return _rounded(cost + charge.completion_tokens * each.completion, 1, _MILLION)
        of_time = _rounded(held_us, self._of_hour(span.device), _HOUR_US) if held_us else 0
        return of_time + _rounded(charge.energy_mj, self._prices.kwh, _KWH_MJ)
