"""Lays out what ran on each device. Positions are percentages of a row's width and height."""

import math
from collections import Counter
from dataclasses import dataclass

import trio

from moorage.web.dashboard.rendering import tone, url, utc
from moorage.web.dashboard.request import Context, PageRequest
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.views import FleetPage, Running, Span
from moorage_protocol.wire import messages as m

_STEPS = 1, 5, 10, 30, 60, 180, 300, 600, 1800, 3600, 7200, 14_400, 43_200
"""The seconds that may lie between two ticks, besides whole days."""
_TICKS, _DAY_SECONDS = 7, 86_400
_ROWS = 25
_NARROW = 0.5
_MOST_BARS = 120
_THINNEST = 14.0
_ROW_PIXELS, _TALLEST_PIXELS = 44, 176
_LABEL_PIXELS, _LABELLED_FROM = 14, 4
"""How high a label is, and how wide a bar that has one."""
_HUES = 12
_LABEL_END = 12
"""So many characters of a name stay in sight, since names often differ only there."""


@dataclass
class Bar:
    spans: list[Span]
    left: float
    right: float
    top: float = 0
    height: float = 100

    @property
    def is_wide(self) -> bool:
        return len(self.spans) == 1 and self.right - self.left > _LABELLED_FROM

    @property
    def solid(self) -> bool:
        """An outline would cover all of a narrow bar."""
        return len(self.spans) > 1 or self.right - self.left <= _NARROW


def _merged(spans: list[Span], since: int, now: int) -> list[Bar]:
    """Spans too narrow to point at share a bar. The more there are, the wider that limit is."""
    scale, narrow = 100 / (now - since), _NARROW
    edges = [(max(s.start - since, 0) * scale, ((s.end or now) - since) * scale, s) for s in spans]
    if len(edges) > _MOST_BARS:
        narrow = max(narrow, sorted(right - left for left, right, _ in edges)[-_MOST_BARS])
    bars: list[Bar] = []
    cells: dict[int, Bar] = {}
    for left, right, span in edges:
        if right - left > narrow:
            bars.append(Bar([span], left, right))
        elif bar := cells.get(int(left / narrow)):
            bar.spans.append(span)
            bar.left, bar.right = min(bar.left, left), max(bar.right, right)
        else:
            cells[int(left / narrow)] = Bar([span], left, right)
    return sorted([*bars, *cells.values()], key=lambda bar: bar.left)


def _overlap(one: Bar, other: Bar) -> bool:
    """Merged bars share their edges with their neighbours, which hides nothing."""
    shared = min(one.right, other.right) - max(one.left, other.left)
    return shared > min(_NARROW, (one.right - one.left) / 2, (other.right - other.left) / 2)


def lay_out(spans: list[Span], since: int, now: int) -> tuple[list[Bar], int]:
    """A share is as high as its part of the memory, in the first gap that it fits.

    No bar covers another: a row grows until they and their labels fit. Its height comes back too.
    """
    bars, earlier = _merged(spans, since, now), list[Bar]()
    for bar in bars:
        share = max(span.share or 1 for span in bar.spans)
        bar.height = min(max(100 * share, _THINNEST), 100)
        earlier = [other for other in earlier if other.right > bar.left]
        for other in sorted(earlier, key=lambda other: other.top):
            if other.top < bar.top + bar.height and _overlap(bar, other):
                bar.top = max(bar.top, other.top + other.height)
        earlier.append(bar)
    scale = max((1, *((bar.top + bar.height) / 100 for bar in bars)))
    for bar in bars:
        bar.top, bar.height = bar.top / scale, bar.height / scale
    lowest = min((bar.height for bar in bars if bar.is_wide), default=100)
    pixels = max(_ROW_PIXELS * scale, 100 * _LABEL_PIXELS / lowest)
    return bars, min(round(pixels), _TALLEST_PIXELS)


