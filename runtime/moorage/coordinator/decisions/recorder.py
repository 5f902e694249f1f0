"""Every fact is recorded here, and what follows from it is carried out, in the order of the log."""

import logging
from collections.abc import Collection

from moorage.coordinator.decisions.orders import Orders
from moorage.coordinator.decisions.output import OutputHandler
from moorage.coordinator.decisions.secrets import SecretHandler
from moorage.coordinator.decisions.session_holds import SessionHolds
from moorage.coordinator.decisions.watchers import Watchers
from moorage.coordinator.peers.connections import Connections
from moorage.coordinator.peers.token_streams import TokenStreams
from moorage.coordinator.upkeep import engine_jobs, retention
from moorage.coordinator.upkeep.kept_inputs import KeptInputs
from moorage.coordinator.upkeep.storage_use import StorageUse
from moorage.core.state.records import Job
from moorage.store.ledger import Decided, Ledger
from moorage.store.tables.finished_records import FinishedJob, FinishedRange
from moorage_protocol.model import events as e
from moorage_protocol.model import ranges as r
from moorage_protocol.payloads.payload_store import is_file
from moorage_protocol.sealing import Opener
from moorage_protocol.wire import messages as m

log = logging.getLogger("moorage")


class Recorder:
    def __init__(self, ledger: Ledger, connections: Connections, opener: Opener) -> None:
        self.ledger, self.connections = ledger, connections
        self._jobs = ledger.cluster.state.jobs
        self.streams = TokenStreams(connections)
        self.holds = SessionHolds(ledger)
        self.storage = StorageUse(ledger)
        self.kept_inputs = KeptInputs(ledger)
        self.output = OutputHandler(ledger, self.storage)
        self.secrets = SecretHandler(ledger, opener)
        self.orders = Orders(ledger, connections, self.streams, self.holds, self.secrets)
        self.watchers = Watchers(ledger, connections)
        self.are_engine_jobs_due = True

    def record(self, fact: e.Event, data: bytes | None = None) -> None:
        self.carry_out(self.ledger.record(fact, data))

    def record_output(self) -> None:
        for fact in self.output.closed():
            self.record(fact)

    def record_engine_jobs(self) -> None:
        if self.are_engine_jobs_due:
            for fact, data in engine_jobs.due(self.ledger.cluster):
                self.record(fact, data)
            self.are_engine_jobs_due = False

    def _running(self, job_id: str, ticket: int) -> Job | None:
        """A later decision may have ended the attempt, and then there is nobody to tell."""
        job = self._jobs.get(job_id)
        return job if job and job.phase == "running" and job.attempts[-1].ticket == ticket else None

    def carry_out(self, decided: Decided) -> None:
        after = decided.first
        for decision in decided.decisions:
            seq, after = after, after + decision.count
            match decision:
                case e.JobFinished():
                    self._finished(*decided.finished[decision.job])
                case e.Placed() if job := self._running(decision.job, seq):
                    if job.session or job.text:
                        # The fact that placed it may have brought a checkpoint that it must fetch.
                        self.holds.keep_checkpoint(self._jobs.get(job.work.session, job))
                    for name in reversed(decision.workers):
                        self.orders.dispatch(job, name)
                case r.JobsPlaced():
                    self.orders.dispatch_range(decision, seq)
                case r.JobsSucceeded() if decided.succeeded:
                    self._succeeded(decided.succeeded)
                case e.StepTaken() if parent := self._jobs.get(decision.job):
                    self.holds.keep_step(parent, decided.finished[decision.call][0].job)
                case e.ParkOrdered() if job := self._running(decision.job, decision.ticket):
                    self.orders.to_ranks(job, self.holds.park_order(job))
                case e.StopOrdered() if job := self._running(decision.job, decision.ticket):
                    self.orders.to_ranks(job, m.Stop(decision.ticket))
                case e.SuspendOrdered() | e.ResumeOrdered():
                    if job := self._running(decision.job, decision.ticket):
                        self.orders.tell_of_suspension(job)
                case e.AttemptLost():
                    self.output.note_end(decision.job, decision.ticket)
                    if job := self._running(decision.job, decision.ticket):
                        self.orders.release_holders(job, decision.worker)
                case e.Queued() if job := self._jobs.get(decision.job):
                    self.are_engine_jobs_due |= engine_jobs.concerns(job)
                case e.Quarantined():
                    log.warning("worker %s is quarantined: %s", decision.worker, decision.reason)
                case e.PoolBackedOff():
                    log.warning("the pool %s backs off: %s", decision.pool, decision.problem)
                case e.NodeOrdered():
                    log.info("ordered the node %s", decision.node)
                case e.NodeDrained():
                    log.info("giving back the node %s: %s", decision.node, decision.why)
                case e.WorkerRejected():
                    log.warning("rejected a worker: %s", decision.reason)
        if self.ledger.cluster.caches.changed:
            self.orders.tell_of_prefetches()

    def _succeeded(self, entry: FinishedRange) -> None:
        self.ledger.unfetched.ranges.add(entry)
        if parent := self._jobs.get(entry.first.work.session):
            self.holds.keep_steps(parent, entry)
        self.watchers.tell_of_range(entry)

    def _finished(self, entry: FinishedJob, dependents: Collection[str]) -> None:
        ledger, work, ending = self.ledger, entry.job.work, entry.outcome.ending
        ref = ending.payload if ending and work.gang else None
        if ref and (data := ledger.payload_refs.get(work.id, ref)):
            ledger.inline.add(entry.seq, data)
        if is_file(work.input):
            self.kept_inputs.add(entry)
        retention.hand_over(ledger, entry, dependents)
        if peers := self.watchers.of.pop(work.id, None):
            self.watchers.tell(peers, entry)
        if entry.job.text:
            self.streams.end(work.id)
        self.are_engine_jobs_due |= engine_jobs.concerns(entry.job)
        self.holds.libraries.pop(work.id, None)
