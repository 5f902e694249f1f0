"""Simulated pools, from a fleet file's tables or from a log."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.state.records import State
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.units import show_seconds
from moorage_protocol.host.pool_settings import read_pools
from moorage_protocol.limits import GIB
from moorage_protocol.model import events as e
from moorage_protocol.model.pools import Pool

HOST_CPUS, HOST_MEMORY = 64, 512 * GIB
"""Of any simulated host that is given none."""
_STARTUP_MS = 120_000


class SimulatedPool(NamedTuple):
    pool: Pool
    report: Report
    """Of each of its workers."""
    startup_ms: int
    """From a node's order until its workers join."""

    def __str__(self) -> str:
        pool, model = self.pool, self.report.device.model
        return f"pool {pool.name} of {pool.least} to {pool.most} nodes ({pool.workers} x {model})"


def _as_declared(pool: Pool) -> Report:
    offers, host_memory = pool.offers, pool.offers.host_memory or HOST_MEMORY
    device = replace(
        offers.device,
        profile=replace(offers.device.profile, supports_distributed_collectives=True),
        memory=offers.device.memory or host_memory,
        simulated=True,
    )
    cpus = offers.cpus or HOST_CPUS
    return replace(offers, device=device, cpus=cpus, host_memory=host_memory, suspends=True)


def _usual_startup_ms(pool: Pool) -> int:
    return min(_STARTUP_MS, pool.start_ms // 2)


def read_pool(name: str, table: object) -> SimulatedPool:
    """A table of the coordinator's settings, which may also have `startup`."""
    given = None
    if isinstance(table, dict):
        given = next((key for key in table if key.lower() == "startup"), None)
        startup, table = table.get(given), {k: v for k, v in table.items() if k != given}
    pool = read_pools({name: table}, "pools", is_real=False)[0].pool
    ms = round(parse_seconds(startup, "startup") * 1000) if given else _usual_startup_ms(pool)
    if ms >= pool.start_ms:
        raise InvalidValue(
            f"every node of {name} would fail: its startup must be shorter than its "
            f"start_timeout of {show_seconds(pool.start_ms / 1000)}"
        )
    return SimulatedPool(pool, _as_declared(pool), ms)


class LoggedPools:
    """Each pool that a log has had, with the last settings that allowed it a node."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._pools: dict[str, Pool] = {}
        self._reports: dict[str, Report] = {}
        self._startups: defaultdict[str, list[int]] = defaultdict(list)

    def note_settings(self, event: e.PoolsSet) -> None:
        for pool in (pool for pool in event.pools if pool.most):
            if self._pools.get(pool.name, pool).offers != pool.offers:
                self._reports.pop(pool.name, None)
            self._pools[pool.name] = pool

    def note_worker(self, offer: e.Offer, report: Report) -> None:
        """Before its admission is applied."""
        node = self._state.nodes[offer.node]
        pool = self._state.pools[node.pool].pool
        if node.phase == "starting" and len({*node.workers, offer.name}) >= pool.workers:
            self._startups[node.pool].append(self._state.time - node.ordered)
            self._reports[node.pool] = report

    def simulated(self) -> Iterator[SimulatedPool]:
        for name, pool in sorted(self._pools.items()):
            startup = statistics.median_low(self._startups[name] or [_usual_startup_ms(pool)])
            report = self._reports.get(name) or _as_declared(pool)
            yield SimulatedPool(pool, report, min(startup, pool.start_ms - 1))