def _drawn(bar: Bar, worker: str, now: int, colours: dict[str, str] | None) -> Context:
    span = bar.spans[0]
    if len(bar.spans) > 1:
        statuses = Counter(each.status for each in bar.spans)
        tenant = Counter(each.tenant for each in bar.spans).most_common(1)[0][0]
        # One failure among many successes is what a reader looks for.
        status = max(statuses, key=lambda each: (tone(each) == "bad", statuses[each]))
        counts = ", ".join(f"{count} {each}" for each, count in statuses.most_common())
        label, title = "", f"{len(bar.spans)} short attempts: {counts}"
        link = url("/jobs", worker=worker, before=max(each.submitted for each in bar.spans) + 1)
    else:
        tenant, status, label, link = span.tenant, span.status, span.name, url("/job", id=span.job)
        took = show_seconds(((span.end or now) - span.start) / 1000)
        ending = "ran until it was suspended" if status == "suspended" else status
        rank = f" (rank {span.rank} of {span.ranks})" * (span.ranks > 1)
        title = f"{label}{rank}, {tenant}: {ending}, {took} from {utc(span.start)} UTC"
        title += f", {span.share:.0%} of the memory" * bool(span.share)
    return {
        "box": bar,
        "width": max(bar.right - bar.left, 0.25),
        "colour": tone(status) if colours is None else colours.get(tenant, "quiet"),
        "gang": len(bar.spans) == 1 < span.ranks,
        "label": (label[:-_LABEL_END], label[-_LABEL_END:]),
        "title": title,
        "link": link,
    }


def _ticks(since: int, now: int) -> list[tuple[float, str]]:
    least = (now - since) / 1000 / _TICKS
    days = math.ceil(least / _DAY_SECONDS)
    seconds = next((step for step in _STEPS if step >= least), days * _DAY_SECONDS)
    words = slice(5, 10) if seconds >= _DAY_SECONDS else slice(11, 19 if seconds < 60 else 16)
    step = 1000 * seconds
    times = range(since // step * step + step, now, step)
    return [(100 * (time - since) / (now - since), utc(time)[words]) for time in times]


async def page(request: PageRequest) -> Context:
    period_ms = math.ceil(1000 * request.seconds("period", "Last", "15m"))
    now, history, text = request.now, request.history, request.text("text")
    since, offset = now - period_ms, request.number("offset")
    await history.read_back_to(since, request.head.log, request.find)
    names = list((await request.find(m.SurveyFleet(text), FleetPage)).names)
    names += (
        name
        for name in sorted(history.by_worker.keys() - names)
        if text.lower() in name.lower()
        and any((s.end or 0) > since for s in history.by_worker[name])
    )
    shown = names[offset : offset + _ROWS]
    running = await request.find(m.SurveyRunning(tuple(shown)), Running)
    workers = {row.id: row for row in running.workers}
    spans = {name: history.on(name, since, running) for name in shown}
    tenants = sorted({span.tenant for each in spans.values() for span in each})
    colours = {tenant: f"hue{index % _HUES}" for index, tenant in enumerate(running.tenants)}
    by_tenant = request.text("colour") != "outcome"

    def row(name: str) -> Context:
        worker, (bars, pixels) = workers.get(name), lay_out(spans[name], since, now)
        return {
            "name": name,
            "worker": worker,
            "simulated": worker.simulated if worker else any(s.simulated for s in spans[name]),
            "pixels": pixels,
            "bars": [_drawn(bar, name, now, colours if by_tenant else None) for bar in bars],
        }

    # A few workers may have all the spans, and the API's streams must not wait for their layout.
    rows = await trio.to_thread.run_sync(lambda: list(map(row, shown)))
    outcomes = {"running": "busy", "succeeded": "good", "failed": "bad", "interrupted": "warn"}
    return {
        "rows": rows,
        "ticks": _ticks(since, now),
        "legend": {tenant: colours.get(tenant, "quiet") for tenant in tenants}
        if by_tenant
        else outcomes | {"parked or suspended": "quiet"},
        "unread": max(100 * (history.horizon - since) / (now - since), 0) if history.horizon else 0,
        "paging": (offset, _ROWS, len(names)),
    }
