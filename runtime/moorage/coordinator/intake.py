"""What is checked before anything from a peer becomes a fact."""

import hashlib

from moorage.log.ledger import Ledger
from moorage_protocol.errors import InvalidValue
from moorage_protocol.events import JobSubmitted
from moorage_protocol.messages import Submit
from moorage_protocol.payloads import PayloadFiles, is_file
from moorage_protocol.work import Final, Ref, Work


def payload_problem(files: PayloadFiles, ref: Ref, data: bytes | None) -> str | None:
    if data is None:
        return None if is_file(ref) and files.has(ref) else "is not in the payload store"
    matches = 0 < len(data) == ref.size and hashlib.sha256(data).hexdigest() == ref.digest
    return None if matches else "does not match its digest"


def _check_call(ledger: Ledger, work: Work) -> None:
    host = ledger.cluster.state.jobs.get(work.session)
    if host is None and (entry := ledger.archive.get(work.session)):
        host = entry.job
    if host is None or host.session is None:
        raise InvalidValue(f"there is no session {work.session}")
    if host.work.tenant != work.tenant:
        raise InvalidValue(f"session {work.session} belongs to the tenant {host.work.tenant}")
    if work.memory or work.cpus or work.host_memory or work.priority or work.service:
        raise InvalidValue("a call runs in its turn, with what its session holds")
    if work.session in work.after:
        raise InvalidValue("a call cannot wait for its own session to end")


def take_in(ledger: Ledger, submit: Submit) -> JobSubmitted:
    """Check a new job, and put its payloads under its hold. Raises before it changes anything."""
    work, state, holdings = submit.work, ledger.cluster.state, ledger.holdings
    if work.needs not in state.needs:
        raise InvalidValue("its needs were never defined")
    if (work.kind == "session") != bool(work.terms) or (work.kind == "call") != bool(work.session):
        raise InvalidValue("its kind does not agree with its other fields")
    if work.session:
        _check_call(ledger, work)
    if problem := payload_problem(holdings.files, work.input, submit.data):
        raise InvalidValue(f"its input {problem}")
    shared = (*work.uses, work.snapshot) if work.snapshot else work.uses
    if not all(map(holdings.files.has, shared)):
        raise InvalidValue("an object that it uses has expired or is in another cluster's store")
    settled: list[tuple[str, Final]] = []
    results: list[tuple[Ref, bytes | None]] = []
    for other in work.after:
        if other in state.jobs:
            continue
        if (entry := ledger.archive.get(other)) is None:
            raise InvalidValue(f"it depends on job {other}, which this cluster does not know")
        settled.append((other, entry.outcome.state))
        ending = entry.outcome.ending
        if work.kind != "command" and ending and ending.status == "succeeded" and ending.payload:
            if entry.seq <= state.expired_through:
                raise InvalidValue(f"it depends on job {other}, whose result has expired")
            results.append((ending.payload, ledger.inline.get(entry.seq)))
    for ref in shared if submit.data else (work.input, *shared):
        holdings.add(work.id, ref)
    for ref, data in results:
        holdings.add(work.id, ref, data)
    return JobSubmitted(work, tuple(settled))
