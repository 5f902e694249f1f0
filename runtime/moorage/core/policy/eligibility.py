"""Which workers could run a job at all, and whether one has room for it now."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from moorage.core.policy import engine_sizing
from moorage.core.state.buckets import Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job, State
from moorage.core.state.worker_index import Fleet, Load, WorkerClass
from moorage_protocol.capabilities.matching import match_amounts
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss, too_old
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.work import Hold

MOST_TURNS = 256
"""How many turns one engine is given at a time."""


def preference(needs: Needs, cls: WorkerClass) -> tuple[bool, bool, tuple[int, int], int, str]:
    """Real before simulated, GPUs before CPUs unless none is wanted, then the least capable."""
    device = cls.report.device
    unwanted = device.gpu if needs.gpu is False else not device.gpu
    return device.simulated, unwanted, device.compute_capability, device.memory, cls.digest


def granted(cluster: Cluster, needs: str) -> list[WorkerClass]:
    """The classes that meet these static needs, the preferred first."""
    if (classes := cluster.granted.get(needs)) is None:
        verdicts, wanted = cluster.state.verdicts[needs], cluster.state.needs[needs]
        classes = [cls for cls in cluster.fleet.classes.values() if verdicts.get(cls.digest) == ()]
        classes.sort(key=lambda cls: preference(wanted, cls))
        cluster.granted[needs] = classes
    return classes


def shortfalls(state: State, job: Job, report: Report) -> tuple[Miss, ...]:
    """Every amount that such a worker could not reserve for the job even when idle."""
    if job.text:
        model = state.models.get(job.text.model)
        if job.text.is_shared and report.separates_tenants:  # It joined after the turn was read.
            return (Miss("an engine that tenants share"),)
        return too_old("chats", report) + engine_sizing.shortfalls(model, job.text.serving, report)
    return match_amounts(state.needs_of(job.work), report)


def could_hold(cluster: Cluster, job: Job, cls: WorkerClass) -> bool:
    """Whether an idle worker of a granted class has the amounts that the job reserves."""
    work = job.work
    unusual = work.cpus or work.host_memory or work.gang or job.text
    if unusual or cluster.state.needs[work.needs].gpu is False:
        return not shortfalls(cluster.state, job, cls.report)
    return work.memory <= cls.report.device.memory


def for_gang(fleet: Fleet, needs: Needs, classes: list[WorkerClass]) -> list[WorkerClass]:
    """CPU workers stand in for GPUs only where there are none, or none is wanted."""
    gpus = any(cls.report.device.gpu for cls in fleet.classes.values())
    return [cls for cls in classes if cls.report.device.gpu == (gpus and needs.gpu is not False)]


def capable(cluster: Cluster, job: Job) -> list[WorkerClass]:
    """The classes whose workers could run this job when idle."""
    classes = [cls for cls in granted(cluster, job.work.needs) if could_hold(cluster, job, cls)]
    if job.work.gang:
        return for_gang(cluster.known, cluster.state.needs[job.work.needs], classes)
    if (text := job.text) and text.prompt and len(classes) > 1:
        # If no class has room for the turn, the roomiest cuts its reply short or says why not.
        model = cluster.state.models[text.model]
        rooms = [engine_sizing.room(model, text.serving, cls.report) for cls in classes]
        wanted = text.prompt.tokens + min(text.prompt.max_tokens, engine_sizing.EXPECTED_TOKENS)
        enough = min(wanted, max(rooms))
        classes = [cls for cls, room in zip(classes, rooms, strict=True) if room >= enough]
    return classes


def holding(cluster: Cluster, shape: Shape, report: Report) -> tuple[Hold | None, int]:
    """What such a job would hold on such a worker, if it can run there, and how many CPUs."""
    if cluster.state.needs[shape.needs].gpu is False and not shape.gang:
        if report.device.gpu:
            return None if shape.shares else "host", shape.cpus or 1
        if shape.cpus and not shape.shares:
            return "host", shape.cpus
    return "share" if shape.shares else "whole", shape.cpus


def is_usable(load: Load) -> bool:
    return load.worker.available >= load.cls.usable


class Demand(NamedTuple):
    hold: Hold | None
    memory: int
    cpus: int
    host_memory: int


def demand(cluster: Cluster, job: Job, cls: WorkerClass) -> Demand:
    """What the job would reserve on such a worker. For a turn, that is its engine's share."""
    if text := job.text:
        if text.is_split:
            return Demand(None, 0, 0, 0)
        plan = engine_sizing.plan_for(cluster.state.models[text.model], text.serving, cls.report)
        return Demand("share", plan.memory, text.serving.cpus, plan.host_memory)
    hold, cpus = holding(cluster, Shape.of(job), cls.report)
    return Demand(hold, job.work.memory, cpus, job.work.host_memory)


def host_room(load: Load, gone: Sequence[Job] = (), reserving: bool = True) -> tuple[int, int]:
    """The CPUs and memory that its host has left, once the jobs in `gone` have left it."""
    report, host = load.cls.report, load.host
    cpus = report.cpus - host.cpus - reserving * (host.reserved_cpus + host.claimed_cpus)
    memory = report.host_memory - host.memory - reserving * host.reserved_memory
    for other in gone:
        cpus += other.attempts[-1].placed.cpus
        memory += other.work.host_memory
    return cpus, memory


