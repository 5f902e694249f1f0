"""Placement policy 1. A released policy never changes: old logs are derived again with it.

Of the queued jobs that can start now, the first in rank is placed, until none can. Classes of
workers are tried in the order of `preference`; within a class, ties go to the smaller name.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from moorage.core.cluster import Cluster
from moorage.core.fleet import Load, WorkerClass
from moorage.core.lanes import Lane, Shape
from moorage.core.state import Job, code_key
from moorage_protocol.capabilities.matching import match_amounts
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.report import Report
from moorage_protocol.events import Placed, Rule
from moorage_protocol.limits import GIB
from moorage_protocol.work import Hold, Work

SHORT = 10_000
"""A function that takes fewer microseconds than this is short."""
AHEAD = 25_000
"""How many microseconds of short jobs one worker may hold."""
LEAST_COST = 100


def preference(needs: Needs, kind: WorkerClass) -> tuple[bool, bool, tuple[int, int], int, str]:
    """Real before simulated, GPUs before CPUs unless none is wanted, then the least capable."""
    device = kind.report.device
    unwanted = device.gpu if needs.gpu is False else not device.gpu
    return device.simulated, unwanted, device.compute_capability, device.memory, kind.digest


def granted(cluster: Cluster, needs: str) -> list[WorkerClass]:
    """The classes that meet these static needs, the preferred first."""
    if (kinds := cluster.granted.get(needs)) is None:
        verdicts, wanted = cluster.state.verdicts[needs], cluster.state.needs[needs]
        kinds = [kind for kind in cluster.fleet.classes.values() if verdicts.get(kind.digest) == ()]
        kinds.sort(key=lambda kind: preference(wanted, kind))
        cluster.granted[needs] = kinds
    return kinds


def capable(cluster: Cluster, work: Work) -> list[WorkerClass]:
    """The classes whose workers could run this work when idle."""
    kinds = granted(cluster, work.needs)
    if work.memory or work.cpus or work.host_memory:
        needs = cluster.state.needs_of(work)
        return [kind for kind in kinds if not match_amounts(needs, kind.report)]
    return kinds


def holding(cluster: Cluster, shape: Shape, report: Report) -> tuple[Hold | None, int]:
    """What such a job would hold on such a worker, if it can run there, and how many CPUs."""
    if cluster.state.needs[shape.needs].gpu is False:
        if report.device.gpu:
            return None if shape.shares else "host", shape.cpus or 1
        if shape.cpus and not shape.shares:
            return "host", shape.cpus
    return "share" if shape.shares else "whole", shape.cpus


def is_usable(load: Load) -> bool:
    """Whether other programs leave enough of the device for a job that takes it whole."""
    return load.worker.available >= min(GIB, load.kind.report.device.memory // 2)


def host_fits(load: Load, cpus: int, memory: int, gone: Sequence[Job] = ()) -> bool:
    report, used_cpus, used_memory = load.kind.report, load.host.cpus, load.host.memory
    for other in gone:
        used_cpus -= other.attempts[-1].placed.cpus
        used_memory -= other.work.host_memory
    return (not cpus or used_cpus + cpus <= report.cpus) and (
        not memory or used_memory + memory <= report.host_memory
    )


def fits(cluster: Cluster, job: Job, load: Load, gone: Sequence[Job] = ()) -> bool:
    """Whether this worker has room for the job, once the jobs in `gone` have left it."""
    work = job.work
    hold, cpus = holding(cluster, Shape.of(job), load.kind.report)
    whole = load.whole - sum(other.attempts[-1].placed.hold == "whole" for other in gone)
    reserved = load.reserved - sum(other.work.memory for other in gone)
    device = {
        "whole": not whole and not reserved and is_usable(load),
        "share": not whole and reserved + work.memory <= load.worker.available,
        "host": True,
    }
    return device.get(hold or "", False) and host_fits(load, cpus, work.host_memory, gone)


def _best_in(cluster: Cluster, kind: WorkerClass, shape: Shape, memory: int) -> Load | None:
    """The worker of a class that would start such a job now. For a share of 0, the roomiest."""
    hold, cpus = holding(cluster, shape, kind.report)
    entries = kind.idle if hold == "whole" else kind.room if hold == "share" else kind.hosts
    if not entries or hold is None or cpus > kind.report.cpus:
        return None
    order = range(bisect_left(entries, (memory, "")) if memory else 0, len(entries))
    for index in reversed(order) if shape.shares and not memory else order:
        key, name = entries[index]
        load = cluster.fleet.loads[name]
        if hold == "host" and key + cpus > kind.report.cpus:
            break
        if hold == "whole" and not is_usable(load):
            break
        if host_fits(load, cpus, shape.host_memory):
            return load
    return None


def _cost(cluster: Cluster, job: Job) -> int:
    work = job.work
    runs = cluster.state.runtimes.get(code_key(work), (SHORT,))
    micros = sum(runs) // len(runs)
    if micros >= SHORT or work.memory or work.cpus or work.host_memory:
        return 0
    return max(micros, LEAST_COST)


def _warm(cluster: Cluster, job: Job, kinds: list[WorkerClass]) -> Load | None:
    """The first worker, by name, that has the job's resident object and can start it now."""
    digests = {kind.digest for kind in kinds}
    for name in sorted(cluster.fleet.residents.get((job.work.tenant, job.work.resident), ())):
        load = cluster.fleet.loads[name]
        if load.worker.takes_work and load.kind.digest in digests and fits(cluster, job, load):
            return load
    return None


