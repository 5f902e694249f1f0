"""Erasing payloads. A request takes effect when it is logged, and the bytes go over later cycles.

Each step can be taken twice, so after a crash an unfinished request is carried out from its start.
"""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage.store.sqlite.secure_delete import Scrub
from moorage.store.tables.erasures import ErasureRequest
from moorage.store.tables.finished_records import FinishedJob
from moorage.store.tables.job_output import output_of
from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.safe_remove import doom, remove_doomed
from moorage_protocol.host.state_dir import Home
from moorage_protocol.host.tenant_caches import doom_caches
from moorage_protocol.limits import MIB
from moorage_protocol.model.events import ErasedFrom, ErasureRequested, Event, PayloadsErased
from moorage_protocol.model.work import Ref, Work
from moorage_protocol.payloads.payload_store import is_file, sync_folder
from moorage_protocol.wire import messages as m

log = logging.getLogger("moorage")

_CYCLE_BYTES = 4 * MIB
"""How much one cycle erases. Steps count the bytes that they wipe, and the costs below."""
_LOOK = _CYCLE_BYTES // 1000
_JOB = _CYCLE_BYTES // 200
_FILE = _CYCLE_BYTES // 50
_PAGE = 200
_RETRY_READER_SECONDS = 0.25
_RETRY_FAULT_SECONDS = 5.0
_READER = "a process that is reading the log, such as an audit, still sees the old bytes"

Steps = Iterator[int]


def _own_files(job: Job) -> Iterator[Ref]:
    """What it made or was made of, as opposed to what it shares with other jobs."""
    endings = [attempt.ending for attempt in job.attempts]
    endings += (ending for attempt in job.attempts for ending in (attempt.ranks or {}).values())
    payloads = [job.work.input, job.text and job.text.prepared]
    payloads += (ending.payload for ending in endings if ending)
    yield from (ref for ref in payloads if ref and is_file(ref))
    yield from (ending.checkpoint for ending in endings if ending and ending.checkpoint)
    yield from (ending.outputs for ending in endings if ending and ending.outputs)
    if job.session and job.session.checkpoint:
        yield job.session.checkpoint


def _is_of(work: Work, tenant: str, user: str) -> bool:
    return work.tenant == tenant if tenant else work.submitter == user


def _sender(tenant: str, user: str) -> str:
    return f"tenant {tenant}" if tenant else f"user {user}"


