"""Workers' messages become facts."""

import functools
import logging
import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.guests import is_guests
from moorage.coordinator.handlers import sessions, suspensions
from moorage.coordinator.handlers.builds import Builds
from moorage.coordinator.handlers.purges import Purges
from moorage.coordinator.handlers.relays import Relays
from moorage.coordinator.handlers.submitters import Submitters
from moorage.coordinator.handlers.validate import payload_problem, reading_problem
from moorage.coordinator.job_files import outputs_in
from moorage.coordinator.payload_access import has_sent
from moorage.coordinator.peers.activities import Activities
from moorage.coordinator.peers.connections import Peer
from moorage.core.state import gang_ranks
from moorage.core.state.apply.ranges import succeeding
from moorage.core.state.records import Job
from moorage.store import listings
from moorage_protocol import limits
from moorage_protocol.capabilities.kernel_program import Target, target_of
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.errors import InvalidValue
from moorage_protocol.model import events as e
from moorage_protocol.model.columns import Payloads, Refs, Successes
from moorage_protocol.model.id_ranges import id_at
from moorage_protocol.model.ranges import AttemptsSucceeded
from moorage_protocol.model.size_checks import check_size
from moorage_protocol.model.work import Ending, Ref
from moorage_protocol.record import digest_of
from moorage_protocol.wire import messages as m

log = logging.getLogger("moorage")

_RETURN_SHARE = 0.25
"""After a start, nobody is lost until no worker has come back for this share of a lease."""


@functools.lru_cache(maxsize=32)
def _checked_digest(report: Report) -> str:
    """This is half of a hello's cost, and a whole fleet sends the same few reports at once."""
    check_size("its report", report, limits.REPORT)
    try:  # Clients are sent this, and one that cannot read it gives up.
        msgspec.convert(msgspec.to_builtins(target_of(report.device)), Target)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"its report describes no real device: {error}") from None
    return digest_of(report)


