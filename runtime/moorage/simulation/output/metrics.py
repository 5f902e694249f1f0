"""Measures a run from its events, so that a real log and a simulated one are measured alike."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from moorage.core.policy import pool_offers
from moorage.core.policy.eligibility import shortfalls
from moorage.core.state.cluster import Cluster
from moorage.simulation.output.node_times import NodeTimes
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending, Outcome, Work

_OF_SUSPENSION = e.SuspendOrdered, e.AttemptSuspended, e.ResumeOrdered, e.AttemptResumed


class MeasuredSpan(NamedTuple):
    start: int
    end: int
    amount: float


@dataclass(slots=True)
class _Open:
    work: Work
    arrival: int
    ready: int
    waited: int = 0
    started: bool = False
    placed: e.Placed | None = None
    placed_at: int = 0
    ending: Ending | None = None
    device_micros: float | None = None
    suspended: e.Placed | None = None
    moving_since: int = 0
    attempt_micros: float = 0
    """Of a device, in its latest attempt, without the moves."""
    is_preempted: bool = False


class Tally:
    """Times are microseconds."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._state = cluster, cluster.state
        self.nodes = NodeTimes(cluster.state)
        self._open: dict[str, _Open] = {}
        self.end = 0
        self.submitted: Counter[str] = Counter()
        self.waits: defaultdict[str, list[int]] = defaultdict(list)
        self.tenant_busy: defaultdict[str, float] = defaultdict(float)
        """This and the two before are by tenant."""
        self.busy: defaultdict[str, float] = defaultdict(float)
        self.outcomes: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.preemptions = self.suspensions = 0
        self.lost = 0.0
        """The device time of attempts that were stopped for another job, and of moves."""
        self.waits_by_priority: defaultdict[int, list[int]] = defaultdict(list)
        self.first_tokens: list[int] = []
        self.hits = 0
        self.working: list[MeasuredSpan] = []
        self.waiting: list[MeasuredSpan] = []

    def see(self, now: int, event: e.Event) -> None:
        """Call this before the event is applied. Jobs whose submission it missed do not count."""
        if isinstance(event, e.NodeOrdered):  # It names a job, but is not that job's event.
            self.nodes.see(now, event)
            return
        if isinstance(event, e.JobSubmitted):
            self._open[event.work.id] = _Open(event.work, now, now)
            self.submitted[event.work.tenant] += 1
        elif not (job := self._open.get(getattr(event, "job", ""))):
            self.nodes.see(now, event)
            return
        elif isinstance(event, e.Placed) and event.hold != "reader":
            job.placed, job.placed_at, job.ending = event, now, None
            job.attempt_micros, job.is_preempted = 0, False
        elif isinstance(event, e.AttemptEnded | e.AttemptLost):
            job.ending = event.ending
        elif isinstance(event, e.StopOrdered):
            self.preemptions += bool(event.room_for)
            job.is_preempted = bool(event.room_for)
        elif isinstance(event, _OF_SUSPENSION):
            self._see_suspension(now, job, event)
        elif isinstance(event, e.Queued | e.BackedOff):
            self._end_attempt(now, job)
            job.ready = now
        elif isinstance(event, e.JobFinished):
            self._close(now, job, event.outcome.state)
            if event.outcome.state == "refused":
                self.refusals.update(self._missing(event.job, event.outcome))
        self.end = now

    def _see_suspension(self, now: int, job: _Open, event: e.Event) -> None:
        """The time for which it is suspended counts as a wait."""
        if isinstance(event, e.AttemptSuspended | e.AttemptResumed) and job.placed:
            moving = self._share(job, job.placed) * (now - job.moving_since)
            self.lost, job.attempt_micros = self.lost + moving, job.attempt_micros - moving
        if isinstance(event, e.AttemptSuspended):
            self.suspensions += 1
            job.suspended = job.placed
            self._end_attempt(now, job)
            job.ready = now
        elif isinstance(event, e.ResumeOrdered):
            job.placed, job.placed_at = job.suspended, now
        job.moving_since = now

    def _share(self, job: _Open, placed: e.Placed) -> float:
        if placed.hold == "share":
            return job.work.memory / self._state.reports[placed.report].device.memory
        return placed.hold == "whole"

    def served(self, job_id: str, first_token: int, device_micros: float, hits: int) -> None:
        """What only a turn's engine knows."""
        job = self._open[job_id]
        job.device_micros = device_micros
        self.first_tokens.append(first_token - job.arrival)
        self.hits += hits

    def finish(self, now: int) -> None:
        for job in list(self._open.values()):
            self.end = now
            self._close(now, job, "unfinished")

    def _close(self, now: int, job: _Open, outcome: str) -> None:
        self._end_attempt(now, job)
        del self._open[job.work.id]
        self.outcomes[outcome] += 1
        if job.started:
            self.waits[job.work.tenant].append(job.waited)
            self.waits_by_priority[job.work.priority].append(job.waited)

    def _end_attempt(self, now: int, job: _Open) -> None:
        placed, ending, start = job.placed, job.ending, job.placed_at
        if placed is None:
            return
        job.placed = None
        returned = ending is not None and ending.status == "returned"
        if ending and (returned or placed.route or placed.rule == "ahead"):
            start = max(start, now - ending.micros)  # It went on waiting at its worker.
        job.started |= not returned
        job.waited += start - job.ready
        self.waiting.append(MeasuredSpan(job.ready, start, 1))
        if job.device_micros is not None:
            share = job.device_micros / max(now - start, 1)
        else:
            share = self._share(job, placed)
        job.attempt_micros += share * len(placed.workers) * (now - start)
        if job.is_preempted and ending and ending.status != "succeeded":
            self.lost += job.attempt_micros
        self.working.append(MeasuredSpan(start, now, share * len(placed.workers)))
        for worker in placed.workers:
            if pool := self.nodes.pool_by_worker.get(worker):
                self.nodes.busy[pool] += share * (now - start)
            else:
                self.busy[worker] += share * (now - start)
            self.tenant_busy[job.work.tenant] += share * (now - start)

    def _missing(self, job_id: str, outcome: Outcome) -> list[str]:
        """What the closest class of worker or pool lacks, or else the quota or the gang."""
        state, job = self._state, self._state.jobs[job_id]
        verdicts = state.verdicts[job.work.needs]
        lacks = [
            sorted({m.need for m in verdicts[kind] + shortfalls(state, job, state.reports[kind])})
            for kind, _ in outcome.fleet
        ]
        if not (outcome.miss and outcome.miss.need.startswith("quota")):
            misses = (pool_offers.misses(self._cluster, job, each) for each in state.pools.values())
            lacks += (sorted({miss.need for miss in each}) for each in misses)
        closest = min(lacks, key=lambda needs: (len(needs), needs), default=[])
        return closest or [outcome.miss.need if outcome.miss else "workers"]
