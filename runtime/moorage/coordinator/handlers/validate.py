"""What is checked before anything from a peer becomes a fact."""

import hashlib
from typing import get_args

from moorage.coordinator.job_files import outputs_of
from moorage.core.policy import engine_sizing
from moorage.core.state.records import Job
from moorage.store.ledger import Ledger
from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.model.events import JobSubmitted
from moorage_protocol.model.inference import BLOCK, Dtype
from moorage_protocol.model.work import Final, Ref, Work
from moorage_protocol.payloads.payload_store import PayloadFiles, is_file
from moorage_protocol.wire.messages import Ended, Submit


def payload_problem(files: PayloadFiles, ref: Ref, data: bytes | None) -> str | None:
    if data is None:
        return None if is_file(ref) and files.has(ref) else "is not in the payload store"
    matches = 0 < len(data) == ref.size and hashlib.sha256(data).hexdigest() == ref.digest
    return None if matches else "does not match its digest"


def reading_problem(job: Job, ended: Ended) -> str | None:
    """The core must be able to decide on all that it is told."""
    ending, model, prompt = ended.ending, ended.model, ended.prompt
    if not model or not (ending.checkpoint if job.session else ending.payload and prompt):
        return "is incomplete"
    if {footprint.dtype for footprint in model.footprints} != set(get_args(Dtype)):
        return "lacks a footprint"
    if prompt and len(prompt.blocks) * BLOCK > prompt.tokens:
        return "has more blocks than tokens"
    try:
        engine_sizing.with_model(Needs(), model)
    except InvalidValue as error:
        return f"names an unknown need ({error})"[:200]
    return None


def check_kind(work: Work, needs: Needs) -> None:
    traits, is_text = work.traits, work.traits.is_inference
    if (
        traits.is_internal
        or bool(work.terms) != traits.has_state
        or (not traits.parent if work.session else traits.runs_in_parent)
        or bool(work.serving) != (is_text and not work.session)
        or (is_text and (work.memory or work.cpus or work.host_memory or work.service))
    ):
        raise InvalidValue("its kind does not agree with its other fields")
    if (work.gang or work.preemptible) and not traits.can_gang:
        raise InvalidValue("only a function or a command can be a gang, or preemptible")
    if (
        work.is_gated or work.retry_on or work.has_outputs or work.takes_files
    ) and not traits.can_gang:
        raise InvalidValue("only a function or a command can be held, have retry_on, or have files")
    if work.any_outcome > work.unread or not {*work.takes_files} <= {*work.after}:
        raise InvalidValue("its dependencies do not agree with its other fields")
    if (work.secrets or work.has_env) and (is_text or work.session):
        raise InvalidValue("only a job with a process of its own has variables and secrets")
    if work.gang and (work.service or (work.gang.one_process and not work.gang.same_host)):
        raise InvalidValue("a gang cannot be a service, and its one process needs one host")
    if (
        is_text
        and work.session
        and (work.after or needs.given().keys() - set(engine_sizing.MECHANISMS))
    ):
        raise InvalidValue("a turn runs in its order, with its chat's needs")


def _check_call(ledger: Ledger, work: Work) -> None:
    parent = ledger.cluster.state.jobs.get(work.session)
    if parent is None and (entry := ledger.finished_jobs.get(work.session)):
        parent = entry.job
    wanted = work.traits.parent
    if parent is None or parent.work.kind != wanted:
        raise InvalidValue(f"there is no {wanted} {work.session}")
    if parent.work.tenant != work.tenant:
        raise InvalidValue(f"session {work.session} belongs to the tenant {parent.work.tenant}")
    if work.memory or work.cpus or work.host_memory or work.priority or work.service:
        raise InvalidValue("a call runs in its turn, with what its session holds")
    if work.session in work.after:
        raise InvalidValue("a call cannot wait for its own session to end")


def check_work(ledger: Ledger, work: Work, code: set[str]) -> None:
    """All of a new job but its input and its dependencies.

    `code` has the snapshots that are known to be stored, and gains the job's.
    """
    state, files = ledger.cluster.state, ledger.payload_refs.files
    if ledger.shortage:
        raise InvalidValue(ledger.shortage)
    if work.needs not in state.needs:
        raise InvalidValue("its needs were never defined")
    check_kind(work, state.needs[work.needs])
    if work.session:
        _check_call(ledger, work)
    if work.uses and not all(map(files.has, work.uses)):
        raise InvalidValue("an object that it uses has expired or is in another cluster's store")
    if work.snapshot and work.snapshot.digest not in code:
        if not files.has(work.snapshot):
            raise InvalidValue("its code has just been erased or has expired. Submit it again.")
        code.add(work.snapshot.digest)


def take_in(ledger: Ledger, submit: Submit, code: set[str], workers_starting: bool) -> JobSubmitted:
    """Check a new job, and put its payloads under its hold. Raises before it changes anything."""
    work, state, payload_refs = submit.work, ledger.cluster.state, ledger.payload_refs
    check_work(ledger, work, code)
    if problem := payload_problem(payload_refs.files, work.input, submit.data):
        raise InvalidValue(f"its input {problem}")
    for other in work.takes_files:
        entry = ledger.finished_jobs.get(other)
        if (giver := entry.job if entry else state.jobs.get(other)) and not giver.work.has_outputs:
            raise InvalidValue(f"it takes the files of job {other}, which has declared no outputs")
    shared = (*work.uses, work.snapshot) if work.snapshot else work.uses
    settled: list[tuple[str, Final]] = []
    results: list[tuple[Ref, bytes | None]] = []
    for place, other in enumerate(work.after):
        if other in state.jobs:
            continue
        if (entry := ledger.finished_jobs.get(other)) is None:
            raise InvalidValue(f"it depends on job {other}, which this cluster does not know")
        settled.append((other, entry.outcome.state))
        ending = entry.outcome.ending
        is_read = work.traits.takes_results and place >= work.unread
        ref = ending.payload if is_read and ending and ending.status == "succeeded" else None
        outputs = outputs_of(entry.job) if other in work.takes_files else ()
        if ref or outputs:
            if ledger.erasures.of(entry):
                raise InvalidValue(f"it depends on job {other}, whose result was erased")
            if ledger.has_expired(entry):
                raise InvalidValue(f"it depends on job {other}, whose result has expired")
            results += [(ref, ledger.inline.get(entry.seq))] if ref else []
            results += ((each, None) for each in outputs)
    for ref in shared if submit.data else (work.input, *shared):
        payload_refs.add(work.id, ref)
    for ref, data in results:
        payload_refs.share([work.id], ref, data)
    takes_large = bool(results) and max(ref.size for ref, _ in results) >= limits.LARGE_INPUT
    return JobSubmitted(work, tuple(settled), workers_starting, takes_large)
