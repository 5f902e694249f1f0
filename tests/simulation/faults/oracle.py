"""Holds every frame, event and start to the guarantees.

It asks the core nothing. It knows what the simulated users and workers did, and it reads the log
through a connection of its own, which cannot see the coordinator's open transaction.
"""

from collections import Counter, defaultdict, deque

import msgspec
from msgspec.structs import replace

from moorage.audit.checks.verification import verify
from moorage.store import event_log
from moorage.store.postgres.pipeline import Pipeline
from moorage.store.postgres.reader import PostgresReader
from moorage.store.sqlite.database import open_for_reading
from moorage_protocol.model import events as e
from moorage_protocol.model.id_ranges import ids_of
from moorage_protocol.model.ranges import JobsPlaced, Range
from moorage_protocol.model.work import SHUT_DOWN, STEPS
from moorage_protocol.wire import frames
from moorage_protocol.wire import messages as m
from tests.simulation.faults.expiries import Expiries
from tests.simulation.faults.guarantees import (
    FAIL_CLOSED,
    INVISIBLE,
    LOG_FIRST,
    ONE_OUTCOME,
    PROOF,
    REASON,
    SESSIONS,
    require,
)
from tests.simulation.faults.placements import Placements
from tests.simulation.faults.record import Record
from tests.simulation.faults.values import unpacked

_inbound = msgspec.msgpack.Decoder(list[m.FromWorker | m.FromClient]).decode
_outbound = msgspec.msgpack.Decoder(list[m.ToWorker | m.ToClient]).decode
_EMPTY = len(frames.pack(frames.Header(0, 0, 0), []))


