"""Lays out the plots of an attempt's use. Positions are percentages of a plot's size."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from moorage_protocol.format.units import show_bytes
from moorage_protocol.model.usage import Reading


class Plot(NamedTuple):
    title: str
    latest: str
    top: str
    lines: list[str]
    """The points of an SVG polyline, for each rank."""


class _Measure(NamedTuple):
    title: str
    of: Callable[[Reading], float | None]
    show: Callable[[float], str]
    least_top: float


def _bytes(size: float) -> str:
    return show_bytes(round(size))


_MEASURES = (
    _Measure("GPU use", lambda each: each.gpu_utilization, "{:.0%}".format, 1),
    _Measure("Device memory", lambda each: each.device_memory or None, _bytes, 1 << 20),
    _Measure("CPUs", lambda each: each.cpus, lambda cpus: f"{round(cpus, 2):g}", 1),
    _Measure("Host memory", lambda each: each.host_memory, _bytes, 1 << 20),
)


def extent(ranks: Sequence[Sequence[Reading]]) -> tuple[int, int]:
    times = [each.time for each in itertools.chain(*ranks)]
    return min(times, default=0), max(times, default=0)


def _line(points: list[tuple[int, float]], first: int, last: int, top: float) -> str:
    if first == last:  # A single point would not be drawn.
        points, last = [*points, *((first + 1, value) for _, value in points)], first + 1
    across = 100 / (last - first)
    return " ".join(f"{(x - first) * across:.2f},{100 - 100 * y / top:.2f}" for x, y in points)


def plots(ranks: Sequence[Sequence[Reading]]) -> Iterator[Plot]:
    """Only of what was measured: a worker without a GPU has no readings of one."""
    first, last = extent(ranks)
    for title, of, show, top in _MEASURES:
        if all(of(each) is None for each in itertools.chain(*ranks)):
            continue
        lines = [[(each.time, of(each) or 0.0) for each in rank] for rank in ranks]
        while top < max(value for line in lines for _, value in line):
            top *= 2
        latest = [line[-1][1] for line in lines if line]
        words = " to ".join(dict.fromkeys((show(min(latest)), show(max(latest)))))
        yield Plot(title, words, show(top), [_line(line, first, last, top) for line in lines])