class WorkerHandler:
    def __init__(self, recorder: Recorder, is_dead: Callable[[e.Offer], bool], now: float) -> None:
        self._recorder, self._record, self._orders = recorder, recorder.record, recorder.orders
        self._ledger, self._cluster = recorder.ledger, recorder.ledger.cluster
        self._connections, self._holds = recorder.connections, recorder.holds
        self._is_dead = is_dead
        self.activities, self.purges = Activities(self._cluster), Purges(recorder)
        self.submitters, self.builds = Submitters(recorder), Builds(recorder)
        self.relays = Relays(recorder, self.submitters)
        workers = self._cluster.state.workers
        self._heard = dict.fromkeys(workers, now)
        self._local = {name: None for name, w in workers.items() if not w.offer.key}
        """All that came without a key, and some that have gone. Only these can be seen to die."""
        self._returned_at = -math.inf
        self.admitted: set[str] = set()

    def hello(self, peer: Peer, hello: m.WorkerHello, welcome: m.Welcome) -> None:
        offer, state = hello.offer, self._cluster.state
        digest = _checked_digest(hello.report)
        if not offer.name:  # In an event, that stands for the job's only worker.
            raise InvalidValue("a worker needs a name")
        if offer.incarnation != peer.incarnation or offer.report != digest:
            self.unreadable(peer, "its offer does not match its identity or its report")
            return
        report, key = hello.report, peer.key.name if peer.key else ""
        available = min(offer.available, report.device.memory)
        offer = replace(offer, key=key, available=available)
        holder = state.workers.get(offer.name)
        if holder and holder.offer.incarnation > offer.incarnation and not hello.log:
            # It has never joined, so it may be the newer one, on a clock that was set back.
            self._bury_if_dead(offer.name)
            if holder.phase != "away" and holder.offer.key == offer.key:
                self._connections.ignore(peer)
                return
        if holder and holder.offer.key != offer.key:
            self._bury_if_dead(offer.name)
            if holder.phase != "away":
                self.unreadable(peer, f"another key's worker is named {offer.name}. Give --name.")
                return
        for name in sorted(self._cluster.fleet.gpus.get(offer.gpu, ()) if offer.gpu else ()):
            self._bury_if_dead(name)
        if offer.report not in state.reports:
            self._record(e.ReportDefined(offer.report, report))
        is_awaited = holder is not None and holder.phase == "rejoining"
        decided = self._ledger.record(e.WorkerOffered(offer))
        if isinstance(verdict := decided.decisions[0], e.WorkerRejected):
            self._connections.refuse(peer, verdict.reason)
        else:
            if is_awaited:  # That is once for each worker, so none can put losses off for ever.
                self._returned_at = peer.heard
            self._admit(peer, offer.name, welcome)
            self._orders.catch_up(peer, offer.name, set(hello.tickets), decided.first)
            self.purges.order(peer)
        self._recorder.carry_out(decided)

    def _admit(self, peer: Peer, name: str, welcome: m.Welcome) -> None:
        if (before := self._orders.peers.get(name)) and before.identity != peer.identity:
            self._connections.refuse(before, f"a newer process has taken over {name}")
        peer.name, self._orders.peers[name] = name, peer
        self.admitted.add(name)
        if not peer.key:
            self._local[name] = None
        self._connections.send(peer, welcome)
        log.info("worker %s joined", name)

    def unreadable(self, peer: Peer, problem: str) -> None:
        self._record(e.OfferUnreadable(peer.incarnation, problem))
        self._connections.refuse(peer, problem)

    def heard(self, peer: Peer, now: float) -> None:
        if peer.name and not peer.closed:
            self._heard[peer.name] = now

    def receive(self, peer: Peer, message: m.FromWorker) -> None:
        name = peer.name
        assert name is not None
        match message:
            case m.Ended():
                self._ended(peer, name, message)
            case m.EndedRange():
                self._ended_range(peer, name, message)
            case m.GetInputs(ticket):
                pages = peer.inputs.pop(ticket, None)
                is_running = ticket in self._cluster.fleet.loads[name].jobs
                page = next(pages) if pages and is_running else m.Inputs(ticket, is_over=True)
                if pages and page.more:
                    peer.inputs[ticket] = pages
                self._connections.send(peer, page)
            case m.Tokens(job, ticket):
                if (turn := self._cluster.running(job, ticket, name)) and turn.text:
                    self._recorder.streams.extend(message)
            case m.EngineState(engine, added, removed, ended):
                loaded = engine in self._cluster.state.workers[name].engines
                if ended and loaded:
                    self._record(e.EngineEnded(name, engine))
                elif not ended and (added or removed or not loaded):
                    self._record(e.EngineReported(name, engine, added, removed))
            case m.Output(job, chunk):
                if printer := self._cluster.running(job, chunk.ticket, name):
                    self._recorder.output.take(printer, name, chunk)
            case m.Listening(job, ticket, port):
                if service := self._cluster.running(job, ticket, name):
                    self._listening(service, name, port)
            case m.Opened() | m.Progressed() | m.Saved() | m.Pinned():
                parent = self._cluster.running(message.job, message.ticket, name)
                if parent and parent.session:
                    self._session_news(peer, parent, message)
            case m.Suspended() | m.NotSuspended() | m.Resumed() | m.Used():
                self._suspension_news(name, message)
            case m.Imported(job, ticket, libraries):
                if (parent := self._cluster.running(job, ticket, name)) and parent.session:
                    self._holds.libraries[job] = libraries
                    self._orders.preload([job], self._orders.peers)
            case m.Memory(available, residents):
                worker = self._cluster.state.workers[name]
                # Shares are placed by what is available, so that must not exceed what there is.
                available = min(available, self._cluster.fleet.loads[name].cls.report.device.memory)
                if (available, residents) != (worker.available, worker.residents):
                    self._record(e.MemoryChanged(name, available, residents))
            case m.Cached(inputs, dropped):
                if self._cluster.state.workers[name].phase == "present":
                    self._record(e.CacheChanged(name, inputs, dropped))
            case m.Credential(job, ticket, public):
                state = self._cluster.state
                is_new = public not in state.credentials and public not in state.keys
                if is_new and self._cluster.running(job, ticket, name):
                    self._record(e.CredentialIssued(job, ticket, public))
            case m.Activities(attempts):
                self.activities.note(name, attempts)
            case m.Building():
                self.builds.note(name, message)
            case m.Relay():
                self.relays.from_worker(name, message)
            case m.Copies() | m.Purged():
                self.purges.receive(peer, message)
            case m.Unsound(problem):
                if not self._cluster.state.workers[name].quarantine:
                    self._record(e.ProbeFailed(name, problem))
            case m.Leaving(done=False):
                self._record(e.WorkerLeaving(name))
            case m.Leaving():
                self._gone(e.WorkerGone(name, "left"))

    def _suspension_news(self, worker: str, news: m.SuspensionNews) -> None:
        job = self._cluster.running(news.job, news.ticket, worker)
        if fact := job and suspensions.fact_of(job, news):
            self.activities.note_use(worker, news.ticket)
            self._record(fact)

    def _session_news(self, peer: Peer, parent: Job, news: sessions.SessionNews) -> None:
        self._recorder.storage.note_checkpoint(parent.work.tenant)
        answer = sessions.answer_to(self._holds, peer, parent, news)
        if isinstance(answer, m.Park):
            self._connections.send(peer, answer)
        elif answer:
            self._record(answer)
        if parent.work.id in self._cluster.state.jobs:
            self._holds.keep_checkpoint(parent)

    def _ended(self, peer: Peer, worker: str, ended: m.Ended) -> None:
        ending, payload_refs = ended.ending, self._ledger.payload_refs
        if not (job := self._cluster.running(ended.job, ended.ticket, worker)):
            named = None if ended.data else ending.payload, ending.checkpoint, ending.outputs
            for file in filter(None, named):
                if has_sent(self._ledger, peer.key, file):
                    payload_refs.discard(file)
            return
        self._recorder.output.note_end(ended.job, ended.ticket)
        if job.work.service:  # It may restart for ever, so its output goes with its older attempts.
            self._ledger.output.delete(job.work.id, job.attempts[0].ticket)
        holds, parent = self._holds, job.work.session or ended.job
        holds.sketch = ended.sketch
        if ending.checkpoint:
            self._recorder.storage.note_checkpoint(job.work.tenant)
        if ending.checkpoint and not holds.accepts(peer, parent, ending.checkpoint, ended.stored):
            ending = Ending("crashed", ending.micros, detail="its checkpoint is missing")
        if ref := ending.payload:
            problem = payload_problem(payload_refs.files, ref, ended.data)
            if peer.key and ended.data is None and not has_sent(self._ledger, peer.key, ref):
                problem = "is not in the payload store"
            storage, is_small = self._recorder.storage, ended.data is not None
            if problem:
                ending = Ending("crashed", ending.micros, detail=f"its result {problem}")
            elif overrun := storage.take_result(job.work.tenant, ref.size, anyway=is_small):
                payload_refs.discard(ref)
                ending = Ending("over_limit", ending.micros, detail=overrun, usage=ending.usage)
            elif job.work.gang or ended.data is None:  # A rank's waits for the others to end.
                payload_refs.add(ended.job, ref, ended.data)
        if ended.ending.outputs:
            ending = self._with_outputs(peer, job, ending, ended.ending.outputs)
        was_read = job.attempts[-1].placed.hold == "reader" and ending.status == "succeeded"
        if was_read and (problem := reading_problem(job, ended)):
            ending = Ending("crashed", ending.micros, detail=f"its reading {problem}")
        if was_read and ending.status == "succeeded":
            self._read(job, ended)
        else:
            ending = self._with_listings(ended, ending)
            fact = e.AttemptEnded(ended.job, ended.ticket, worker, ending)
            self._record(fact, ended.data if ending.payload and not job.work.gang else None)
            if job.work.gang:
                self._orders.release_holders(job, worker)
        if job.session and ended.job in self._cluster.state.jobs:
            holds.keep_checkpoint(job)

    def _with_listings(self, ended: m.Ended, ending: Ending) -> Ending:
        printed = self._ledger.output.digest_so_far(ended.job, ended.ticket)
        files = self._ledger.payload_refs.files
        listing = listings.of_bundle(files, ending.outputs) if ending.outputs else None
        if not (printed or listing or ending.printed or ending.listing):
            return ending
        return replace(ending, printed=printed, listing=listing.digest if listing else "")

    def _with_outputs(self, peer: Peer, job: Job, ending: Ending, ref: Ref) -> Ending:
        """They replace those of its earlier attempts."""
        work, payload_refs = job.work, self._ledger.payload_refs
        problem = "they did not arrive"
        if work.has_outputs and has_sent(self._ledger, peer.key, ref):
            if not (problem := self._recorder.storage.take_result(work.tenant, ref.size)):
                for older in (each for past in job.attempts[:-1] for each in outputs_in(past)):
                    payload_refs.release(work.id, older)
                payload_refs.add(work.id, ref)
                return replace(ending, outputs=ref)
            payload_refs.discard(ref)
        if ending.status == "succeeded":
            return Ending("uncollected", ending.micros, detail=problem, usage=ending.usage)
        return replace(ending, outputs=None)

    def _ended_range(self, peer: Peer, worker: str, ended: m.EndedRange) -> None:
        """As ranges as far as that goes, and any others one by one."""
        results, at, each = ended.results.own, 0, None
        while at < len(results):
            job, ticket = id_at(ended.job, at), ended.ticket + at
            jobs = succeeding(self._cluster, worker, job, ticket, len(results) - at)
            if (count := self._ledger.output.count_silent(ticket, len(jobs))) > 1:
                part = slice(at, at + count)
                refs = Refs.of_payloads(results[part])
                endings = Successes(ended.micros[part], refs, ended.digests[part])
                fact = AttemptsSucceeded(job, ticket, worker, endings)
                self._recorder.carry_out(self._ledger.record_range(fact, Payloads(results[part])))
            else:
                each = each or ended.each()
                self._ended(peer, worker, each[at])
            at += count or 1

    def _read(self, job: Job, ended: m.Ended) -> None:
        assert ended.model
        if (digest := digest_of(ended.model)) not in self._cluster.state.models:
            self._record(e.ModelDefined(digest, ended.model))
        if ended.ending.payload and ended.data:
            self._ledger.payload_refs.add(ended.job, ended.ending.payload, ended.data)
        # An outside engine has one prompt cache for all whom it serves.
        classes = self._cluster.known.classes.values()
        is_own = ended.model.pin.format or any(cls.report.separates_tenants for cls in classes)
        read = ended.job, ended.ticket, ended.ending, digest, ended.prompt
        self._record(e.InputRead(*read, not is_own, is_guests(self._cluster.state, job)))

    def _listening(self, job: Job, worker: str, port: int) -> None:
        attempt = job.attempts[-1]
        fact = e.ServiceStarted(job.work.id, attempt.ticket, port)
        if not job.work.gang:
            self._record(fact)
        elif port and not (attempt.port or attempt.stopping or job.work.gang.one_process):
            self._record(fact)
            for name in gang_ranks.running(attempt):
                if name != worker:
                    self._orders.dispatch(job, name)

    def _gone(self, fact: e.WorkerGone) -> None:
        level = logging.INFO if fact.why == "left" else logging.WARNING
        log.log(level, "worker %s is gone (%s)", fact.worker, fact.why)
        if peer := self._orders.peers.pop(fact.worker, None):
            # One that left still gets its acknowledgement. Any other must say hello again.
            peer.name, peer.closed = None, fact.why != "left"
        self._heard.pop(fact.worker, None)
        self.activities.forget(fact.worker)
        self.builds.forget(fact.worker)
        self._record(fact)

    def _bury_if_dead(self, name: str) -> None:
        worker = self._cluster.state.workers[name]
        if worker.phase != "away" and self._is_dead(worker.offer):
            self._gone(e.WorkerGone(name, "died"))

    def expel(self, key: str) -> None:
        for name, worker in list(self._cluster.state.workers.items()):
            if worker.offer.key == key and worker.phase != "away":
                self._gone(e.WorkerGone(name, "revoked"))

    def bury_dead(self) -> None:
        """This follows every closed connection, and each payload that travels closes one."""
        self._local = {name: None for name in self._local if name in self._cluster.state.workers}
        for name in self._local:
            self._bury_if_dead(name)

    def expire_leases(self, now: float, lease: float) -> None:
        self._heard = {n: at for n, at in self._heard.items() if n in self._cluster.state.workers}
        # A large fleet can take longer than a lease to get through, and is not silent meanwhile.
        is_admitting = now - self._returned_at < _RETURN_SHARE * lease
        for name, worker in list(self._cluster.state.workers.items()):
            node, nodes = worker.offer.node, self._cluster.state.nodes
            has_ended = node and node not in nodes and worker.phase == "away"
            if now - self._heard.setdefault(name, now) > lease or has_ended:
                if worker.phase == "away":
                    self._record(e.WorkerOverdue(name))
                elif not is_admitting:
                    self._gone(e.WorkerGone(name, "silent"))

    def extend_leases(self, seconds: float) -> None:
        self._heard = {name: heard + seconds for name, heard in self._heard.items()}
        self._returned_at += seconds
