"""A real log as a workload and a fleet, with the figures of what really happened."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.state.apply import apply
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage.simulation.inputs.fleets import Machine, SimulatedFleet
from moorage.simulation.inputs.pools import LoggedPools
from moorage.simulation.output.metrics import Tally
from moorage.simulation.output.results import Figures, figures
from moorage.simulation.settings import SimulationSettings
from moorage.simulation.workload import Task, Workload
from moorage.store import event_log
from moorage.store.errors import Damage
from moorage.store.reading.scans import one_view
from moorage.store.reading.source import open_source
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.model import events as e
from moorage_protocol.model.explanations import plural
from moorage_protocol.model.tenants import RESERVE_AFTER_SECONDS, Allowance
from moorage_protocol.model.work import Outcome, Work
from moorage_protocol.record import digest_of

_REPLAYED = ("function", "command")
_ASSUMED = {
    "cancelled": "Cancelled, so taken to run until that moment",
    "unfinished": "Unfinished, so taken to run until the log ends, and cancelled then",
    "guessed": "Never ran, so given the median time of jobs with that name, or else of all",
    "cuda": "Needed a real GPU or a compiler, so matched as needing any GPU",
    "software": "Needed a Python version or packages, which the other fleet is taken to have",
    "dependent": "Depended on work that is left out, so submitted when that finished",
}


class LoggedWorkload(NamedTuple):
    workload: Workload
    fleet: SimulatedFleet
    setup: SimulationSettings
    figures: Figures
    tally: Tally


class _Reading:
    """Times are microseconds from the first job that is replayed."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._cluster = Cluster()
        self._state = self._cluster.state
        self._tally = Tally(self._cluster)
        self._pools = LoggedPools(self._state)
        self._origin_ms: int | None = None
        self._now = 0
        self._submitted: dict[str, tuple[int, Work]] = {}
        self._placed: dict[str, int] = {}
        self._finished: dict[str, tuple[int, Outcome]] = {}
        self._machines: dict[str, Machine] = {}
        self._allowances: dict[str, Allowance] = {}
        self._left_out: Counter[str] = Counter()
        self._assumed: Counter[str] = Counter()

    def batch(self, batch: e.Batch) -> None:
        self._state.time = batch.time
        self._now = 0 if self._origin_ms is None else (batch.time - self._origin_ms) * 1000
        for seq, event in enumerate(batch.events, batch.first):
            try:
                if self._note(event):
                    self._tally.see(self._now, event)
                apply(self._cluster, event)
            except Inconsistent as error:
                raise Damage(seq, str(error)) from None

    def _note(self, event: e.Event) -> bool:
        """False for the submission of what is not replayed."""
        match event:
            case e.JobSubmitted(work):
                if len(self._submitted) == self._limit:
                    return False
                if work.kind not in _REPLAYED:
                    self._left_out[work.kind] += 1
                    return False
                if self._origin_ms is None:
                    self._origin_ms = self._state.time
                self._submitted[work.id] = self._now, work
            case e.Placed():
                self._placed[event.job] = self._now
            case e.JobFinished():
                self._finished[event.job] = self._now, event.outcome
            case e.WorkerAdmitted(offer=offer):
                report = self._state.reports[offer.report]
                report = replace(report, device=replace(report.device, simulated=True))
                if offer.node:
                    self._pools.note_worker(offer, report)
                else:
                    self._machines[offer.name] = Machine(offer.name, offer.host, report)
            case e.PoolsSet():
                self._pools.note_settings(event)
            case e.AllowanceSet(tenant, allowance):
                self._allowances.pop(tenant, None)
                if allowance:
                    self._allowances[tenant] = allowance
        return True

    def _duration(self, job: str) -> int | None:
        if job not in self._finished or job not in self._placed:
            return None
        time, outcome = self._finished[job]
        return (outcome.ending.micros or time - self._placed[job]) if outcome.ending else None

    def _needs(self, work: Work, own_fleet: bool) -> Needs:
        needs = replace(self._state.needs[work.needs], environment=())
        if needs.cuda or needs.kernel or needs.compile_targets:
            self._assumed["cuda"] += 1
            gpu = True if needs.cuda or needs.kernel else needs.gpu
            needs = replace(needs, cuda=False, kernel=None, compile_targets=(), gpu=gpu)
        if not own_fleet and (needs.python or needs.packages):
            # Every function names its client's Python, which is not worth a note.
            self._assumed["software"] += bool(needs.packages) or work.kind != "function"
            needs = replace(needs, python="", packages=())
        return needs

    def _tasks(self, own_fleet: bool) -> list[Task]:
        known: defaultdict[str | None, list[int]] = defaultdict(list)
        for job, (_, work) in self._submitted.items():
            if (micros := self._duration(job)) is not None:
                known[work.name].append(micros)
                known[None].append(micros)
        usual = {name: statistics.median_low(durations) for name, durations in known.items()}
        tasks: dict[str, Task] = {}
        for job, (submitted, work) in self._submitted.items():
            after = tuple(other for other in work.after if other in tasks)
            gone = [self._finished.get(o, (self._now,))[0] for o in work.after if o not in tasks]
            self._assumed["dependent"] += bool(gone)
            arrival = max([submitted, *gone, *(tasks[other].arrival for other in after)])
            needs = self._needs(work, own_fleet)
            work = replace(work, after=after, needs=digest_of(needs), service=False)
            task = Task(arrival, self._duration(job), work, needs)
            end, outcome = self._finished.get(job, (self._now, None))
            if outcome is None or outcome.state == "cancelled":
                self._assumed["cancelled" if outcome else "unfinished"] += 1
                task = task._replace(duration=None, cancel_after=max(end - arrival, 0))
            elif task.duration is None:
                self._assumed["guessed"] += 1
                task = task._replace(duration=usual.get(work.name, usual.get(None, 0)))
            elif outcome.state == "failed":
                task = task._replace(status="exited")
            tasks[job] = task
        return sorted(tasks.values(), key=lambda task: task.arrival)

    def history(self, path: str, own_fleet: bool) -> LoggedWorkload:
        left_out = ", ".join(plural(count, kind) for kind, count in self._left_out.items())
        if not self._submitted:
            only = f", only {left_out}" if left_out else ""
            raise InvalidValue(f"{path} has no function or command to replay{only}. Give --trace.")
        tasks = self._tasks(own_fleet)
        notes = []
        if left_out:
            notes.append(f"Left out of both columns, with the devices they held: {left_out}.")
        notes += (f"{_ASSUMED[key]}: {plural(n, 'job')}." for key, n in self._assumed.items() if n)
        notes += ["The last weights and quotas apply from the start."] * bool(self._allowances)
        pools = list(self._pools.simulated())
        if pools and own_fleet:
            notes.append("Each pool has its last settings from the start, and its median startup.")
        notes.append(
            f"Each {'permanent ' * bool(pools)}worker that the log names counts as present "
            "throughout. Faults and drains are not replayed: a job takes the time, and has the "
            "result, of its last attempt."
        )
        self._tally.finish(self._now)
        state = self._state
        # Policy 1 logged none, which a later policy would take for no wait at all.
        reserve_after = state.reserve_after_ms / 1000 if state.policy > 1 else RESERVE_AFTER_SECONDS
        return LoggedWorkload(
            Workload(tasks, notes=notes),
            SimulatedFleet(list(self._machines.values()), self._allowances, pools),
            SimulationSettings(state.policy, state.routing, reserve_after),
            figures(self._tally, list(self._machines)),
            self._tally,
        )


def read_history(
    path: str | Path,
    own_fleet: bool = True,
    limit: int | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> LoggedWorkload:
    """Only reads, so it is safe beside a coordinator. `progress` is as for the audit."""
    reading = _Reading(limit)
    with open_source(path) as source, one_view(source):
        total, head = event_log.recorded_end(source.db)[0], event_log.Head()
        for batch, head in event_log.read(source.db, event_log.Head(), source.history):
            reading.batch(batch)
            progress(head.seq, total)
        event_log.check_end(source.db, head)
    return reading.history(source.name, own_fleet)
