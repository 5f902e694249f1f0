"""Answers to clients' questions. Nothing here changes the state or the log."""

import heapq
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from moorage.core.explain.jobs import (
    absent_infos,
    explain_job,
    explain_needs,
    job_info,
    tenant_infos,
    worker_info,
)
from moorage.core.explain.pool_text import pool_infos
from moorage.core.policy import absences
from moorage.core.state.records import Job, state_of
from moorage.queries import dashboard
from moorage.store.copies import remote_copy
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage.store.records import Records
from moorage.store.tables.finished_records import FinishedJob
from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, PayloadError
from moorage_protocol.format.dates import show_time
from moorage_protocol.format.text import normal
from moorage_protocol.model.views import (
    FINAL_STATES,
    JOB_STATES,
    UNFETCHED,
    Explanation,
    JobInfo,
    OutputPage,
    PoolInfo,
    Status,
)
from moorage_protocol.model.work import Work
from moorage_protocol.payloads.payload_store import first_span
from moorage_protocol.wire import messages as m

_PAGE = 1000
_CHAIN = 20
_SCAN = 20_000
"""A listing looks at no more finished jobs than this in one turn, so that it delays nobody."""


class Unanswerable(Exception):
    def __init__(self, problem: m.Problem) -> None:
        self.problem = problem


def _expiry(records: Records, entry: FinishedJob, what: str) -> m.Problem | None:
    if request := records.erasures.of(entry):
        text = f"the {what} of job {entry.job.work.id} was erased by {request.by}"
        return m.Problem("erased", f"{text} (event {request.seq})")
    if not records.has_expired(entry):
        return None
    return m.Problem("expired", f"the {what} of job {entry.job.work.id} is past its retention")


def _explained(records: Records, entry: FinishedJob, error: str = "") -> Explanation:
    return explain_job(records.cluster, entry.job, entry.outcome, entry.time, error)


def finished(records: Records, entry: FinishedJob) -> m.Finished:
    job_id, outcome = entry.job.work.id, entry.outcome
    if outcome.dependency and outcome.dependency == entry.job.work.session:
        return _too_late(records, entry)
    data = None
    if outcome.ending and (outcome.ending.payload or records.erasures.of(entry)):
        if problem := _expiry(records, entry, "result"):
            return m.Finished(job_id, outcome, problem=problem)
        data = records.inline.get(entry.seq)
        if outcome.state == "succeeded":
            return m.Finished(job_id, outcome, data)
    if outcome.state in ("succeeded", "cancelled"):
        return m.Finished(job_id, outcome)
    error = _error_text(records, entry) if outcome.dependency else ""
    return m.Finished(job_id, outcome, data, _explained(records, entry, error))


def _too_late(records: Records, call: FinishedJob) -> m.Finished:
    """A call that its session did not live to take fails as the session did."""
    job_id, session = call.job.work.id, records.finished_jobs.get_if_there(call.outcome.dependency)
    if session and session.outcome.state in ("failed", "refused"):
        return replace(finished(records, session), job=job_id)
    text = f"session {call.outcome.dependency} is being closed or cancelled"
    if session:
        text = _explained(records, session).summary
    return m.Finished(job_id, call.outcome, problem=m.Problem("closed", text))


def _work(found: Job | FinishedJob) -> Work:
    return found.work if isinstance(found, Job) else found.job.work


def find(records: Records, name: str, scope: str, session: bool = False) -> Job | FinishedJob:
    """A job by its id, or by a start or end that only its id has; or if unfinished, by name.

    With a `scope`, the jobs of other tenants do not exist.
    """
    live, name, part = records.cluster.state.jobs, normal(name), name.strip().lower()

    def visible(job_id: str) -> Job | FinishedJob | None:
        found = live.get(job_id) or records.finished_jobs.get(job_id)
        return found if found and scope in ("", _work(found).tenant) else None

    if found := visible(part):
        return found
    ids = [job for job in live if job.startswith(part) or job.endswith(part)] if part else []
    ids += records.finished_jobs.ids_like(part, 100 if scope else 5) if part else []
    named = (records.cluster.sessions.live if session else live).values()
    same = [job.work.id for job in named if normal(job.work.name) == name and not job.work.session]
    ids = [*filter(visible, same)] or [*filter(visible, ids)]
    if len(ids) == 1:
        return find(records, ids[0], scope)
    if ids:
        text = f"{name!r} could be any of {', '.join(ids[:5])}. Ids differ most at their end."
        raise Unanswerable(m.Problem("invalid", text))
    text = f"there is no job {name!r}"
    if not re.fullmatch(r"\d\w*", part):
        text += ". A name finds only an unfinished job; `moorage jobs --name` lists the others."
    raise Unanswerable(m.Problem("unknown", text))


