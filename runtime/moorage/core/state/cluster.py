"""The state with its indexes, and the phases that a job goes through. Only `apply` changes it."""

import bisect
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from moorage.core.state import gang_ranks
from moorage.core.state.buckets import Queue
from moorage.core.state.caches import Caches
from moorage.core.state.definitions import DefinitionIndex
from moorage.core.state.dependents import Dependents
from moorage.core.state.gates import Gates
from moorage.core.state.records import (
    Inconsistent,
    Job,
    State,
    TenantUsage,
    Worker,
)
from moorage.core.state.reservations import Reservations
from moorage.core.state.sessions import SessionIndex
from moorage.core.state.suspensions import Suspensions
from moorage.core.state.tenant_usage import Accounts
from moorage.core.state.worker_index import Fleet, WorkerClass
from moorage_protocol.model.ranges import AttemptsSucceeded
from moorage_protocol.model.work import RETURNED, WAITING, Ending, Phase

NEXT_PHASES: dict[Phase, tuple[Phase | None, ...]] = {  # None: finished.
    "blocked": ("queued", "held", None),
    "held": ("queued", None),
    "queued": ("running", "held", "parked", None),
    "running": ("settling",),
    "settling": ("queued", "held", "backoff", "parked", None),
    "parked": ("queued", None),
    "backoff": ("queued", "held", None),
}


