"""What another scheduler recorded, as a workload. It counts all that it leaves out or assumes."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from moorage.simulation.inputs.traces.jobs import JobRow, in_order, tasks_of
from moorage.simulation.output.results import spread
from moorage.simulation.output.summary import show_spread
from moorage.simulation.workload import USUAL_HOST, HostSize, Workload
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.values import read_title
from moorage_protocol.limits import GANG
from moorage_protocol.model.explanations import plural

# States go by their first four letters, since sacct cuts them short or adds who cancelled.
_FAILED = ("FAIL", "TIME", "NODE", "OUT_", "BOOT", "DEAD")
_STOPPED = ("CANC", "KILL", "PREE", "REQU")
_RUNNING = ("RUNN", "SUSP")
NEVER_STARTED = "never started"


class Resources(NamedTuple):
    """What a job held, on all its nodes together."""

    gpus: float = 0
    """Less than 1 is a part of one on each node."""
    cpus: float = 0
    host_memory: float = 0
    nodes: int = 1
    gpu_models: tuple[str, ...] = ()
    """Those that it asked for. Which one it happened to get is no need."""
    memory: int = 0
    """Of its one GPU, if it had only that much."""


class RecordedJob(NamedTuple):
    """Times are microseconds, or None where the record has none."""

    name: str
    tenant: str
    state: str
    resources: Resources
    submitted: int | None
    started: int | None
    ended: int | None
    elapsed: int | None = None
    """Its time of running, if the record says so. Otherwise that is from its start to its end."""


def _needs(held: Resources) -> tuple[Needs, int]:
    """With the number of jobs that it becomes: only whole GPUs make a gang."""
    nodes = max(held.nodes, 1)
    if nodes > GANG:
        raise InvalidValue(f"a job has at most {GANG:,} nodes, not {nodes:,}")
    parts = nodes if held.gpus < 1 else math.ceil(held.gpus)
    needs = Needs(
        gpu=parts if held.gpus >= 1 else f"{held.gpus:f}",
        cpus=max(held.cpus // parts, 1) if parts > 1 and held.cpus else held.cpus or None,
        host_memory=int(held.host_memory // parts),
        gpu_models=held.gpu_models if held.gpus else (),
        memory=held.memory if held.gpus == 1 else 0,
        same_host=held.gpus > 1 and nodes == 1,
    )
    return needs, nodes if held.gpus < 1 else 1


def _name(text: str) -> str:
    """A job's name means nothing to the scheduler, so an odd one is no reason to stop."""
    try:
        return read_title(text, "name") or "job"
    except InvalidValue:
        return "job"


class Recording:
    def __init__(self, source: str) -> None:
        self.notes: list[str] = []
        self.left_out: Counter[str] = Counter()
        """Rows, by what completes "3 rows that"."""
        self.assumed: Counter[str] = Counter()
        self._source = source
        self._jobs: dict[Hashable, RecordedJob] = {}
        self._last = 0
        self._needs: dict[Resources, tuple[Needs, int]] = {}
        self._name = functools.cache(_name)
        self._tenant = functools.cache(lambda text: read_title(text, "tenant") or "default")

    def add(self, job: RecordedJob, id: Hashable = None) -> None:
        """A job with the same `id` and start counts once, as where two exports overlap."""
        state = job.state[:4].upper()
        self._last = max(self._last, job.submitted or 0, job.started or 0, job.ended or 0)
        if reason := _why_left_out(job, state):
            self.left_out[reason] += 1
            return
        if job.resources not in self._needs:
            self._needs[job.resources] = _needs(job.resources)
        job = job._replace(name=self._name(job.name), tenant=self._tenant(job.tenant), state=state)
        key = (id, job.started) if id else len(self._jobs)
        if earlier := self._jobs.get(key):
            self.left_out["repeated another"] += 1
            job = max(earlier, job, key=lambda each: (each.ended or 0, each.elapsed or 0))
        self._jobs[key] = job

    def _row(self, job: RecordedJob) -> tuple[int, JobRow]:
        assert job.submitted is not None
        assert job.started is not None
        duration = job.elapsed
        if duration is None:
            duration = (self._last if job.ended is None else job.ended) - job.started
        needs, copies = self._needs[job.resources]
        if job.ended is None and job.state in _RUNNING:
            self.assumed["Still running, so taken to end when the trace does"] += 1
        if job.state in _STOPPED:
            self.assumed["Cancelled or preempted, so taken to succeed after as long a run"] += 1
        if copies > 1:
            self.assumed["On several nodes without whole GPUs, so made one job for each node"] += 1
        row = JobRow(job.name, job.tenant, duration, 0, False, "succeeded", copies, needs)
        return job.submitted, row._replace(status="exited") if job.state in _FAILED else row

    def _host(self) -> HostSize:
        cpus, memory = USUAL_HOST
        for held, (needs, _) in self._needs.items():
            ranks = math.ceil(needs.gpus / max(held.nodes, 1)) or 1
            cpus, memory = max(cpus, needs.cpus * ranks), max(memory, needs.host_memory * ranks)
        return HostSize(cpus, memory)

    def _notes(self) -> Iterator[str]:
        jobs = self._jobs.values()
        waits = spread(max((job.started or 0) - (job.submitted or 0), 0) for job in jobs)
        yield (
            f"Read {plural(len(jobs), 'job')} from {self._source}. There they waited "
            f"{show_spread(waits)} (p50 / p95 / max)."
        )
        if self.left_out:
            yield f"Left out: {self._reasons()}."
        yield from (f"{what}: {plural(n, 'job')}." for what, n in sorted(self.assumed.items()))
        yield from self.notes

    def _reasons(self) -> str:
        reasons = sorted(self.left_out.items())
        return "; ".join(f"{plural(count, 'row')} that {why}" for why, count in reasons)

    def workload(self, limit: int | None) -> Workload:
        """The notes are of the whole file, also with a `limit`."""
        if self.left_out and not self._jobs:
            raise InvalidValue(f"it has no job that ran, only {self._reasons()}")
        tasks = tasks_of(in_order(map(self._row, self._jobs.values())), limit)
        return Workload(tasks, notes=list(self._notes()), host=self._host())

    @property
    def has_gpus(self) -> bool:
        return any(held.gpus for held in self._needs)


def _why_left_out(job: RecordedJob, state: str) -> str:
    # Slurm gives a job that is cancelled in the queue that moment as its start.
    is_cancelled_early = state == "CANC" and job.started == job.ended and not job.elapsed
    if job.started is None or state in ("PEND", "WAIT") or is_cancelled_early:
        return NEVER_STARTED
    if job.submitted is None:
        return "had no time of submission"
    if job.elapsed is not None:
        return ""
    if job.ended is None:
        return "" if state in _RUNNING else "had no end"
    return "ended before the start" if job.ended < job.started else ""