def _info(records: Records, found: Job | FinishedJob) -> JobInfo:
    if isinstance(found, Job):
        info = job_info(records.cluster, found)
        needs_worker = found.phase == "queued" and not found.work.traits.runs_in_parent
        if needs_worker and absences.awaited(records.cluster, found):
            return replace(info, cause="waits for an absent worker")
        return info
    info = job_info(records.cluster, found.job, found.outcome, found.time)
    if records.erasures.of(found) or not found.job.attempts:
        return info
    expires = records.expiry_of(found)
    return replace(info, expires=expires, unfetched=expires is None)


def _error_text(records: Records, entry: FinishedJob) -> str:
    """The job's own error; or if it failed with another, what became of the first to fail."""
    first = entry
    for _ in range(_CHAIN):
        dependency = first.outcome.dependency
        if not dependency or not (earlier := records.finished_jobs.get_if_there(dependency)):
            break
        first = earlier
    text = _stored_error(records, first)
    if first is entry:
        return text
    return f"{_explained(records, first).summary}\n{text}"


def _stored_error(records: Records, entry: FinishedJob) -> str:
    ending = entry.outcome.ending
    if entry.outcome.state != "failed" or not ending or not ending.payload:
        return ""
    if (problem := _expiry(records, entry, "error")) and problem.kind == "erased":
        return problem.text
    try:
        data, files = records.inline.get(entry.seq), records.payload_refs.files
        if data is None and (ending.payload.size > limits.MIB or files.is_in_bucket):
            # Reading and hashing all that the exception holds would stop everyone for seconds.
            start = memoryview(files.start(ending.payload))
            text = start[first_span(start)][: limits.INLINE_PAYLOAD]
        else:
            text = files.load(ending.payload, data)[0]
    except PayloadError:
        return ""
    return bytes(text).decode(errors="replace")


def _explain(records: Records, question: m.GetExplanation, scope: str) -> Explanation:
    if question.needs is not None:
        return explain_needs(records.cluster, Needs(**question.needs.given()))
    found = find(records, question.job or "", scope)
    if isinstance(found, Job):
        return explain_job(records.cluster, found, None, None)
    explanation = _explained(records, found, _error_text(records, found))
    if request := records.erasures.of(found):
        note = f"Its input, result and output were erased by {request.by} (event {request.seq})."
        return replace(explanation, reasons=(*explanation.reasons, note))
    if not isinstance(records, Ledger):  # A log alone does not say what was fetched.
        return explanation
    info = _info(records, found)
    until = "somebody fetches them" if info.unfetched else info.expires and show_time(info.expires)
    kept = until and f"until {until}"
    kept = "no longer" if kept and records.has_expired(found) else kept or ""
    return replace(explanation, job=info, kept=kept)


def _status(records: Records, scope: str) -> Status:
    state = records.cluster.state
    counts = Counter(state.finished)
    counts.update(map(state_of, state.jobs.values()))
    loads = records.cluster.fleet.loads.values()
    present = [load for load in loads if load.worker.phase == "present"]
    results, unfetched, size = records.unfetched.totals(scope, state.expired_through, state.time)
    return Status(
        release=limits.RELEASE,
        log=records.head.log,
        epoch=state.epoch,
        events=state.seq,
        pid=os.getpid(),
        workers=len(present),
        simulated_workers=sum(load.cls.report.device.simulated for load in present),
        jobs={name: counts[name] for name in (*JOB_STATES, *FINAL_STATES)},
        absent_workers=len(state.absent),
        retention_ms=state.retention_ms,
        results=results,
        unfetched=unfetched,
        unfetched_bytes=size,
        bucket=records.bucket[0],
        bucket_problem=records.bucket[1],
    )


def _jobs(records: Records, asked: m.GetJobs, scope: str) -> tuple[tuple[JobInfo, ...], int]:
    """The newest jobs that match, and where to go on from, or 0 if there are no more."""
    before, limit, tags = asked.before or 1 << 62, min(asked.limit, _PAGE), set(asked.tags)
    wanted_name, wanted_user = normal(asked.name), normal(asked.user)

    def wanted(state: str, name: str, user: str) -> bool:
        return (
            (not wanted_name or wanted_name == normal(name))
            and (not wanted_user or wanted_user == normal(user))
            and (not asked.states or state in asked.states or UNFETCHED in asked.states)
        )

    def has_rest(work: Work) -> bool:
        is_kind = work.terms is not None or not asked.sessions
        return is_kind and tags.issubset(map(normal, work.tags)) and scope in ("", work.tenant)

    found: dict[int, Job | FinishedJob] = {}
    floor = 0
    if not asked.states or set(asked.states) & {*FINAL_STATES, UNFETCHED}:
        rows = records.finished_jobs.newest(before, _SCAN)
        for count, row in enumerate(rows, 1):
            seq = row.submitted
            if wanted(row.state, row.name, row.user):
                entry = row.decode()
                is_wanted = not asked.states or entry.outcome.state in asked.states
                if has_rest(entry.job.work) and (is_wanted or not records.expiry_of(entry)):
                    found[seq] = entry
            if count == _SCAN or len(found) >= limit:
                floor = seq
                break
    for job in records.cluster.state.jobs.values():
        work = job.work
        state = state_of(job)
        in_range = floor < job.seq < before and (not asked.states or state in asked.states)
        if in_range and wanted(state, work.name, work.submitter) and has_rest(work):
            found[job.seq] = job
    newest = heapq.nlargest(limit, found)
    if newest and len(newest) == limit:
        floor = newest[-1]
    return tuple(_info(records, found[seq]) for seq in newest), floor