class Oracle:
    make_placements = Placements

    def __init__(self, world):
        self._world, self._specs = world, world.specs
        self.record, self.head = Record(), event_log.Head()
        self._placements = self.make_placements(world, self.record)
        self.waits_for_ever = self._placements.waits_for_ever
        self.expiries = Expiries(world, self.record)
        self.cancelled, self._not_taken = set(), set()
        self._db = None
        self._unacknowledged = defaultdict(deque)
        self._acknowledged, self._heard, self._started_at = {}, {}, 0
        self._names = {}
        self._endings, self._shut_down = {}, defaultdict(set)
        self._begun, self._starts = set(), defaultdict(set)
        self._crashes, self._in_range = Counter(), set()

    def close(self):
        if self._db:
            self._db.close()

    # The log

    def coordinator_started(self):
        world = self._world
        self._db = self._db or (
            PostgresReader(Pipeline(world.store, 60))
            if world.store
            else open_for_reading(world.home.log)
        )
        self._started_at = self._world.clock.now
        self._read_log()

    def note(self, event):
        if check := _CHECKS.get(type(event)):
            check(self, event)

    def _read_log(self):
        record, tally = self.record, self._world.tally
        if event_log.recorded_end(self._db)[0] == self.head.seq:
            return
        for batch, self.head in event_log.read_stored(self._db, self.head):  # noqa: B020
            for seq, entry in batch.numbered():
                if isinstance(entry, Range):
                    tally["ranges", type(entry).__name__] += 1
                if isinstance(entry, JobsPlaced):
                    self._in_range.update(range(seq, seq + entry.count))
            for event in batch.expanded().events:
                if self._world.trace:
                    self._world.trace(f"{self._world.clock.now:6} ms {record.seq + 1:4} {event}")
                tally["events", type(event).__name__] += 1
                self.note(event)
                record.apply(event)
            self._placements.check_waits()

    def _submitted(self, event):
        job = event.work.id
        require(job not in self.record.submitted, INVISIBLE, "{} is taken twice", job)

    def _postponed(self, event):
        waiting = (self._specs[job].work for job in self.record.waiting)
        if any(work.kind == "call" and event.job in work.after for work in waiting):
            self._world.tally["sessions", "a call waits for a job with postponed dependents"] += 1

    def _placed(self, event):
        self._world.tally["placements", event.rule] += 1
        self._placements.check(event)

    def _ended(self, event):
        self._world.tally["endings", event.ending.status] += 1
        name = getattr(event, "worker", "") or self.record.placements[event.ticket].workers[0]
        genuine = self._endings.get((event.ticket, name)) == replace(event.ending, printed="")
        require(genuine, ONE_OUTCOME, "{} never reported {}", name, event)
        require(self.record.is_open(event.ticket, name), ONE_OUTCOME, "{} is stale", event)
        self._note_cut(event)
        if event.ending.detail == SHUT_DOWN:
            self._shut_down[event.job].add(event.ticket)
        self._crashes[event.job] += event.ending.status == "crashed"

    def _note_cut(self, event):
        if event.ticket in self._in_range and (status := event.ending.status) != "succeeded":
            how = "cancelled" if event.job in self.record.cancelling else status
            self._world.tally["ranges", f"cut: {how}"] += 1

    def _lost(self, event):
        self._note_cut(event)
        work, record = self._specs[event.job].work, self.record
        name = event.worker or record.placements[event.ticket].workers[0]
        if work.kind == "call" or (work.gang and (event.ticket, name) not in self._begun):
            return  # It may go with its session, or with its first rank.
        identity = b"w:" + record.offers[name].incarnation.encode()
        lost = name in record.away or self._world.workers[name].identity != identity
        require(lost, INVISIBLE, "{}, whose worker is neither gone nor replaced", event)

    def _admitted(self, event):
        offer = event.offer
        self._names[b"w:" + offer.incarnation.encode()] = offer.name

    def _gone(self, event):
        world, offer = self._world, self.record.offers[event.worker]
        process = world.network.peers.get(identity := b"w:" + offer.incarnation.encode())
        silence = world.clock.now - max(self._heard.get(identity, 0), self._started_at)
        true = {
            "silent": silence >= world.terms.lease * 1000,
            "died": not process,
            "left": not process or process.leaving,
        }
        require(true[event.why], INVISIBLE, "{} is untrue", event)

    def _stop_ordered(self, event):
        work = self._specs[event.job].work
        if event.room_for:
            self._world.tally["placements", "preemption"] += 1
            yields = work.preemptible and work.priority < self._specs[event.room_for].work.priority
            require(yields, FAIL_CLOSED, "{} may not preempt {}", event.room_for, event.job)
        elif not (work.gang or work.terms or work.session or work.service):
            require(event.job in self.cancelled, INVISIBLE, "nobody asked for {}", event)

    def _suspend_ordered(self, event):
        self._world.tally["suspensions", event.why] += 1
        self._placements.check_suspension(event)

    def _step(self, event):
        last = self.record.last_step.get(event.job, "")
        require(last < event.call, SESSIONS, "{} is a step after {}", event.call, last)

    def _finished(self, event):
        record, job, outcome = self.record, event.job, event.outcome
        work, ending = self._specs[job].work, outcome.ending
        self.expiries.finished(event)
        self._world.tally["outcomes", f"{'gang' if work.gang else work.kind} {outcome.state}"] += 1
        require(job not in record.outcomes, ONE_OUTCOME, "{} has a second outcome", job)
        require(not record.workers_of(job), ONE_OUTCOME, "{} finishes while it runs", job)
        if work.session and not (ending and ending.status in STEPS):
            require(job not in record.states, SESSIONS, "{} is a step, yet {}", job, outcome)
        if outcome.state == "refused":
            self._placements.check_refusal(job, outcome)
        elif outcome.state == "cancelled":
            require(job in self.cancelled, ONE_OUTCOME, "nobody cancelled {}", job)
        elif other := outcome.dependency:
            failed = other in work.after and record.outcomes[other].state != "succeeded"
            require(failed or other == work.session, ONE_OUTCOME, "{} blames {}", job, other)
        elif work.terms:
            fragile = work.terms.recovery == "none" or job not in record.states
            require(outcome.state == "succeeded" or fragile, SESSIONS, "{} is lost", job)
        elif outcome.state == "succeeded":
            ticket = record.last_ticket[job]
            ranks = [self._endings.get((ticket, n)) for n in record.placements[ticket].workers]
            ranks = ranks[:1] if work.gang and work.gang.one_process else ranks
            earned = ranks[0] == replace(ending, printed="")
            earned &= all(r and r.status == "succeeded" for r in ranks)
            require(earned, ONE_OUTCOME, "{} succeeds, but its workers reported {}", job, ranks)
        elif ending.status in ("crashed", "lost"):
            tries = sum(placed.job == job for placed in record.placements.values())
            spent = tries > work.retries or outcome.crashes
            require(spent, ONE_OUTCOME, "{} fails with retries left", job)

    # The wire

    def peer_sends(self, identity, frame):
        if len(frame) > _EMPTY:
            header, body = frames.unpack(frame)
            if header.number:
                sent = header.number, _inbound(body)
                self._unacknowledged[identity, header.connection].append(sent)

    def coordinator_sends(self, outgoing):
        self._read_log()
        for identity, frame in outgoing:
            header, body = frames.unpack(frame)
            if header.kind != frames.Kind.DATA:
                continue
            require(header.seq <= self.head.seq, LOG_FIRST, "a frame names an unwritten event")
            if self._acknowledged.get(identity) != (now := (header.connection, header.ack)):
                self._acknowledged[identity], self._heard[identity] = now, self._world.clock.now
            messages = _outbound(body) if len(frame) > _EMPTY else ()
            for message in messages:
                if isinstance(message, m.Finished) and not message.outcome:
                    self._check_not_taken(message)
            sent = self._unacknowledged.get((identity, header.connection))
            while sent and sent[0][0] <= header.ack:
                for message in sent.popleft()[1]:
                    logged = self._is_logged(identity, message)
                    require(logged, LOG_FIRST, "acknowledged before its commit: {}", message)
            for message in messages:
                logged = self._is_logged(identity, message)
                require(logged, LOG_FIRST, "{} is sent before its commit", type(message))

    def _check_not_taken(self, finished):
        work, missing = self._specs[finished.job].work, self._not_taken | self.expiries.gone
        is_due = self._world.coordinator.shortage or {work.id, work.session, *work.after} & missing
        require(is_due, INVISIBLE, "{} is forgotten: {}", work.id, finished.problem)
        self._world.tally["outcomes", "not taken"] += work.id not in self._not_taken
        self._not_taken.add(work.id)

    def _is_logged(self, identity, message):
        record, name = self.record, self._names.get(identity)
        match message:
            case m.Submit():
                return message.work.id in record.submitted or message.work.id in self._not_taken
            case m.SubmitRange() | m.EndedRange() | m.DispatchRange():
                return all(self._is_logged(identity, each) for each in message.each())
            case m.FinishedRange(first, results):
                outcomes = map(record.outcomes.get, ids_of(first, len(results)))
                return all(outcome and outcome.state == "succeeded" for outcome in outcomes)
            case m.Ended():
                return not record.is_open(message.ticket, name)
            case m.Dispatch():
                placed = record.placements.get(message.ticket)
                return placed and placed.job == message.work.id and name in placed.workers
            case m.Finished(job, outcome) if outcome:
                own, session = record.outcomes.get(job), self._specs[job].work.session
                if own and session and own.dependency == session:  # It fails as its session did.
                    return outcome in (own, record.outcomes.get(session))
                return outcome == own
            case m.Stop(ticket):
                return ticket in record.stopped or not record.is_open(ticket, name)
            case m.Suspend() | m.Resume():
                return message.order <= record.seq
            case m.Cancel(jobs):
                live = (job for job in jobs if job in record.submitted)
                return all(job in record.cancelling or job in record.outcomes for job in live)
        return True

    # The workers

    def worker_is_told(self, worker, order):
        record, machine, spec = self.record, worker.machine, self._specs[order.work.id]
        require(machine.covers(spec.needs), FAIL_CLOSED, "{} is told to run {}", machine, spec)
        if not isinstance(order.text, m.Generating):
            require(order.data == spec.data, INVISIBLE, "{} has lost its input", order.work.id)
        if spec.work.kind != "command":
            given = [(each.job, each.result, bool(each.data)) for each in order.dependencies]
            results = [(job, record.outcomes[job].ending.payload, True) for job in spec.work.after]
            require(given == results, INVISIBLE, "{} is given {}", order.work.id, given)
        if rank := order.rank:
            own = record.placements[order.ticket].workers[rank.index] == machine.name
            meets = not rank.index or order.work.gang.one_process or rank.port
            require(own and meets, FAIL_CLOSED, "{} is given {}", machine.name, rank)

    def worker_starts(self, worker, order):
        work, key = order.work, (order.ticket, worker.machine.name)
        require(key not in self._begun, INVISIBLE, "attempt {} starts twice on {}", *key)
        self._begun.add(key)
        self._starts[work.id].add(order.ticket)
        starts, most = len(self._starts[work.id]), work.retries + 1
        if work.kind in ("call", "turn") and work.retries:  # Only its crashes count.
            starts = self._crashes[work.id] + self.record.is_open(*key)
        if not work.starts_once:
            most += self.record.preemptions.get(work.id, 0)
            most += len(self._shut_down[work.id]) * work.preemptible
        require(work.service or starts <= most, ONE_OUTCOME, "{} starts {} times", work.id, starts)

    def worker_ends(self, worker, ticket, ending):
        key = ticket, worker.machine.name
        self._endings.setdefault(key, ending)
        self._world.tally["endings", "fenced off"] += not self.record.is_open(*key)

    def worker_refused(self, worker, reason):
        replaced = self._world.workers[worker.machine.name] is not worker
        require(replaced, INVISIBLE, "{} is refused: {}", worker.machine.name, reason)

    def payload_is_missing(self, worker, order):
        needed = self.record.is_open(order.ticket, worker.machine.name)
        require(not needed, SESSIONS, "the checkpoint for {} is gone", order.work.id)

    # The clients

    def client_learns(self, watcher, finished):
        job, work, outcome = watcher.id, watcher.spec.work, finished.outcome
        if not outcome:
            return
        require(not watcher.finished, ONE_OUTCOME, "{} finishes twice", job)
        explained = finished.explanation or finished.problem
        plain = outcome.state in ("succeeded", "cancelled")
        require(plain or explained, REASON, "{} ends without a reason", job)
        if not (outcome.ending and outcome.ending.payload) or job in self.expiries.gone:
            return
        require(finished.data, INVISIBLE, "the result of {} is gone", job)
        self._world.files.check(outcome.ending.payload, finished.data)
        value, *reply = unpacked(finished.data)
        if work.session and finished.outcome == self.record.outcomes[job]:
            right = self.record.states.get(job)
            require(value == right, SESSIONS, "{} gives {}, and the steps {}", job, value, right)
        # A stream is in memory at both ends, so only losing both may change its course.
        one_run = len(self._starts[job]) == 1
        if reply and (one_run or self.record.submitted[job][1] == self.record.epoch):
            for text in map("".join, watcher.streams):
                self._world.tally["sessions", "tokens streamed"] += len(text)
                require(reply[0].startswith(text.encode()), INVISIBLE, "{} strays", job)

    def client_reads(self, job, answer):
        if answer.problem:
            require(job in self.expiries.gone, INVISIBLE, "{}", answer.problem)
            return
        ticket = self.record.last_ticket[job]
        text = b"".join(chunk.data for chunk in answer.output.chunks if chunk.ticket == ticket)
        printed = b"attempt %d" % ticket * self._specs[job].prints
        require(text == printed, INVISIBLE, "{} printed {}", job, text)

    def client_is_told_why(self, job, answer):
        if not (found := answer.explanation) and job in self._not_taken:
            return
        require(found, REASON, "no explanation: {}", answer.problem)
        suspension = found.job.suspension
        if found.job.state in ("queued", "blocked") or (
            suspension and suspension.stage == "suspended"
        ):
            self._world.tally["outcomes", "a wait explained"] += 1
            require(found.reasons, REASON, "{}, and no more is said", found.summary)

    def check_the_end(self):
        world, record = self._world, self.record
        taken = (
            job for job in self._specs if job in record.submitted or job not in self._not_taken
        )
        unfinished = [job for job in taken if job not in record.outcomes]
        require(not unfinished, REASON, "the faults have stopped, but {} never end", unfinished)
        require(world.is_settled, INVISIBLE, "a worker or a client still waits for an answer")
        for name, worker in world.workers.items():
            known = record.engines[name] == worker.engines
            require(known, INVISIBLE, "the log is wrong about the cache of {}", name)
        found = verify(world.home.path)
        require(found.ok and found.head == self.head.hash, PROOF, "{}", found.problem)


_CHECKS = {
    e.JobSubmitted: Oracle._submitted,
    e.DependentsPostponed: Oracle._postponed,
    e.Placed: Oracle._placed,
    e.AttemptEnded: Oracle._ended,
    e.InputRead: Oracle._ended,
    e.AttemptLost: Oracle._lost,
    e.WorkerAdmitted: Oracle._admitted,
    e.WorkerGone: Oracle._gone,
    e.StopOrdered: Oracle._stop_ordered,
    e.SuspendOrdered: Oracle._suspend_ordered,
    e.ResumeOrdered: lambda oracle, event: oracle._placements.check_resume(event.ticket),
    e.StepTaken: Oracle._step,
    e.JobFinished: Oracle._finished,
    e.PayloadsExpired: lambda oracle, event: oracle.expiries.expired(event),
}
