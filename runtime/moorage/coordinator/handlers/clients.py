"""Clients' messages become facts, and their questions get answers."""

from collections.abc import Iterable

from msgspec.structs import astuple, replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.handlers.children import Children
from moorage.coordinator.handlers.idempotency import same_job
from moorage.coordinator.handlers.job_control import JobControl
from moorage.coordinator.handlers.keys import KeyHandler
from moorage.coordinator.handlers.retirement import retire
from moorage.coordinator.handlers.starting_workers import StartingWorkers
from moorage.coordinator.handlers.usage_queries import UsageQueries
from moorage.coordinator.handlers.validate import check_work, take_in
from moorage.coordinator.handlers.workers import WorkerHandler
from moorage.coordinator.payload_access import may_name
from moorage.coordinator.peers.connections import Peer
from moorage.coordinator.upkeep import retention
from moorage.coordinator.upkeep.erasure import Eraser
from moorage.core.explain.queued_text import some
from moorage.core.policy import absences
from moorage.core.state.records import Job
from moorage.queries import answers, redact
from moorage.queries.proofs import Proofs
from moorage.store.errors import MissingSegment, NotFetchedYet
from moorage_protocol import limits
from moorage_protocol.capabilities.kernel_program import Target, target_of
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, KeyConflict
from moorage_protocol.model import events as e
from moorage_protocol.model.columns import Refs
from moorage_protocol.model.ranges import JobsSubmitted
from moorage_protocol.model.size_checks import check_size
from moorage_protocol.model.views import JobDetail
from moorage_protocol.model.work import Work
from moorage_protocol.wire import messages as m
from moorage_protocol.wire import permissions

_NOTICE_MS, _LOOK_MS = 60_000, 10
_UNANSWERED = 64


def _confined(peer: Peer) -> str:
    return f"the key {peer.name} is confined to the tenant {peer.scope}"