def host_fits(
    load: Load, cpus: int, memory: int, gone: Sequence[Job] = (), reserving: bool = True
) -> bool:
    if not (cpus or memory):
        return True
    spare_cpus, spare_memory = host_room(load, gone, reserving)
    return cpus <= max(spare_cpus, 0) and memory <= max(spare_memory, 0)


def device_fits(load: Load, wanted: Demand, gone: Sequence[Job] = ()) -> bool:
    """Whatever is reserved for."""
    whole, reserved = load.whole, load.memory_held
    for other in gone:
        hold = other.attempts[-1].placed.hold
        whole -= hold == "whole"
        reserved -= other.work.memory * (hold == "share")
    if wanted.hold == "whole":
        return not whole and not reserved and is_usable(load)
    if wanted.hold == "share":
        is_taken = whole or (reserved and load.cls.report.device.exclusive)
        return not is_taken and reserved + wanted.memory <= load.worker.available
    return wanted.hold == "host"


def replicas(cluster: Cluster, engine: str) -> list[str]:
    """The workers that have an engine or are loading it, and that take work."""
    names = cluster.fleet.engines.get(engine, ())
    return [name for name in names if cluster.fleet.loads[name].worker.takes_work]


def has_most_replicas(cluster: Cluster, job: Job, load: Load) -> bool:
    """Whether `max_replicas` keeps a turn from here. Replicas that it cannot use do not count."""
    if not ((text := job.text) and (most := text.serving.max_replicas)):
        return False
    classes, is_new = capable(cluster, job), text.engine not in load.worker.engines
    others = (cluster.fleet.loads[name] for name in replicas(cluster, text.engine))
    return most <= sum(
        text.engine in other.engines or (is_new and fits(cluster, job, other))
        for other in others
        if any(cls is other.cls for cls in classes)
    )


def _is_held_for(cluster: Cluster, job: Job, engine: str, load: Load) -> bool:
    holder = cluster.engine_jobs.get(engine)
    if not holder or holder.phase != "running" or not load.worker.takes_work:
        return False
    attempt, use = holder.attempts[-1], load.engines.get(engine)
    if attempt.placed.workers[0] != load.name or attempt.stopping or attempt.ranks:
        return False
    is_granted = cluster.state.verdicts[job.work.needs].get(load.cls.digest) == ()
    return (
        is_granted and could_hold(cluster, job, load.cls) and not (use and use.turns >= MOST_TURNS)
    )


def fits(cluster: Cluster, job: Job, load: Load, gone: Sequence[Job] = ()) -> bool:
    """Whether this worker has room for the job, once the jobs in `gone` have left it."""
    reservation = load.reservation
    own = reservation is not None and reservation.job is job
    is_behind_claim = load.is_claimed and not (own and job.reservations[0].event.preempts)
    if text := job.text:
        if text.is_split:
            return _is_held_for(cluster, job, text.engine, load)
        if not any(cls is load.cls for cls in capable(cluster, job)):
            return False
        if not text.engine:
            return True
        # An engine holds its share for as long as turns keep coming.
        if is_behind_claim or (reservation and not own):
            return False
        if text.engine in load.engines:
            return load.engines[text.engine].turns < MOST_TURNS
        if has_most_replicas(cluster, job, load):
            return False
    wanted = demand(cluster, job, load.cls)
    if is_behind_claim and wanted.hold != "host":
        return False
    if reservation and not own and wanted.hold != "host" and reservation.made.event.hold != "host":
        kept = reservation.made.event
        left = load.worker.available - kept.memory - reservation.filled
        if "whole" in (wanted.hold, kept.hold) or wanted.memory > left:
            return False
    return device_fits(load, wanted, gone) and host_fits(
        load, wanted.cpus, wanted.host_memory, gone, reserving=not own
    )


def best_in(
    cluster: Cluster, cls: WorkerClass, shape: Shape, memory: int, skip: str = ""
) -> Load | None:
    """The worker of a class that would start such a job now. For a share of 0, the roomiest."""
    hold, cpus = holding(cluster, shape, cls.listed().report)
    entries = (
        cls.with_room(memory) if hold == "share" else cls.idle if hold == "whole" else cls.hosts
    )
    if not entries or hold is None or cpus > cls.report.cpus:
        return None
    order = range(bisect_left(entries, (memory, "")) if memory else 0, len(entries))
    for index in reversed(order) if shape.shares and not memory else order:
        key, name = entries[index]
        load = cluster.fleet.loads[name]
        if hold == "host" and key + cpus > cls.report.cpus:
            break
        if hold == "whole" and not is_usable(load):
            break
        if name != skip and host_fits(load, cpus, shape.host_memory):
            return load
    return None


def avoided(cluster: Cluster, job: Job) -> str:
    """The worker that the job must not go to, since another could take it."""
    if job.avoid:
        for cls in capable(cluster, job):
            if any(name != job.avoid for _, name in cls.listed().hosts[:2]):
                return job.avoid
    return ""
