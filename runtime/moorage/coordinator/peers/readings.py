"""How each attempt's use has gone, for its plots. It is kept only in memory, and stays small."""

from collections import OrderedDict
from dataclasses import dataclass, field

from moorage_protocol.model.usage import Activity, Reading

_POINTS = 120
_ENDED, _SILENT_MS = 1000, 60_000
"""Beyond so many series, those go that have had no reading for so long."""


def _merged(earlier: Reading, weight: int, later: Reading) -> Reading:
    """Means of the rates, and peaks of the memory. `earlier` counts `weight` times."""

    def mean(first: float, second: float) -> float:
        return (first * weight + second) / (weight + 1)

    shares = earlier.gpu_utilization, later.gpu_utilization
    return Reading(
        later.time,
        mean(earlier.cpus, later.cpus),
        max(earlier.host_memory, later.host_memory),
        max(earlier.device_memory, later.device_memory),
        None if shares == (None, None) else mean(shares[0] or 0, shares[1] or 0),
    )


@dataclass(slots=True)
class _Series:
    points: list[Reading] = field(default_factory=list)
    stride: int = 1
    """How many readings make a point."""
    filled: int = 0
    """How many the last point has, unless it is complete."""

    def add(self, reading: Reading) -> None:
        if self.filled:
            self.points[-1] = _merged(self.points[-1], self.filled, reading)
        else:
            if len(self.points) == _POINTS:
                pairs = zip(self.points[::2], self.points[1::2], strict=True)
                self.points = [_merged(first, 1, second) for first, second in pairs]
                self.stride *= 2
            self.points.append(reading)
        self.filled = (self.filled + 1) % self.stride


class Readings:
    def __init__(self) -> None:
        self._series = OrderedDict[tuple[int, str], _Series]()
        """By ticket and worker, the longest silent first."""

    def add(self, worker: str, now: int, of: Activity) -> None:
        series, key = self._series, (of.ticket, worker)
        reading = Reading(now, of.cpus, of.host_memory, of.device_memory, of.gpu_utilization)
        series.setdefault(key, _Series()).add(reading)
        series.move_to_end(key)
        while (
            len(series) > _ENDED and next(iter(series.values())).points[-1].time < now - _SILENT_MS
        ):
            series.popitem(last=False)

    def of(self, ticket: int, worker: str) -> tuple[Reading, ...]:
        series = self._series.get((ticket, worker))
        return tuple(series.points) if series else ()