class Eraser:
    def __init__(self, ledger: Ledger, record: Callable[[Event], object]) -> None:
        self._ledger, self._record = ledger, record
        self._home = Home(ledger.payload_refs.files.folder.parent)
        self._request = ledger.erasures.unfinished()
        self._steps: Steps | None = None
        self._jobs = 0
        self._tenants: dict[str, ErasedFrom] = {}
        self.on_erased: Callable[[], None] = lambda: None
        self._scrub: Scrub | None = None
        self._obstacle = ""
        self._retry = self._deleted_at = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether the next cycle has work to do here."""
        return self._request is not None and not self._obstacle

    def ask(self, asked: m.Erase, by: str) -> m.Erasure:
        """Log the request if it is new, and say how far it is."""
        erasures = self._ledger.erasures
        if not (request := erasures.named(asked.id)):
            checks = self._ledger.checks.of(asked.jobs)
            asked = replace(asked, jobs=(*dict.fromkeys((*asked.jobs, *checks)),))
            self._check(asked)
            self._record(ErasureRequested(asked.id, by, asked.jobs, asked.tenant, asked.user))
            if asked.tenant:
                self._ledger.salts.forget(asked.tenant)
            self._request = self._request or erasures.unfinished()
            request = erasures.named(asked.id)
            assert request
        if request.erased is None:
            return m.Erasure(request.seq, waits_for=self._obstacle)
        return m.Erasure(request.seq, True, request.erased)

    def _check(self, asked: m.Erase) -> None:
        state = self._ledger.cluster.state
        if sum(map(bool, (asked.jobs, asked.tenant, asked.user))) != 1:
            raise InvalidValue("name either jobs, a tenant or a user to erase")
        if asked.tenant or asked.user:
            self._ledger.finished_jobs.check_present()  # Or later erasures would wait behind it.
            who = _sender(asked.tenant, asked.user)
            has_objects = self._ledger.payload_refs.files.sent_by(who)
            if asked.tenant and asked.tenant not in state.accounts and not has_objects:
                raise InvalidValue(f"nothing was erased: there is no tenant {asked.tenant!r}")
            ending = filter(None, map(self._ledger.finished_jobs.get, state.postponed))
            works = [job.work for job in (*state.jobs.values(), *(each.job for each in ending))]
            if live := [work.id for work in works if _is_of(work, asked.tenant, asked.user)]:
                raise InvalidValue(
                    f"nothing was erased: {who} has unfinished jobs or sessions "
                    f"({len(live)}, such as {', '.join(live[:3])}). Cancel them, or wait for them."
                )
        for job in asked.jobs:
            if job in state.jobs or job in state.postponed:
                problem = f"job {job} has not finished. Cancel it, or wait for it."
            elif not (entry := self._ledger.finished_jobs.get(job)):
                problem = f"there is no job {job}"
            elif (session := entry.job.work.session) in state.jobs:
                problem = f"job {job} is a step of session {session}. Close that first."
            else:
                continue
            raise InvalidValue(f"nothing was erased: {problem}")

    def between_cycles(self, now: float) -> None:
        """The file can be scrubbed only while no transaction is open."""
        if self._scrub and not self._scrub.is_done and now >= self._retry:
            try:
                self._wait("" if self._scrub.step() else _READER, now)
            except OSError as error:
                self._wait(f"the log cannot be scrubbed: {error}", now)

    def step(self, now: float) -> None:
        """First in a cycle: files go before the commit, so all other holds must be on disk."""
        if not (request := self._request):
            return
        if self._scrub and self._scrub.is_done:
            if now < self._retry:
                return
            if obstacle := self._ledger.payload_refs.files.is_deleting(self._deleted_at):
                self._obstacle, self._retry = obstacle, now + _RETRY_READER_SECONDS
                return
            self._record(PayloadsErased(request.seq, self._jobs, (*self._tenants.values(),)))
            self.on_erased()
            self._request = self._ledger.erasures.unfinished()
            self._steps, self._scrub, self._obstacle = None, None, ""
        elif not self._scrub and now >= self._retry:
            self._steps, spent = self._steps or self._erase(request), 0
            try:
                for cost in self._steps:
                    if (spent := spent + cost) >= _CYCLE_BYTES:
                        return
            except OSError as error:
                self._steps = None
                self._wait(f"a file cannot be removed: {error}", now)
            except MissingSegment as error:
                self._steps = None
                self._wait(str(error), now)
            else:
                self._scrub, self._obstacle = self._ledger.scrub(), ""
                self._deleted_at = time.time()

    def _wait(self, obstacle: str, now: float) -> None:
        is_fault = obstacle not in ("", _READER)
        if is_fault and obstacle != self._obstacle:
            log.error("an erasure waits: %s", obstacle)
        self._obstacle = obstacle
        self._retry = now + (
            _RETRY_FAULT_SECONDS if is_fault else _RETRY_READER_SECONDS * bool(obstacle)
        )

    def _erase(self, request: ErasureRequest) -> Steps:
        home, self._jobs, tenant = self._home, 0, request.tenant
        user, copies = self._ledger.erasures.user_of(request.seq), home.code_folders()
        self._tenants = {tenant: ErasedFrom(tenant, prompts=True, whole=True)} if tenant else {}
        for entry in self._covered(request, user):
            if entry is None:
                yield _LOOK
            else:
                self._jobs += 1
                self._note_tenant(entry.job.work)
                yield from self._erase_job(entry, copies)
        if tenant or user:
            yield from self._erase_objects(_sender(tenant, user))
        yield from self._wipe_copies()
        caches = [folder for each in self._tenants.values() for folder in doom_caches(home, each)]
        for folder in dict.fromkeys((*caches, home.payloads, *copies)):
            if folder.is_dir():
                yield from (_FILE for _ in remove_doomed(folder))
                sync_folder(folder)

    def _note_tenant(self, work: Work) -> None:
        before = self._tenants.get(work.tenant)
        if not before or (work.traits.is_inference and not before.prompts):
            self._tenants[work.tenant] = ErasedFrom(work.tenant, work.traits.is_inference)

    def _erase_objects(self, sender: str) -> Steps:
        """Those that it has stored, and that no job holds."""
        payload_refs = self._ledger.payload_refs
        for digest in payload_refs.files.sent_by(sender):
            if not payload_refs.is_held(digest):
                payload_refs.files.delete(digest)
                payload_refs.files.forget_sender(digest, sender)
                payload_refs.deleted.add(digest)
            yield _FILE

    def _covered(self, request: ErasureRequest, user: str) -> Iterator[FinishedJob | None]:
        """None stands for a job that was looked at and passed over."""
        finished_jobs = self._ledger.finished_jobs
        named = set(self._ledger.erasures.jobs_of(request.seq))
        seq = 0 if request.tenant or user else request.seq
        for job in sorted(named):
            if entry := finished_jobs.get(job):
                seq = min(seq, entry.job.seq) if entry.job.session else seq
                yield entry
        while entries := finished_jobs.between(seq, request.seq, _PAGE):
            for entry in entries:
                work, seq = entry.job.work, entry.seq
                if request.tenant or user:
                    yield entry if _is_of(work, request.tenant, user) else None
                else:
                    yield entry if work.session in named and work.id not in named else None

    def _is_live(self, holder: str) -> bool:
        jobs = self._ledger.cluster.state.jobs
        return holder in jobs or holder.rpartition("/")[0] in jobs

    def _erase_job(self, entry: FinishedJob, copies: list[Path]) -> Steps:
        ledger, work = self._ledger, entry.job.work
        payload_refs, own = ledger.payload_refs, {ref.digest for ref in _own_files(entry.job)}
        shared = {ref.digest for ref in (*work.uses, work.snapshot) if ref}
        for digest in payload_refs.files_of(output_of(work.id)):
            payload_refs.files.delete(digest)
            payload_refs.drop(digest, output_of(work.id))
            yield _FILE
        ledger.job_keys.delete(work.id)
        ledger.unfetched.delete(work.id)
        cost = _JOB + ledger.inline.wipe(entry.job.seq, entry.seq) + ledger.output.wipe(work.id)
        # No cycle ends in here, so the holds that name its files outlast those files.
        for digest in own | shared | set(payload_refs.files_of(work.id)):
            # A dependent that has finished has no more use for a result.
            done = (
                [h for h in payload_refs.holders(digest) if not self._is_live(h)]
                if digest in own
                else []
            )
            payload_refs.drop(digest, work.id, *done)
            if not payload_refs.is_held(digest) and digest.isalnum():
                payload_refs.files.delete(digest)
                payload_refs.deleted.add(digest)
                for folder in copies if digest in shared else ():
                    doom(folder / digest, folder)
                cost += _FILE
        yield cost

    def _wipe_copies(self) -> Steps:
        """Of small payloads: a job needs those only until it finishes, whoever is being erased."""
        payload_refs, after = self._ledger.payload_refs, 0
        last = payload_refs.last_row()
        while after < last and (rows := payload_refs.copies(after, _PAGE)):
            after = rows[-1][0]
            spent = [row for row in rows if row[3] is not None and not self._is_live(row[1])]
            payload_refs.wipe({number: digest for number, _, digest, _ in spent})
            yield _PAGE * _LOOK + sum(size or _JOB for *_, size in spent)
