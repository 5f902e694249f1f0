"""The rules that hold under any policy, checked from the events alone.

Nothing here comes from the core, nor from the verdicts that it logged: needs are matched against
reports anew, and what each device and host holds is tallied anew. A fault in the policy, which a
replay would repeat, therefore shows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moorage.store.scratch import Outcomes
from moorage_protocol.capabilities.matching import lacking, match, offered_to
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model import events as e
from moorage_protocol.model import input_names
from moorage_protocol.model.work import Work
from moorage_protocol.record import digest_of


class Broken(Exception):
    """An event breaks a rule."""


@dataclass(slots=True)
class _Host:
    cpus: int = 0
    memory: int = 0


@dataclass(slots=True)
class _Taken:
    """What an attempt has of one worker. The turns in one engine are the `users` of one."""

    worker: "_WorkerTally"
    host: _Host
    whole: bool
    memory: int
    cpus: int
    host_memory: int
    engine: str
    users: int = 1
    moved: int = 0
    """The host memory that is reserved for its suspension."""
    is_suspended: bool = False

    def count(self, sign: int) -> None:
        """All that a suspended attempt gives up."""
        self.worker.whole += sign * self.whole
        self.worker.reserved += sign * self.memory
        self.host.cpus += sign * self.cpus

    def reserve(self, moved: int) -> None:
        self.host.memory += moved - self.moved
        self.moved = moved


@dataclass(slots=True)
class _WorkerTally:
    offer: e.Offer
    available: int = 0
    present: bool = True
    away: bool = False
    drained: bool = False
    quarantined: bool = False
    whole: int = 0
    reserved: int = 0
    engines: dict[str, _Taken] = field(default_factory=dict)
    cached: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class UnfinishedJob:
    work: Work
    """In a range, that of its first job."""
    seq: int
    needs: str
    ticket: int = 0
    on: dict[str, _Taken | None] | None = None
    """The workers that its attempt still runs on."""
    held: bool = False


def _may_hold(work: Work, needs: Needs, placed: e.Placed) -> bool:
    """Whether it reserves all that it asked for. Otherwise no tally would mean anything."""
    hold = placed.hold
    if work.traits.is_inference:
        return hold == ("engine" if placed.route else "reader")
    if placed.route or placed.cpus < work.cpus:
        return False
    if hold == "whole" or work.gang:
        return hold == "whole"
    return hold == "share" if work.memory else hold == "host" and needs.gpu is False


class Rules:
    def __init__(self, outcomes: Outcomes) -> None:
        self.live: dict[str, UnfinishedJob] = {}
        self.placements = 0
        self._outcomes = outcomes
        self._needs: dict[str, Needs] = {}
        self._reports: dict[str, Report] = {}
        self._misses: dict[tuple[str, str], tuple[Miss, ...]] = {}
        self._workers: dict[str, _WorkerTally] = {}
        self._hosts: dict[str, _Host] = {}
        self._gpus: dict[str, set[str]] = {}
        self.checks: dict[type, Callable[[Any, int], None]] = {
            e.CoordinatorStarted: self._restarted,
            e.NeedsDefined: self._defined,
            e.NeedsDerived: self._defined,
            e.ReportDefined: self._defined,
            e.ModelDefined: self._defined,
            e.WorkerAdmitted: self._admitted,
            e.WorkerLeaving: self._worker_changed,
            e.WorkerGone: self._worker_changed,
            e.WorkerOverdue: self._worker_changed,
            e.MemoryChanged: self._worker_changed,
            e.CacheChanged: self._cache_changed,
            e.DrainRequested: self._worker_changed,
            e.Quarantined: self._worker_changed,
            e.NodeDrained: self._node_drained,
            e.NodeReleased: self._node_released,
            e.JobSubmitted: self.submitted,
            e.Negotiated: self._negotiated,
            e.JobUpdated: self._updated,
            e.HoldChanged: self._hold_changed,
            e.Placed: self.placed,
            e.PrefetchOrdered: self._prefetch_ordered,
            e.SuspendOrdered: self._suspend_ordered,
            e.SuspendDeclined: self._suspension_over,
            e.AttemptSuspended: self._suspended,
            e.ResumeOrdered: self._resume_ordered,
            e.AttemptResumed: self._suspension_over,
            e.AttemptEnded: self._ended,
            e.AttemptLost: self._ended,
            e.InputRead: self._ended,
        }
        """By type of event, given it and its number. A `KeyError` names what does not exist."""

    def _restarted(self, event: e.CoordinatorStarted, seq: int) -> None:
        for worker in self._workers.values():
            worker.present = False

    def _defined(
        self, event: e.NeedsDefined | e.NeedsDerived | e.ReportDefined | e.ModelDefined, seq: int
    ) -> None:
        if isinstance(event, e.ReportDefined):
            self._reports[event.digest] = event.report
            digest = digest_of(event.report)
        elif isinstance(event, e.ModelDefined):
            digest = digest_of(event.model)
        else:
            self._needs[event.digest] = event.needs
            digest = digest_of(event.needs)
        if digest != event.digest:
            raise Broken(f"{event.digest} is not the digest of what it names")

    def _admitted(self, event: e.WorkerAdmitted, seq: int) -> None:
        offer = event.offer
        worker = self._workers.setdefault(offer.name, _WorkerTally(offer))
        self._gpus.get(worker.offer.gpu, set()).discard(offer.name)
        worker.offer, worker.available = offer, offer.available
        worker.present, worker.away, worker.cached = True, False, {}
        self._hosts.setdefault(offer.host, _Host())
        if offer.gpu:
            names = self._gpus.setdefault(offer.gpu, set())
            names.add(offer.name)
            sharers = [self._workers[name].offer for name in names if not self._workers[name].away]
            total = sum(self._reports[each.report].device.memory for each in sharers)
            memory = offer.gpu_memory if all(each.gpu_memory for each in sharers) else 0
            if len(sharers) > 1 and total > memory:
                raise Broken(f"worker {offer.name} was admitted, but {offer.gpu} is over-committed")

    def _worker_changed(self, event: Any, seq: int) -> None:
        worker = self._workers[event.worker]
        match event:
            case e.MemoryChanged():
                worker.available = event.available
            case e.DrainRequested():
                worker.drained = not event.undo
                worker.quarantined &= not event.undo
            case e.Quarantined():
                worker.quarantined = True
            case e.WorkerOverdue():
                self._gpus.get(worker.offer.gpu, set()).discard(event.worker)
                del self._workers[event.worker]
            case _:
                worker.present, worker.away = False, isinstance(event, e.WorkerGone)

    def _cache_changed(self, event: e.CacheChanged, seq: int) -> None:
        cached = self._workers[event.worker].cached
        for name in event.removed:
            cached.pop(name, None)
        cached.update(event.added)

    def _prefetch_ordered(self, event: e.PrefetchOrdered, seq: int) -> None:
        """The order lets a worker read a job's files, so it must be one that may run the job."""
        job, worker = self.live[event.job], self._workers[event.worker]
        if job.on or job.held:
            problem = "the job is not queued"
        elif not worker.present or worker.drained or worker.quarantined:
            problem = "it takes no work"
        elif self._missed(job.needs, worker.offer.report):
            problem = "its report does not cover the job's needs"
        else:
            return
        raise Broken(f"{event.worker} was told to fetch for job {event.job}, but {problem}")

    def _node_drained(self, event: e.NodeDrained, seq: int) -> None:
        for worker in self._workers.values():
            worker.drained |= worker.offer.node == event.node

    def _node_released(self, event: e.NodeReleased, seq: int) -> None:
        for name, worker in self._workers.items():
            if worker.offer.node == event.node and (worker.whole or worker.reserved):
                raise Broken(f"node {event.node} was released while {name} ran a job")

    def submitted(self, event: e.JobSubmitted, seq: int) -> None:
        work, live, outcome = event.work, self.live, self._outcomes.get
        if work.id in live:
            raise Broken(f"job {work.id} was submitted twice")
        if outcome(work.id):
            raise Broken(f"job {work.id} has an outcome already")
        if work.after or event.settled:
            settled = {other: outcome(other) for other in work.after if other not in live}
            if settled != dict(event.settled):
                raise Broken(f"job {work.id} misstates what became of its dependencies")
        live[work.id] = UnfinishedJob(work, seq, work.needs, held=work.hold)

    def _updated(self, event: e.JobUpdated, seq: int) -> None:
        job = self.live[event.job]
        job.work, job.needs = event.work, event.work.needs

    def _hold_changed(self, event: e.HoldChanged, seq: int) -> None:
        self.live[event.job].held = event.held

    def _negotiated(self, event: e.Negotiated, seq: int) -> None:
        self.live[event.job].needs = event.needs

    def _missed(self, needs: str, report: str) -> tuple[Miss, ...]:
        if (misses := self._misses.get((needs, report))) is None:
            misses = self._misses[needs, report] = match(self._needs[needs], self._reports[report])
        return misses

    def placed(self, placed: e.Placed, seq: int) -> None:
        if (job := self.live.get(placed.job)) is None:
            raise Broken(f"job {placed.job} was placed, but it is over or was never submitted")
        self.placements += 1
        if problem := self._objection(job, placed):
            names = ", ".join(placed.workers)
            raise Broken(f"job {placed.job} was placed on {names}, but {problem}")
        job.ticket, job.on = seq, {}
        for name in placed.workers:
            if problem := self._take(job, placed, name):
                raise Broken(f"job {placed.job} was placed on {name}, but {problem}")

    def _objection(self, job: UnfinishedJob, placed: e.Placed) -> str | None:
        work, names = job.work, placed.workers
        if job.on:
            return "an attempt at it is still running"
        if job.held:
            return "it is on hold"
        if gang := work.gang:
            models = {self._reports[self._workers[n].offer.report].device.model for n in names}
            if gang.one_model and len(models) > 1:
                return "it needs one model of device"
            if not len(names) == len(set(names)) == gang.size:
                return f"it needs {gang.size} workers"
            if gang.same_host and len({self._workers[name].offer.host for name in names}) > 1:
                return "it needs them on one host"
        elif len(names) != 1:
            return "it needs one worker"
        for other in work.after:
            outcome = self._outcomes.get(other)
            if outcome != "succeeded" and not (outcome and work.tolerates(other)):
                return f"its dependency {other} has not succeeded"
        if work.traits.runs_in_parent:
            session = self.live.get(work.session)
            is_there = session and names[0] in (session.on or ()) and placed.hold == "session"
            return None if is_there else "its session is not there"
        if (
            (route := placed.route)
            and (engine := self._needs[job.needs].engine)
            and engine.gpus > 1
        ):
            holder = self.live.get(route.engine_job)
            held = holder.on or () if holder and holder.work.code == route.engine else ()
            if names[0] not in held or len(held) != engine.gpus:
                return f"no job holds the {engine.gpus} GPUs of its engine"
        if not _may_hold(work, self._needs[job.needs], placed):
            return f"it does not reserve what it needs: it holds {placed.hold!r}"
        if placed.attempt > work.retries + 1 and not (work.service or work.terms):
            return "it has no attempts left"
        if placed.rule == "ahead" and not work.retries:
            return "it may not be retried, yet was queued ahead"
        if placed.cached:
            cached = self._workers[names[0]].cached
            if placed.cached > sum(cached.get(name, 0) for name in input_names.of_work(work)):
                return f"the worker has not reported {show_bytes(placed.cached)} of its inputs"
        return None

    def _take(self, job: UnfinishedJob, placed: e.Placed, name: str) -> str | None:
        """Add the attempt to one worker's tally, or say which rule forbids that."""
        assert job.on is not None
        if (worker := self._workers.get(name)) is None:
            return "there is no such worker"
        work, offer, hold, route = job.work, worker.offer, placed.hold, placed.route
        job.on[name] = None
        if hold == "session" and not self._needs[job.needs].kernel:
            return None  # Its session was matched, and holds the worker for it.
        misses = self._missed(job.needs, offer.report)
        if job.needs != work.needs:  # Negotiation may only add to them.
            misses += self._missed(work.needs, offer.report)
        memory, cpus, host_memory = work.memory, placed.cpus, work.host_memory
        if route:
            memory, host_memory = route.plan.memory, route.plan.host_memory
        if memory or cpus or host_memory:
            report = self._reports[offer.report]
            misses += lacking(memory, cpus, host_memory, offered_to(self._needs[job.needs], report))
        if misses:
            lacks = "; ".join(map(str, dict.fromkeys(misses)))
            return f"the worker's report does not cover its needs ({lacks})"
        if hold == "session":
            return None
        if not worker.present or worker.drained or worker.quarantined:
            return "the worker takes no work"
        if hold == "reader":
            return None
        if route and (engine := worker.engines.get(route.engine)):
            engine.users += 1
            job.on[name] = engine
            return None
        if whole := hold == "whole":
            if worker.reserved or (worker.whole and placed.rule != "ahead"):
                return "the device is over-committed: another job holds it"
            worker.whole += 1
            memory = 0
        elif memory:
            if worker.whole:
                return "the device is over-committed: another job holds it whole"
            worker.reserved += memory
            if worker.reserved > worker.available:
                sizes = f"{show_bytes(worker.reserved)} of {show_bytes(worker.available)}"
                return f"the device's memory is over-committed ({sizes})"
        host = self._hosts[offer.host]
        engine_name = route.engine if route else ""
        taken = _Taken(worker, host, whole, memory, cpus, host_memory, engine_name)
        job.on[name] = taken
        if route:
            worker.engines[route.engine] = taken
        if cpus or host_memory:
            host.cpus += cpus
            host.memory += host_memory
            if cpus and host.cpus > report.cpus:
                return f"the host's CPUs are over-committed ({host.cpus} of {report.cpus})"
            if host_memory and host.memory > report.host_memory:
                return "the host's memory is over-committed"
        return None

    def _taken(self, job_id: str, ticket: int) -> _Taken:
        job = self.live[job_id]
        taken, *others = job.on.values() if job.on else [None]
        if job.ticket != ticket or others or not taken:
            raise Broken(f"attempt {ticket} of job {job_id} is none that can be suspended")
        return taken

    def _suspend_ordered(self, event: e.SuspendOrdered, seq: int) -> None:
        taken = self._taken(event.job, event.ticket)
        report = self._reports[taken.worker.offer.report]
        taken.reserve(event.host_memory)
        if event.why in ("priority", "time_slice") and not self.live[event.job].work.preemptible:
            raise Broken(f"job {event.job} was suspended for another, but is not preemptible")
        if not report.suspends:
            raise Broken(f"job {event.job} was suspended by a worker that does not offer that")
        if event.host_memory and taken.host.memory > report.host_memory:
            raise Broken(f"job {event.job} was suspended, but the host's memory is over-committed")

    def _suspended(self, event: e.AttemptSuspended, seq: int) -> None:
        taken = self._taken(event.job, event.ticket)
        if event.size > taken.moved or taken.is_suspended:
            raise Broken(f"job {event.job} was suspended into host memory that was not reserved")
        taken.reserve(event.size)
        taken.count(-1)
        taken.is_suspended = True

    def _resume_ordered(self, event: e.ResumeOrdered, seq: int) -> None:
        worker = (taken := self._taken(event.job, event.ticket)).worker
        if not taken.is_suspended:
            raise Broken(f"job {event.job} was resumed, but is not suspended")
        is_taken = (taken.whole or taken.memory) and (
            worker.whole or (taken.whole and worker.reserved)
        )
        taken.count(1)
        taken.is_suspended = False
        if is_taken or (taken.memory and worker.reserved > worker.available):
            raise Broken(f"job {event.job} was resumed, but its device is over-committed")
        if taken.cpus and taken.host.cpus > self._reports[worker.offer.report].cpus:
            raise Broken(f"job {event.job} was resumed, but the host's CPUs are over-committed")

    def _suspension_over(self, event: e.SuspendDeclined | e.AttemptResumed, seq: int) -> None:
        self._taken(event.job, event.ticket).reserve(0)

    def _ended(self, event: e.AttemptEnded | e.AttemptLost | e.InputRead, seq: int) -> None:
        self.end(event.job, event.ticket, getattr(event, "worker", ""))

    def end(self, job_id: str, ticket: int, name: str) -> None:
        job = self.live[job_id]
        if not job.on or job.ticket != ticket:
            raise Broken(f"attempt {ticket} of job {job_id} is not running")
        if taken := job.on.pop(name) if name else job.on.popitem()[1]:
            taken.users -= 1
            if not taken.users:
                taken.count(taken.is_suspended - 1)
                taken.host.memory -= taken.host_memory + taken.moved
                if taken.engine:
                    del taken.worker.engines[taken.engine]

    def finished(self, event: e.JobFinished) -> UnfinishedJob:
        if (job := self.live.pop(event.job, None)) is None:
            why = "has an outcome already" if self._outcomes.get(event.job) else "does not exist"
            raise Broken(f"job {event.job} {why}")
        if job.on:
            raise Broken(f"job {event.job} was given an outcome while an attempt at it runs")
        self._outcomes.add(event.job, event.outcome.state)
        return job
