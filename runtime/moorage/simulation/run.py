"""One simulation, from a workload and a fleet to its figures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from moorage.core.policy.decide import POLICY
from moorage.simulation import cost_model
from moorage.simulation.clock import VirtualClock
from moorage.simulation.core_driver import CoreDriver
from moorage.simulation.inputs.fleets import SimulatedFleet
from moorage.simulation.inputs.traces.fleet_needs import on_cards
from moorage.simulation.models.chat_traffic import Deployment, Server
from moorage.simulation.models.pools import SimulatedProviders
from moorage.simulation.models.workers import SimulatedWorkers
from moorage.simulation.output.metrics import Tally
from moorage.simulation.output.results import SimulationResult, figures, spread
from moorage.simulation.settings import SimulationSettings
from moorage.simulation.workload import Task, Workload
from moorage.store.backend import StoreConnection
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.limits import RELEASE
from moorage_protocol.model import events as e
from moorage_protocol.model.tenants import OTHERS

_LEASE_MS, _RETENTION_MS = 60_000, 7 * 86_400_000
_LONGEST = 1 << 52


class SimulationRun(NamedTuple):
    result: SimulationResult
    tally: Tally


def _least_micros(tasks: Sequence[Task], fleet: SimulatedFleet) -> float:
    """How long the fleet takes if it is never idle, and any worker can run any job."""
    sizes = [(1, machine.report.device.memory) for machine in fleet.machines]
    sizes += ((pool.most * pool.workers, report.device.memory) for pool, report, _ in fleet.pools)
    count, memory = sum(n for n, _ in sizes), sum(n * size for n, size in sizes)
    total = 0.0
    for task in tasks:
        work, micros = task.work, task.duration or task.cancel_after or 0
        workers = work.gang.size if work.gang else 1
        total += micros * workers * (work.memory / memory or 1 / count)
    return total


def _speed(setup: SimulationSettings, span: int, least_micros: float) -> float:
    speed = setup.speed
    if setup.utilisation is not None:
        if not span or not least_micros:
            raise InvalidValue(
                "--utilisation needs work that can run, and that does not all arrive at once"
            )
        speed = setup.utilisation * span / least_micros
    if span / speed > _LONGEST:
        raise InvalidValue("the arrivals would span more than a century. Give a higher --speed.")
    return speed


def _start(core: CoreDriver, fleet: SimulatedFleet, setup: SimulationSettings) -> None:
    reserve_after_ms = round(setup.reserve_after * 1000)
    core.record(
        e.CoordinatorStarted(
            1, setup.policy, RELEASE, _LEASE_MS, _RETENTION_MS, reserve_after_ms, setup.routing
        )
    )
    for tenant, allowance in sorted(fleet.allowances.items()):
        core.record(e.AllowanceSet(tenant, allowance, ""))
    for name, host, report in fleet.machines:
        core.offer(name, host, report)


def _preempting(
    workload: Workload, fleet: SimulatedFleet, setup: SimulationSettings
) -> tuple[Workload, SimulatedFleet]:
    if (suspends := setup.preemption == "suspend") and setup.policy < POLICY:
        raise InvalidValue(f"policy {setup.policy} suspends nothing. Leave --policy out.")
    reports = {id(each.report): each.report for each in fleet.machines}
    reports = {key: structs.replace(report, suspends=suspends) for key, report in reports.items()}
    machines = [each._replace(report=reports[id(each.report)]) for each in fleet.machines]
    pools = [p._replace(report=structs.replace(p.report, suspends=suspends)) for p in fleet.pools]
    if setup.preemption == "none":
        tasks = [
            t._replace(work=structs.replace(t.work, preemptible=False)) for t in workload.tasks
        ]
        workload = replace(workload, tasks=tasks)
    return workload, replace(fleet, machines=machines, pools=pools)


def _check_pools(workload: Workload, setup: SimulationSettings) -> None:
    if setup.policy < POLICY:
        raise InvalidValue(f"policy {setup.policy} has no pools. Leave --policy out.")
    if workload.requests:
        raise InvalidValue("pools are simulated only for jobs. Give requests a fleet without any.")


def _pool_notes(fleet: SimulatedFleet, providers: SimulatedProviders) -> Iterator[str]:
    times = (f"{show_seconds(ms / 1000)} in {p.name}" for p, _, ms in fleet.pools)
    yield (
        f"A node is paid for from its order, and never fails. It starts in {', '.join(times)}. "
        "The nodes of a pool's minimum are there from the beginning."
    )
    if providers.has_given_up:
        yield (
            "Nodes were ordered again and again for work that did not start on them. That was "
            "cut short, so a real cluster would pay more."
        )


def simulate(
    workload: Workload,
    fleet: SimulatedFleet,
    setup: SimulationSettings,
    log: StoreConnection | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> SimulationRun:
    """`progress` is told how many jobs have finished, and how many there are."""
    if fleet.pools:
        _check_pools(workload, setup)
    if setup.policy == 1 and (workload.requests or any(task.work.gang for task in workload.tasks)):
        lacks = "text generation" if workload.requests else "gangs"
        raise InvalidValue(f"policy 1 has no {lacks}. Leave --policy out.")
    if setup.policy == 1 and fleet.allowances:
        notes = [*workload.notes, "Policy 1 has no weights or quotas. They need --policy 2."]
        workload, fleet = replace(workload, notes=notes), SimulatedFleet(fleet.machines)
    workload = on_cards(workload, fleet)
    if setup.preemption:
        workload, fleet = _preempting(workload, fleet, setup)
    served = None
    if workload.requests:
        served = Deployment(workload, fleet.machines, setup.model_size, setup.cache_blocks)
    least = served.least_micros if served else _least_micros(workload.tasks, fleet)
    speed = _speed(setup, workload.span, least)

    clock = VirtualClock()
    core = CoreDriver(clock, log)
    tally = core.tally
    _start(core, fleet, setup)
    player = Server(clock, core, served) if served else SimulatedWorkers(clock, core)
    providers = SimulatedProviders(clock, core, fleet.pools) if fleet.pools else None

    def decided(decision: e.Event) -> None:
        player.decided(decision)
        if providers:
            providers.decided(decision)
        if isinstance(decision, e.JobFinished):
            progress(tally.outcomes.total(), len(workload))

    core.on_decision = decided
    if providers:
        providers.start()
    arrivals: Sequence[Any] = workload.requests or workload.tasks
    for item in arrivals:
        clock.run(until=round(item.arrival / speed))
        player.submit(item)
        if providers:
            providers.submitted()
    clock.run()
    core.flush()
    tally.finish(tally.end)

    workers = list(served.caches) if served else [machine.name for machine in fleet.machines]
    result = SimulationResult(
        **structs.asdict(figures(tally, workers)),
        time_to_first_token=spread(tally.first_tokens),
        fleet=str(fleet),
        policy=setup.policy,
        routing=setup.routing,
        speed=float(f"{speed:.6g}"),
        cost_model=cost_model.text_model(setup.model_size) if served else cost_model.JOB_MODEL,
        notes=list(workload.notes),
    )
    if providers:
        result.notes += _pool_notes(fleet, providers)
    if served and (blocks := sum(len(request.blocks) for request in workload.requests)):
        result.hit_rate = round(tally.hits / blocks, 4)
        result.pooled_hit_rate = round(served.pooled_hits / blocks, 4)
    if unfit := len(fleet.machines) - len(workers):
        result.notes.append(
            f"A model of {show_bytes(setup.model_size)} does not fit on {unfit} of the workers, "
            "which are left out of the figures. --model-size sets its size."
        )
    if absent := sorted(fleet.allowances.keys() - tally.submitted.keys() - {OTHERS}):
        result.notes.append(f"Tenants with an allowance, but no jobs: {', '.join(absent)}.")
    return SimulationRun(result, tally)
