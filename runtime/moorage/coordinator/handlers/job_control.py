"""Showing, changing, suspending and repeating a job that was submitted before."""

import contextlib

import msgspec
from msgspec.structs import replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.guests import is_guests
from moorage.coordinator.handlers.submitters import Submitters
from moorage.coordinator.handlers.validate import check_kind
from moorage.coordinator.job_files import outputs_of
from moorage.coordinator.peers.connections import Peer
from moorage.coordinator.upkeep.kept_inputs import input_of
from moorage.core.explain.jobs import explain_needs, job_info
from moorage.core.policy import suspension_costs as costs
from moorage.core.state.records import Job
from moorage.store.tables.finished_records import FinishedJob
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.model import events as e
from moorage_protocol.model.process_spec import ProcessSpec, decode_launch
from moorage_protocol.model.views import JobInfo, Submission
from moorage_protocol.model.work import Check, Work, gang_of
from moorage_protocol.payloads.payload_store import first_part, is_file
from moorage_protocol.wire import messages as m

_NOT_SHOWN = b"..."


class JobControl:
    def __init__(self, recorder: Recorder, submitters: Submitters) -> None:
        self._recorder, self._submitters, self._ledger = recorder, submitters, recorder.ledger
        self._cluster, self._state = self._ledger.cluster, self._ledger.cluster.state

    def _find(self, peer: Peer, job_id: str) -> tuple[Job, FinishedJob | None]:
        entry = None if job_id in self._state.jobs else self._ledger.finished_jobs.get(job_id)
        job = entry.job if entry else self._state.jobs.get(job_id)
        if not job or peer.scope not in ("", job.work.tenant):
            raise InvalidValue(f"there is no job {job_id}")
        return job, entry

    def _info(self, job: Job, entry: FinishedJob | None) -> JobInfo:
        return job_info(self._cluster, job, *((entry.outcome, entry.time) if entry else ()))

    def _launch(self, peer: Peer, job: Job) -> ProcessSpec | None:
        ledger, work = self._ledger, job.work
        if work.session or work.traits.is_inference:
            return None
        with contextlib.suppress(Error, ValueError, RecursionError, msgspec.MsgspecError):
            data = ledger.inline.get(job.seq) or ledger.payload_refs.files.start(work.input)
            launch = decode_launch(first_part(data))
            env = self._recorder.secrets.opened(work.tenant, launch)
            if peer.name != work.submitter:
                env = tuple((name, _NOT_SHOWN) for name, _ in env)
            return replace(launch, env=env, sealed_env=b"")
        return None

    def submission(self, peer: Peer, job_id: str) -> Submission:
        job, entry = self._find(peer, job_id)
        is_gone = entry and (self._ledger.erasures.of(entry) or self._ledger.has_expired(entry))
        launch, outputs = (None, ()) if is_gone else (self._launch(peer, job), outputs_of(job))
        needs = self._state.needs_of(job.work)
        return Submission(self._info(job, entry), job.work, needs, launch, outputs)

    def _with_needs(self, work: Work, asked: Needs, undone: str = "changed") -> Work:
        """Those that Moorage had added stay."""
        old = self._state.needs[work.needs]
        if old.kernel or asked.kernel:
            raise InvalidValue("a kernel's needs follow from its source")
        kept = {"guest": old.guest, "environment": old.environment}
        needs = replace(asked, python=asked.python or old.python, **kept)
        if not (work.wait or (found := explain_needs(self._cluster, needs)).satisfiable):
            raise InvalidValue(f"nothing was {undone}: {found}")
        if work.gang and work.gang.one_process and needs.gpus and not needs.processes:
            needs = replace(needs, processes=1)
        amounts = {name: getattr(needs, name) for name in ("memory", "cpus", "host_memory")}
        digest = self._submitters.define(needs.static())
        return replace(work, needs=digest, gang=gang_of(needs), **amounts)

    def _changed(self, job: Job, asked: m.Update) -> Work:
        fields = ("priority", "timeout_ms", "retries", "start_ms")
        given = {name: value for name in fields if (value := getattr(asked, name)) is not None}
        work = replace(job.work, **given)
        if asked.retries is not None:
            work = replace(work, starts_once=work.preemptible and not asked.retries)
        if asked.throttle is not None:
            if not work.member:
                raise InvalidValue(f"job {work.id} is in no array, so it has no throttle")
            work = replace(work, member=replace(work.member, throttle=asked.throttle))
        if job.phase == "running" and (asked.needs or given.keys() & {"priority", "start_ms"}):
            raise InvalidValue(
                f"job {work.id} has started, so only its timeout and retries can change"
            )
        if work.retries < job.counted and not work.service:
            raise InvalidValue(f"job {work.id} has been retried {job.counted} times already")
        most = self._cluster.accounts.allowance_of(work.tenant).priority
        if most is not None and work.priority > max(most, job.work.priority):
            raise InvalidValue(f"the tenant {work.tenant} may ask for a priority of {most} at most")
        if asked.needs:
            check_kind(work := self._with_needs(work, asked.needs), asked.needs)
        return work if asked.timeout_ms is None else self._submitters.within_time(work)

    def _update(self, peer: Peer, name: str, asked: m.Update) -> JobInfo:
        job, entry = self._find(peer, name)
        if entry:
            raise InvalidValue(f"job {name} has finished. `moorage rerun` runs it again.")
        if job.work.traits.is_internal:
            raise InvalidValue(f"job {name} holds the GPUs of a model, and follows its turns")
        if not job.work.traits.can_gang:
            raise InvalidValue(f"only functions and commands can be changed, not a {job.work.kind}")
        self._submitters.check_entry(peer, job)
        work, by, record = self._changed(job, asked), peer.name or "", self._recorder.record
        if asked.held and not job.held:
            record(e.HoldChanged(work.id, by, True))
        if work != job.work:
            record(e.JobUpdated(work.id, by, work))
            if job.phase == "running":
                self._recorder.orders.to_ranks(
                    job, m.Retime(job.attempts[-1].ticket, work.timeout_ms)
                )
        if asked.held is False and job.held:
            record(e.HoldChanged(work.id, by, False))
        return self._info(job, None)

    def update_all(self, peer: Peer, asked: m.Update) -> tuple[JobInfo, ...]:
        """Of several, those that have finished meanwhile are left out."""
        names = [n for n in asked.jobs if n in self._state.jobs or len(asked.jobs) == 1]
        return tuple(self._update(peer, name, asked) for name in names)

    def set_suspended(self, peer: Peer, asked: m.SetSuspended) -> JobInfo:
        job, entry = self._find(peer, asked.job)
        if entry or job.phase != "running":
            hint = " `moorage hold` keeps it from starting." * (asked.suspended and not entry)
            raise InvalidValue(f"job {asked.job} is {self._info(job, entry).state}.{hint}")
        self._submitters.check_entry(peer, job)
        attempt, problem = job.attempts[-1], costs.obstacle(self._cluster, job)
        if asked.suspended and problem:
            raise InvalidValue(f"job {asked.job} cannot be suspended: {problem}")
        was_asked = bool(attempt.suspensions and attempt.suspensions.asked)
        is_unwanted = attempt.suspension and not attempt.suspension.wanted
        if asked.suspended != was_asked or (is_unwanted and not asked.suspended):
            by, undo = peer.name or "", not asked.suspended
            self._recorder.record(e.SuspendRequested(asked.job, attempt.ticket, by, undo))
        return self._info(job, None)

    def _check_of(self, entry: FinishedJob) -> Check:
        if not (job := entry.job).attempts:
            raise InvalidValue(f"job {job.work.id} never ran, so there is nothing to compare with")
        return job.work.checks or Check(job.work.id, job.attempts[0].time, entry.time)

    def _changes(self, job: Job, asked: m.Rerun) -> dict[str, object]:
        """To its needs. A check stays on the same model of device, unless it is told otherwise."""
        given = asked.needs.given() if asked.needs else {}
        if given.keys() & (of_card := ("gpu", "gpu_model", "gpu_models", "compute_capability")):
            return dict.fromkeys(of_card) | given
        if not asked.check or (placed := job.attempts[-1].placed).hold == "host":
            return given
        device, work = self._state.reports[placed.report].device, job.work
        if self._state.needs[work.needs].kernel or (
            work.gang and not work.gang.one_model and work.gang.size > 1
        ):
            return given
        return ({"gpu_model": device.model} if device.gpu else {"gpu": False}) | given

    def repetition(self, peer: Peer, asked: m.Rerun) -> m.Submit:
        """It waits only for the jobs whose results or files it takes."""
        job, entry = self._find(peer, asked.job)
        work, data = job.work, self._ledger.inline.get(job.seq)
        if not entry or not work.traits.can_gang:
            raise InvalidValue("only a function or a command that has finished can be run again")
        self._submitters.check_entry(peer, job)
        if work.has_env and peer.name != work.submitter and peer.key and peer.key.role != "admin":
            raise InvalidValue(f"job {work.id} has variables of {work.submitter}, who can rerun it")
        is_past = entry.seq <= self._state.expired_through or self._ledger.erasures.of(entry)
        if is_past or not (data or is_file(work.input)):
            raise InvalidValue(f"the input of job {work.id} was erased, or is past its retention")
        if not data and not self._ledger.payload_refs.has(input_of(work.id), work.input):
            raise InvalidValue(
                f"the arguments of job {work.id} were large, and only the latest of such are kept. "
                "Those from client.put() stay for the retention."
            )
        work = replace(work, checks=self._check_of(entry) if asked.check else None)
        if changes := self._changes(job, asked):
            work = self._with_needs(
                work, self._state.needs_of(work).replace(**changes), "submitted"
            )
        if is_guests(self._state, job):  # Whoever repeats it, it is still that guest's code.
            work = replace(work, needs=self._submitters.as_guests(work.needs))
        else:
            work = replace(work, submitter=peer.name or work.submitter)
        read = work.after[work.unread :]
        files = [other for other in work.takes_files if other not in read]
        order = {"after": (*files, *read), "unread": len(files), "any_outcome": len(files)}
        return m.Submit(replace(work, id=asked.id, hold=False, start_ms=0, **order), data)
