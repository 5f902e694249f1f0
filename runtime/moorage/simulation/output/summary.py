"""A result as text."""

import textwrap
from collections.abc import Iterator

from moorage.simulation.output.results import Figures, SimulationResult, Spread
from moorage_protocol.format.units import show_seconds

_WIDTH = 100
_MOST_PRIORITIES = 8


def _time(seconds: float) -> str:
    return show_seconds(seconds) if seconds else "0"


def show_spread(spread: Spread | None) -> str:
    return " / ".join(map(_time, (spread.p50, spread.p95, spread.max))) if spread else "-"


def _rows(figures: Figures, tenants: bool, has_pools: bool) -> Iterator[tuple[str, str]]:
    outcomes = ", ".join(f"{count:,} {state}" for state, count in figures.outcomes.items())
    yield "permanent workers" if has_pools else "workers", f"{figures.workers:,}"
    yield "jobs", outcomes
    yield "all done after", _time(figures.seconds)
    yield "utilisation", f"{figures.utilisation:.1%}"
    if figures.max_load_ratio:
        yield "busiest worker", f"{figures.max_load_ratio:.2f} x the mean"
    yield "wait p50 / p95 / max", show_spread(figures.wait)
    used = sum(tenant.device_seconds for tenant in figures.tenants.values())
    for name, tenant in figures.tenants.items() if tenants else ():
        share = tenant.device_seconds / (used or 1)
        yield f"  of {name}", f"{show_spread(tenant.wait)} ({share:.0%} of device time)"
    if 1 < len(figures.wait_by_priority) <= _MOST_PRIORITIES:
        for priority, wait in figures.wait_by_priority.items():
            yield f"  at priority {priority}", show_spread(wait)
    for name, count in (("preemptions", figures.preemptions), ("suspensions", figures.suspensions)):
        if count:
            yield name, f"{count:,}"
    if figures.preemptions or figures.suspensions:
        yield "GPU-hours lost to those", f"{figures.lost_device_seconds / 3600:,.2f}"
    for need, count in figures.refusals.items():
        yield f"refused for {need}", f"{count:,}"
    if figures.pools:
        yield "cost of the pools", f"{figures.cost:,.2f}"
    for name, pool in figures.pools.items():
        yield f"  {name}: nodes ordered", f"{pool.nodes:,} (at most {pool.peak_nodes:,} at once)"
        yield f"  {name}: node-hours", f"{pool.node_hours:,.2f} ({pool.utilisation:.0%} busy)"
        yield f"  {name}: cost", f"{pool.cost:,.2f}"


def heading(result: SimulationResult) -> str:
    routing = f", routing {result.routing}" if result.time_to_first_token else ""
    speed = f", arrivals at {result.speed:.3g} x" if result.speed != 1 else ""
    return f"{result.fleet} (simulated); policy {result.policy}{routing}{speed}"


def summary(result: SimulationResult) -> str:
    tenants = len(result.tenants) > 1
    has_pools = bool(result.pools or (result.actual and result.actual.pools))
    simulated = dict(_rows(result, tenants, has_pools))
    if result.time_to_first_token:
        simulated["first token p50 / p95 / max"] = show_spread(result.time_to_first_token)
    if result.hit_rate is not None:
        pooled = f"one cache of the total size: {result.pooled_hit_rate:.1%}"
        simulated["cache hit rate"] = f"{result.hit_rate:.1%} of blocks ({pooled})"
    columns = [simulated]
    if result.actual:
        actual = dict(_rows(result.actual, tenants, has_pools))
        columns = [{"": "SIMULATED"} | simulated, {"": "ACTUAL"} | actual]
    labels = dict.fromkeys(label for column in columns for label in column)
    table = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    notes = [*result.notes, f"Cost model: {result.cost_model}"]
    notes = [textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in notes]
    return "\n".join([heading(result), "", *lines, "", *notes])