class Cluster:
    """A `State`, with indexes that can be derived from it at any time."""

    def __init__(self, state: State | None = None) -> None:
        self.state = state = state or State()
        self.definitions = DefinitionIndex(state)
        self.fleet = Fleet()
        self.known_cache: Fleet | None = None
        self.queue = Queue(state)
        self.accounts = Accounts(state, self.queue)
        self.reservations = Reservations(state, self.fleet, self.queue, self.accounts)
        self.wanted: dict[str, int] = {}
        """How many unfinished jobs have each class of needs."""
        self.granted: dict[str, list[WorkerClass]] = {}
        """The policy's cache, by needs. Emptied whenever a class or a verdict comes or goes."""
        self.saving: dict[str, tuple[tuple[int, int], Job | None]] = {}
        """The policy's cache, by tenant, of what holds at one event and time."""
        self.leaving = -1, Counter[str]()
        """The policy's cache of what tenants are giving up, after one event."""
        self.to_review: dict[str, None] = {}
        self.engine_jobs: dict[str, Job] = {}
        """By engine: the unfinished job that holds its GPUs, if those are several."""
        self.backoffs: list[tuple[int, str]] = []
        self.ended: tuple[AttemptsSucceeded, list[Job]] | None = None
        """The latest fact, if it is such a range, with its jobs. Until they have finished."""
        self.sessions = SessionIndex(state)
        self.gates = Gates(state)
        self.dependents = Dependents(state, self.sessions)
        for worker in state.workers.values():
            self.fleet.add(worker, state.reports[worker.offer.report])
        for job in state.jobs.values():
            self._restore(job)
        self.caches = Caches(state, self.queue)
        self.fleet.review_cache = self.caches.review

    @property
    def known(self) -> Fleet:
        """The absent workers too. It tells what there is, and not what that holds."""
        state = self.state
        if state.absent and not self.known_cache:
            self.known_cache = Fleet()
            offers = [each.offer for each in state.workers.values()]
            for offer in offers + [each.offer for each in state.absent.values()]:
                self.known_cache.add(
                    Worker(offer, "away", offer.available), state.reports[offer.report]
                )
        return self.known_cache or self.fleet

    def running(self, job_id: str, ticket: int, worker: str) -> Job | None:
        """The job, if that is its current attempt. A report on any other attempt is fenced off."""
        load = self.fleet.loads.get(worker)
        job = (load.jobs.get(ticket) or load.suspended.get(ticket)) if load else None
        return job if job and job.work.id == job_id else None

    def review_waiting(self, jobs: Iterable[Job] | None = None) -> None:
        """Work that was accepted may no longer be able to run anywhere."""
        for job in self.state.jobs.values() if jobs is None else jobs:
            if job.phase in WAITING and not job.work.wait and not job.work.traits.runs_in_parent:
                job.to_review, self.to_review[job.work.id] = True, None

    def holder_of(self, credential: str) -> Job | None:
        """The job that it stands for, while its attempt runs."""
        job_id, ticket = self.state.credentials.get(credential, ("", 0))
        job = self.state.jobs.get(job_id)
        return job if job and job.phase == "running" and job.attempts[-1].ticket == ticket else None

    def index(self, job: Job) -> None:
        self.state.jobs[job.work.id] = job
        self.wanted[job.work.needs] = self.wanted.get(job.work.needs, 0) + 1
        if job.waiting_for:
            self.dependents.add(job)
        if job.work.kind == "engine":
            self.engine_jobs[job.work.code] = job

    def _restore(self, job: Job) -> None:
        """Index a job of a snapshot, whose accounts already count it."""
        self.index(job)
        if job.is_early:
            self.gates.set_early(job, True)
        self.gates.note(job)
        if job.to_review:
            self.to_review[job.work.id] = None
        if job.session or job.work.session:
            self.sessions.enter(job)
        if job.phase == "queued" and not job.work.traits.runs_in_parent:
            self.queue.add(job)
            for made in job.reservations:
                self.reservations.index(job, made)
        elif job.phase == "running":
            attempt = job.attempts[-1]
            for name in gang_ranks.running(attempt):
                self.fleet.hold(self.fleet.loads[name], job, attempt)
        elif job.phase == "backoff":
            bisect.insort(self.backoffs, (job.until, job.work.id))

    def enter(self, job: Job, account: TenantUsage) -> None:
        """Index a job that has just joined those that wait."""
        work = job.work
        if job.session or work.session:
            self.sessions.enter(job)
        if job.phase == "queued":
            account.waiting += 1
            if not work.traits.runs_in_parent:
                if work.tenant not in self.queue.tenants:
                    self.accounts.join_queue(work.tenant, account)
                self.queue.join(job)
        elif job.phase in ("blocked", "held"):
            account.waiting += 1
        elif job.phase == "backoff":
            bisect.insort(self.backoffs, (job.until, work.id))
        if account.limited:
            self.queue.wake(work.tenant)

    def leave(self, job: Job, phase: Phase | None) -> TenantUsage:
        """Take a job out of the indexes of a phase in which it does not run."""
        work, old = job.work, job.phase
        if phase not in NEXT_PHASES[old]:
            raise Inconsistent(f"job {work.id} is {old}, so cannot be {phase or 'over'}")
        if job.session or work.session:
            self.sessions.leave(job)
        account = self.state.accounts[work.tenant]
        if old == "queued":
            account.waiting -= 1
            if not work.traits.runs_in_parent:
                self.queue.remove(job)
                if job.has_large_inputs:
                    self.caches.end_order(job)
                if job.reservations:
                    self.reservations.withdraw(job)
        elif old in ("blocked", "held"):
            account.waiting -= 1
        elif old == "backoff":
            self.backoffs.remove((job.until, work.id))
        if account.limited:
            self.queue.wake(work.tenant)
        return account

    def set_phase(self, job: Job, phase: Phase) -> None:
        account = self.leave(job, phase)
        job.phase = phase
        self.enter(job, account)
        self.gates.note(job)

    def current(self, job_id: str, ticket: int) -> Job:
        job = self.state.jobs[job_id]
        if job.phase != "running" or job.attempts[-1].ticket != ticket:
            raise Inconsistent(f"attempt {ticket} of job {job_id} is not running")
        return job

    @contextlib.contextmanager
    def recounting(self, job: Job) -> Iterator[Suspensions]:
        """Around any change that bears on a suspension of its attempt."""
        attempt, fleet, accounts = job.attempts[-1], self.fleet, self.accounts
        load = fleet.loads[attempt.placed.workers[0]]
        if fleet.release(load, job, attempt):
            accounts.end(job, attempt, RETURNED)
        accounts.count_claim(job, -bool(attempt.suspension and attempt.suspension.claims))
        attempt.suspensions = attempt.suspensions or Suspensions()
        yield attempt.suspensions
        if current := attempt.suspension:
            current.claims &= attempt.should_resume
            accounts.count_claim(job, current.claims)
        if fleet.hold(load, job, attempt):
            accounts.begin(self.state.accounts[job.work.tenant], job, attempt)
        if job.session:
            self.sessions.touch(job.work.id)

    def end_attempt(self, job: Job, ending: Ending, worker: str = "") -> None:
        attempt, work = job.attempts[-1], job.work
        load = self.fleet.loads[worker or attempt.placed.workers[0]]
        counts = self.fleet.release(load, job, attempt)
        if (node := self.state.nodes.get(load.worker.offer.node)) and ending.status != "parked":
            node.active = self.state.time
            self.state.pools[node.pool].failures *= ending.status != "succeeded"
        if gang := work.gang:
            attempt.ranks = (attempt.ranks or {}) | {worker: ending}
            if len(attempt.ranks) < gang.size:
                return
            ending = gang_ranks.ending_of(gang, attempt)
        if in_session := job.session or work.session:
            self.sessions.leave(job)
        job.phase = "settling"
        if in_session:
            self.sessions.enter(job)
        if counts:
            self.accounts.end(job, attempt, ending)
        if attempt.suspensions:
            attempt.suspensions.ended = self.state.time
        if attempt.suspensions and (current := attempt.suspension):
            self.accounts.count_claim(job, -current.claims)
            attempt.suspensions.ms = attempt.suspensions.ms_until(self.state.time)
            current.until = current.until or (current.since and self.state.time)
        if ending.status == "returned":
            job.attempts.pop()
        else:
            attempt.ending = ending
        if job.session:
            self.sessions.generation_ended(job, ending)