def _behind_short_work(
    cluster: Cluster, job: Job, shape: Shape, kinds: list[WorkerClass]
) -> Load | None:
    """Where a short job may wait in line, without passing any job that could run there.

    Losing the worker would cost such a job an attempt, so only first attempts with retries go.
    """
    if job.counted or not job.work.retries or not (cost := _cost(cluster, job)):
        return None
    for kind in kinds:
        if not kind.brief or holding(cluster, shape, kind.report)[0] != "whole":
            continue
        queued, name = kind.brief[0]
        if queued + cost <= AHEAD and not _passes(cluster, job, shape, kind):
            return cluster.fleet.loads[name]
    return None


def _passes(cluster: Cluster, job: Job, shape: Shape, kind: WorkerClass) -> bool:
    for other, lane in cluster.lanes.items():
        if other != shape and cluster.state.verdicts[other.needs].get(kind.digest) == ():
            first = lane.first(kind.report.device.memory)
            holds_device = holding(cluster, other, kind.report)[0] in ("whole", "share")
            if first and first < job.rank and holds_device:
                return True
    return False


def _choose(cluster: Cluster, lane: Lane) -> tuple[Job, Load, Rule] | None:
    """The lane's first job that can be placed now, and where."""
    shape, jobs = lane.shape, cluster.state.jobs
    kinds = granted(cluster, shape.needs)
    room = 0
    if shape.shares:
        roomiest = (_best_in(cluster, kind, shape, 0) for kind in kinds)
        room = max((load.free for load in roomiest if load), default=0)
    if (rank := lane.first(room)) is None:
        return None
    job = jobs[rank[2]]
    for kind in kinds:
        if load := _best_in(cluster, kind, shape, job.work.memory):
            if job.work.resident and (warm := _warm(cluster, job, kinds)):
                return job, warm, "resident"
            return job, load, _RULES[holding(cluster, shape, kind.report)[0]]
    behind = _behind_short_work(cluster, job, shape, kinds)
    return (job, behind, "ahead") if behind else None


_RULES: dict[Hold | None, Rule] = {"whole": "idle", "share": "best_fit", "host": "host"}


def place(cluster: Cluster, cause: int, only: Shape | None = None) -> Iterator[Placed]:
    """Place all that can be. With `only`, nothing else can have become placeable."""
    while True:
        best = None
        for lane in (cluster.lanes.get(only),) if only else cluster.lanes.values():
            choice = _choose(cluster, lane) if lane is not None else None
            if choice and (best is None or choice[0].rank < best[0].rank):
                best = choice
        if best is None:
            return
        job, load, rule = best
        hold, cpus = holding(cluster, Shape.of(job), load.kind.report)
        assert hold
        cost = _cost(cluster, job) if hold == "whole" else 0
        where = (load.name,)
        yield Placed(
            cause, job.work.id, job.counted + 1, where, load.kind.digest, hold, rule, cpus, cost
        )