class ClientHandler:
    def __init__(
        self,
        recorder: Recorder,
        proofs: Proofs,
        usage: UsageQueries,
        eraser: Eraser,
        keys: KeyHandler,
        starting: StartingWorkers,
        workers: WorkerHandler,
        children: Children,
        max_jobs: int,
    ) -> None:
        self._recorder, self._record, self._watchers = recorder, recorder.record, recorder.watchers
        self._ledger, self._state = recorder.ledger, recorder.ledger.cluster.state
        self._connections, self._streams = recorder.connections, recorder.streams
        self._eraser, self._keys, self._starting = eraser, keys, starting
        self._max_jobs, self._children, self._submitters = max_jobs, children, workers.submitters
        self._builds, self._relays = workers.builds, workers.relays
        self._proofs, self._usage = proofs, usage
        self._control = JobControl(recorder, self._submitters)
        self._activities, self._purges = workers.activities, workers.purges
        self._compilers: list[Peer] = []
        """The clients that compile kernels for the fleet's targets."""
        self._targets = self._fleet_targets()
        self._unanswered: dict[Peer, list[m.Ask]] = {}

    def tell_of_deleted_code(self) -> None:
        if deleted := self._ledger.payload_refs.deleted:
            for peer in self._connections.peers.values():
                if peer.code & deleted:
                    peer.code -= deleted
                    self._connections.send(peer, m.CodeDeleted())
            deleted.clear()

    def receive(self, peer: Peer, message: m.FromClient) -> None:
        if (key := peer.key) and (why := permissions.objection(key, message)):
            self._forbid(peer, message, why)
            return
        match message:
            case m.Submit():
                self._submit(peer, message)
            case m.SubmitRange():
                if not self._take_range(peer, message):
                    for submit in message.each():
                        self._submit(peer, submit)
            case m.Rerun(_, job_id):
                try:
                    self._submit(peer, self._control.repetition(peer, message))
                except (InvalidValue, MissingSegment) as error:
                    if not self._watch(peer, job_id):
                        problem = m.Problem("invalid", str(error))
                        self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            case m.Relay():
                self._relays.from_client(peer, message)
            case m.Define(needs):
                self._submitters.define(needs)
            case m.WatchTargets():
                self._compilers = [peer, *(p for p in self._compilers if p is not peer)]
                self._connections.send(peer, m.Targets(self._fleet_targets()))
            case m.Watch(jobs) | m.Cancel(jobs):
                for job_id in jobs:
                    if not self._watch(peer, job_id):
                        problem = m.Problem("unknown", f"there is no job {job_id}")
                        self._connections.send(peer, m.Finished(job_id, None, problem=problem))
                    job = self._live(peer, job_id)
                    if isinstance(message, m.Cancel) and job and self._may_cancel(job, message):
                        self._children.cancel(job, peer.name or "")
            case m.Fetched(jobs):
                retention.note_fetched(self._ledger, jobs, peer.scope)
            case m.Awaiting(jobs) if peer.job:
                self._children.note_waiting(peer, jobs)
            case m.Retire(names):
                retire(self._recorder, names, peer.name or "?")
            case m.Follow(job_id):
                if (job := self._live(peer, job_id)) and job.work.kind == "turn":
                    self._streams.follow(peer, job_id)
            case m.CloseSession(session_id) | m.ParkSession(session_id):
                job, closing = self._live(peer, session_id), type(message) is m.CloseSession
                if job and job.session and not job.session.closing and (closing or not job.text):
                    request = e.CloseRequested if closing else e.ParkRequested
                    self._record(request(session_id, peer.name or ""))
            case m.ResumeSession(session_id, generation, choice):
                job = self._live(peer, session_id)
                if job and job.session and job.session.differs and job.counted == generation:
                    self._record(e.ResumeRequested(session_id, peer.name or "", choice))
            case m.Drain(names, undo):
                for name in names:
                    worker = self._state.workers.get(name)
                    if worker and key and key.role == "worker" and worker.offer.key != key.name:
                        continue
                    if worker and (worker.drained == undo or (undo and worker.quarantine)):
                        self._record(e.DrainRequested(name, peer.name or "", undo))
            case m.SetAllowance(tenant, allowance):
                logged = self._state.allowances.get(tenant)
                if allowance != (logged and logged.allowance):
                    self._record(e.AllowanceSet(tenant, allowance, peer.name or "?"))
                    self._recorder.storage.is_stale = True
            case m.Ask():
                self._ask(peer, message)

    def _ask(self, peer: Peer, ask: m.Ask) -> None:
        try:
            answer = answers.guarded(
                ask.request, lambda: redact.answer(self._ledger, peer.key, self._answer(peer, ask))
            )
        except NotFetchedYet:
            if len(waiting := self._unanswered.setdefault(peer, [])) < _UNANSWERED:
                waiting.append(ask)
                return
            text = f"{_UNANSWERED} of this client's questions already wait for the bucket"
            answer = m.Answer(ask.request, m.Problem("invalid", text))
        self._connections.send(peer, answer)

    def answer_again(self) -> None:
        waiting, self._unanswered = self._unanswered, {}
        for peer, asks in waiting.items():
            is_there = self._connections.peers.get(peer.identity) is peer and not peer.closed
            for ask in asks if is_there else ():
                self._ask(peer, ask)

    def _may_cancel(self, job: Job, cancel: m.Cancel) -> bool:
        if job.cancelling or not (cancel.spare_started and job.attempts):
            return not job.cancelling
        if not job.work.traits.runs_in_parent or job.phase != "running":
            return False
        # Calls are sent ahead, and only the first at the worker has started.
        held = self._ledger.cluster.fleet.loads[job.attempts[-1].placed.workers[0]].jobs.values()
        return next(call for call in held if call.work.session == job.work.session) is not job

    def _forbid(self, peer: Peer, message: m.FromClient, why: str) -> None:
        problem = m.Problem("forbidden", why)
        match message:
            case m.Ask(request):
                self._connections.send(peer, m.Answer(request, problem))
            case m.Submit(work):
                self._connections.send(peer, m.Finished(work.id, None, problem=problem))
            case m.Rerun(_, job_id):
                self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            case m.Relay(channel):
                self._connections.send(peer, m.Relay(channel, closed=why))
            case m.Watch(jobs) | m.Cancel(jobs) | m.SubmitRange(ids=jobs):
                for job_id in jobs:
                    self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            case m.Define() | m.Follow() | m.Fetched() | m.Awaiting():
                pass  # The answer goes to the message that comes with it.
            case _:
                raise InvalidValue(why)

    def _live(self, peer: Peer, job_id: str) -> Job | None:
        job = self._state.jobs.get(job_id)
        return job if job and peer.scope in ("", job.work.tenant) else None

    def _answer(self, peer: Peer, ask: m.Ask) -> m.Answer:
        request, by = ask.request, peer.name or "?"
        match question := ask.question:
            case m.GetKeys() | m.AddKey() | m.RevokeKey() | m.ConfirmKeys():
                return m.Answer(request, ring=self._keys.ask(question, by))
            case m.GetSecrets() | m.SetSecret() | m.DeleteSecret():
                if peer.scope not in ("", question.tenant):
                    return m.Answer(request, m.Problem("forbidden", _confined(peer)))
                if fact := self._recorder.secrets.change(question, by):
                    self._record(fact)
                return m.Answer(request, secrets=self._ledger.secrets.of(question.tenant))
            case m.Erase(_, jobs, tenant, user):
                if peer.scope and user:
                    return m.Answer(request, m.Problem("forbidden", "only an admin erases a user"))
                if peer.scope and tenant not in ("", peer.scope):
                    return m.Answer(request, m.Problem("forbidden", _confined(peer)))
                if peer.scope and (job := self._foreign(peer.scope, jobs)):
                    raise InvalidValue(f"nothing was erased: there is no job {job}")
                return m.Answer(
                    request, erasure=self._purges.added_to(self._eraser.ask(question, by))
                )
            case m.Update():
                return m.Answer(request, jobs=self._control.update_all(peer, question))
            case m.SetSuspended():
                return m.Answer(request, jobs=(self._control.set_suspended(peer, question),))
            case m.GetSubmission(job_id):
                return m.Answer(request, submission=self._control.submission(peer, job_id))
            case m.GetCheckpoint() | m.GetConsistency() | m.GetReceipt():
                return self._proofs.answer(request, question, peer.key)
            case m.GetUsage():
                return m.Answer(request, usage=self._usage.ask(question, peer.scope))
            case m.GetActivity():
                return m.Answer(request, active=self._activities.rows(peer.scope))
            case m.GetExplanation(needs=needs) if needs:
                check_size("the list of needs", needs, limits.NEEDS)
                if peer.key and peer.key.role != "auditor" and self._submitters.is_guest(peer):
                    needs = replace(needs, guest=True)
                    ask = replace(ask, question=replace(question, needs=needs))
                if needs.kernel and not (peer.key and peer.key.role == "auditor"):
                    self._dry_run(needs, peer.name or "")
        answer, stored = answers.answer(self._ledger, ask, peer.scope), self._recorder.storage.of
        if isinstance(answer.finding, JobDetail):
            return replace(answer, finding=self._activities.with_readings(answer.finding))
        tenants = tuple(replace(each, stored=stored(each.name)) for each in answer.tenants)
        infos = tuple(map(self._activities.added_to, answer.jobs))
        explanation = self._builds.added_to(answer.explanation)
        return replace(answer, jobs=infos, tenants=tenants, explanation=explanation)

    def _dry_run(self, needs: Needs, by: str) -> None:
        digest = self._submitters.define(needs.static())
        if self._ledger.cluster.fleet.classes.keys() - self._state.verdicts[digest].keys():
            self._record(e.DryRunRequested(digest, by))

    def _foreign(self, tenant: str, jobs: Iterable[str]) -> str | None:
        """The first that is not this tenant's, whether or not it exists."""
        return next((job for job in jobs if self._ledger.tenant_of(job) != tenant), None)

    def _fleet_targets(self) -> tuple[Target, ...]:
        devices = (cls.report.device for cls in self._ledger.cluster.known.classes.values())
        return tuple(sorted({target_of(device) for device in devices if device.gpu}, key=astuple))

    def fleet_changed(self) -> None:
        self._compilers = [peer for peer in self._compilers if not peer.closed]
        if (targets := self._fleet_targets()) != self._targets:
            self._targets = targets
            for peer in self._compilers:
                self._connections.send(peer, m.Targets(targets))

    def _check_reach(self, peer: Peer, submit: m.Submit) -> None:
        """All that a confined client's job names must be its tenant's."""
        work = submit.work
        if not work.id.isalnum():  # Or it could be the name under which a session holds files.
            raise InvalidValue("its id must be letters and digits")
        if other := self._foreign(work.tenant, filter(None, (*work.after, work.session))):
            raise InvalidValue(f"it depends on job {other}, which this cluster does not know")
        code = None if work.snapshot and work.snapshot.digest in peer.code else work.snapshot
        named = (*work.uses, code, None if submit.data else work.input)
        if not all(may_name(self._ledger, peer.key, ref) for ref in named if ref):
            raise InvalidValue(
                "an object that it uses has expired or is in another cluster's store"
            )

    def _discard_input(self, peer: Peer, submit: m.Submit) -> None:
        if submit.data is None and may_name(self._ledger, peer.key, submit.work.input):
            self._ledger.payload_refs.discard(submit.work.input)

    def _admit(self, peer: Peer, work: Work, size: int) -> Work:
        """`size` is that of what it brings and no upload has counted. Raises if it is refused."""
        work = self._submitters.complete(peer, work)
        if work.secrets or work.has_env:
            self._recorder.secrets.check(work)
        if problem := self._recorder.storage.take_input(work.tenant, size):
            raise InvalidValue(problem)
        self._children.may_exist |= bool(work.parent)
        return work

    def _submit(self, peer: Peer, submit: m.Submit) -> None:
        work, job_id = submit.work, submit.work.id
        if peer.scope not in ("", work.tenant):
            self._discard_input(peer, submit)
            self._forbid(peer, submit, _confined(peer))
            return
        try:
            if (owner := self._ledger.tenant_of(job_id)) is not None:
                if owner != work.tenant:
                    raise InvalidValue("its id is taken")
                self._watch(peer, job_id)  # It was sent again.
                return
            secrets = self._recorder.secrets
            if submit.key and (same := same_job(self._ledger, submit, submit.key, secrets)):
                self._discard_input(peer, submit)
                self._connections.send(peer, m.SameJob(job_id, same))
                self._watch(peer, same)
                return
            if len(self._state.jobs) >= self._max_jobs:
                raise InvalidValue(
                    f"the cluster has its limit of {self._max_jobs} unfinished jobs. Submit it "
                    "again once some have finished, or raise the coordinator's max_jobs."
                )
            if work.checks and self._ledger.tenant_of(work.checks.job) != work.tenant:
                raise InvalidValue(f"there is no job {work.checks.job} for it to check")
            if peer.scope:
                self._check_reach(peer, submit)
            size = work.input.size if submit.data or not peer.scope else 0
            submit = replace(submit, work=self._admit(peer, work, size))
            fact = take_in(self._ledger, submit, peer.code, self._starting.are_expected)
        except KeyConflict as error:
            self._discard_input(peer, submit)
            problem = m.Problem("conflict", str(error))
            self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            return
        except (InvalidValue, MissingSegment) as error:
            self._discard_input(peer, submit)
            if work.snapshot and work.snapshot.digest not in peer.code:
                self._connections.send(peer, m.CodeDeleted())
            problem = m.Problem("invalid", f"job {job_id} was not taken: {error}")
            self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            return
        if work.checks:
            self._ledger.checks.add(work.checks.job, job_id)
        if submit.key:
            self._ledger.job_keys.add(work.tenant, submit.key, job_id)
        self._watchers.of[job_id] = [peer]
        self._record(fact, submit.data)
        if peer.next_notice <= self._state.time:
            self._tell_of_absence(peer, self._state.jobs.get(work.session or job_id))

    def _take_range(self, peer: Peer, submit: m.SubmitRange) -> bool:
        """False if its jobs may not all fare alike, and so must be taken one by one."""
        work, ids, state = submit.work, submit.ids, self._state
        allowance = self._ledger.cluster.accounts.allowance_of(work.tenant)
        if (
            peer.scope not in ("", work.tenant)
            or allowance.queued is not None
            or len(state.jobs) + len(ids) > self._max_jobs
            or not state.jobs.keys().isdisjoint(ids)
            or self._ledger.finished_jobs.has_any(work.id, len(ids))
        ):
            return False
        try:
            if peer.scope:
                self._check_reach(peer, m.Submit(work, submit.inputs.own[0]))
            own, shared = submit.inputs.own, submit.inputs.shared
            work = self._admit(peer, work, sum(map(len, own)) + len(own) * len(shared))
            check_work(self._ledger, work, peer.code)
        except (InvalidValue, MissingSegment):
            return False
        inputs = Refs.of_payloads(submit.inputs.each())
        work = replace(work, input=inputs.at(0))
        fact = JobsSubmitted(work, inputs, self._starting.are_expected)
        self._watchers.of.update(dict.fromkeys(ids, [peer]))  # noqa: RUF024  It is never changed.
        self._recorder.carry_out(self._ledger.record_range(fact, submit.inputs))
        if peer.next_notice <= state.time:
            self._tell_of_absence(peer, state.jobs.get(work.session or work.id))
        return True

    def _tell_of_absence(self, peer: Peer, job: Job | None) -> None:
        if job and job.phase == "queued" and not job.work.wait:
            awaited = absences.awaited(self._ledger.cluster, job)
            peer.next_notice = self._state.time + (_NOTICE_MS if awaited else _LOOK_MS)
            if awaited:
                self._connections.send(peer, m.Waiting(job.work.id, some(awaited)))

    def _watch(self, peer: Peer, job_id: str) -> bool:
        """Have the job's outcome sent, now or when there is one. False if there is no such job."""
        if self._live(peer, job_id):
            self._watchers.add(peer, job_id)
            return True
        try:
            entry = self._ledger.finished_jobs.get(job_id)
        except MissingSegment as error:
            problem = m.Problem("damaged", str(error))
            self._connections.send(peer, m.Finished(job_id, None, problem=problem))
            return True
        if not entry or peer.scope not in ("", entry.job.work.tenant):
            return False
        self._watchers.tell([peer], entry)
        return True
