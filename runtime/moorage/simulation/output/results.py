"""What a simulation reports. This is also its JSON, where times are seconds."""

import itertools
import math
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from moorage.simulation.clock import SECOND
from moorage.simulation.output.metrics import Tally
from moorage.simulation.output.node_times import PaidTime

_HOUR = 3600 * SECOND


class Spread(Struct):
    p50: float
    p95: float
    max: float


class TenantFigures(Struct):
    jobs: int
    wait: Spread | None
    device_seconds: float


class PoolFigures(Struct):
    nodes: int
    """How many were ordered."""
    peak_nodes: int
    node_hours: float
    cost: float
    utilisation: float


class Figures(Struct, kw_only=True):
    """All that can be measured of a real log too."""

    workers: int
    """The permanent ones, as in `max_load_ratio` and `busy_seconds`."""
    jobs: int
    outcomes: dict[str, int]
    seconds: float
    utilisation: float
    max_load_ratio: float | None
    wait: Spread | None
    wait_by_priority: dict[int, Spread | None]
    preemptions: int
    """Those that stopped a job."""
    suspensions: int
    lost_device_seconds: float
    refusals: dict[str, int]
    tenants: dict[str, TenantFigures]
    busy_seconds: dict[str, float]
    pools: dict[str, PoolFigures]
    cost: float
    """Of all pools."""


class SimulationResult(Figures, kw_only=True):
    time_to_first_token: Spread | None = None
    hit_rate: float | None = None
    pooled_hit_rate: float | None = None
    fleet: str
    policy: int
    routing: str
    speed: float
    cost_model: str
    notes: list[str] = field(default_factory=list)
    actual: Figures | None = None
    """What really happened, if the workload is from a log."""


def spread(micros: Iterable[int]) -> Spread | None:
    """By nearest rank, so that each figure is one that occurred."""
    if not (values := sorted(micros)):
        return None
    return Spread(*(values[math.ceil(len(values) * q / 100) - 1] / SECOND for q in (50, 95, 100)))


def _worker_micros(paid: Iterable[PaidTime]) -> int:
    return sum(pool.workers * (end - start) for pool, start, end in paid)


def _pool_figures(paid: Sequence[PaidTime], busy: float) -> PoolFigures:
    steps = sorted(step for _, start, end in paid for step in ((start, 1), (end, -1)))
    return PoolFigures(
        nodes=len(paid),
        peak_nodes=max(itertools.accumulate(change for _, change in steps), default=0),
        node_hours=round(sum(end - start for _, start, end in paid) / _HOUR, 6),
        cost=round(sum(pool.price * (end - start) for pool, start, end in paid) / _HOUR, 6),
        utilisation=round(busy / max(_worker_micros(paid), 1), 4),
    )


def figures(tally: Tally, workers: Sequence[str]) -> Figures:
    busy = {name: tally.busy[name] for name in workers}
    mean = sum(busy.values()) / max(len(busy), 1)
    paid = tally.nodes.paid(tally.end)
    pools = {
        name: _pool_figures([each for each in paid if each.pool.name == name], micros)
        for name, micros in sorted(tally.nodes.busy.items())
    }
    used = sum(busy.values()) + sum(tally.nodes.busy.values())
    return Figures(
        workers=len(busy),
        jobs=tally.submitted.total(),
        outcomes=dict(sorted(tally.outcomes.items())),
        seconds=tally.end / SECOND,
        utilisation=round(used / max(len(busy) * tally.end + _worker_micros(paid), 1), 4),
        max_load_ratio=round(max(busy.values()) / mean, 4) if mean else None,
        wait=spread(wait for waits in tally.waits.values() for wait in waits),
        wait_by_priority={
            priority: spread(waits)
            for priority, waits in sorted(tally.waits_by_priority.items(), reverse=True)
        },
        preemptions=tally.preemptions,
        suspensions=tally.suspensions,
        lost_device_seconds=round(tally.lost / SECOND, 6),
        refusals=dict(sorted(tally.refusals.items())),
        tenants={
            name: TenantFigures(
                jobs, spread(tally.waits[name]), round(tally.tenant_busy[name] / SECOND, 6)
            )
            for name, jobs in sorted(tally.submitted.items())
        },
        busy_seconds={name: round(micros / SECOND, 6) for name, micros in busy.items()},
        pools=pools,
        cost=round(sum((pool.cost for pool in pools.values()), 0.0), 6),
    )