def _output(records: Records, asked: m.GetOutput, scope: str) -> OutputPage:
    found = find(records, asked.job, scope)
    if isinstance(found, FinishedJob) and (problem := _expiry(records, found, "output")):
        raise Unanswerable(problem)
    work = _work(found)
    try:
        chunks, more = records.output.read(work.id, asked.ticket, asked.offset, limits.MIB)
    except PayloadError as error:
        text = f"the output of job {work.id} cannot be read: {error}"
        raise Unanswerable(m.Problem("damaged", text)) from None
    is_over = isinstance(found, FinishedJob)
    is_result = work.kind == "command" and not work.has_outputs
    return OutputPage(tuple(chunks), more, is_over, is_over and is_result)


def _batches(records: Records, after: int) -> tuple[bytes, ...]:
    """Those that follow the event, up to about a megabyte."""
    found: list[bytes] = []
    size = 0
    while after < records.head.seq and size < limits.MIB and len(found) < _PAGE:
        found.append(body := records.batch_with(after + 1))
        size += len(body)
        after = remote_copy.last_of(body)
    return tuple(found)


def guarded(request: int, make: Callable[[], m.Answer]) -> m.Answer:
    try:
        return make()
    except Unanswerable as error:
        return m.Answer(request, error.problem)
    except MissingSegment as error:
        return m.Answer(request, m.Problem("damaged", str(error)))
    except InvalidValue as error:
        return m.Answer(request, m.Problem("invalid", str(error)))


def answer(records: Records, ask: m.Ask, scope: str = "") -> m.Answer:
    """`scope` is the only tenant whose jobs the asker may know of."""
    return guarded(ask.request, lambda: _answer(records, ask, scope))


def _pools(records: Records, scope: str) -> Iterator[PoolInfo]:
    """A key that is confined to a tenant does not see whose jobs the nodes are for."""
    for info in pool_infos(records.cluster.state):
        hidden = tuple(replace(node, job="") for node in info.nodes)
        yield replace(info, nodes=hidden) if scope else info


def _answer(records: Records, ask: m.Ask, scope: str) -> m.Answer:
    request, cluster = ask.request, records.cluster
    match question := ask.question:
        case m.GetStatus():
            return m.Answer(request, status=_status(records, scope))
        case m.GetTenants():
            return m.Answer(request, tenants=tenant_infos(cluster.state))
        case m.GetPools():
            return m.Answer(request, pools=tuple(_pools(records, scope)))
        case m.GetWorkers(absent):
            infos = [worker_info(load) for _, load in sorted(cluster.fleet.loads.items())]
            infos += absent_infos(cluster) if absent else ()
            return m.Answer(request, workers=tuple(infos))
        case m.GetJob(job, session):
            found = find(records, job, scope, session)
            return m.Answer(request, jobs=(_info(records, found),))
        case m.GetJobs():
            jobs, before = _jobs(records, question, scope)
            return m.Answer(request, jobs=jobs, before=before)
        case m.GetExplanation():
            return m.Answer(request, explanation=_explain(records, question, scope))
        case m.GetOutput():
            return m.Answer(request, output=_output(records, question, scope))
        case m.GetBatches(after):
            return m.Answer(request, batches=_batches(records, after))
        case (
            m.Erase()
            | m.GetKeys()
            | m.AddKey()
            | m.RevokeKey()
            | m.ConfirmKeys()
            | m.GetSecrets()
            | m.SetSecret()
            | m.DeleteSecret()
            | m.GetActivity()
            | m.Update()
            | m.SetSuspended()
            | m.GetSubmission()
            | m.GetCheckpoint()
            | m.GetConsistency()
            | m.GetReceipt()
            | m.GetUsage()
        ):
            raise InvalidValue("only a running coordinator can do that")
        case _:
            return m.Answer(request, finding=dashboard.survey(records, question, scope))
