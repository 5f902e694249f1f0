"""Which payload files a key may name or fetch. Knowing a digest is not enough: the log has it."""

import contextlib

from moorage.coordinator.upkeep.retention import state_of, steps_of
from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles, is_file
from moorage_protocol.wire.transfer_messages import Request, Touch

_HOLDERS = 50
OWNER = Key("", "admin", "")
"""Stands for whoever has shown the state directory's token."""


def sender_of(key: Key) -> str:
    return f"worker {key.name}" if key.role == "worker" else f"tenant {key.tenant}"


def note_sender(files: PayloadFiles, key: Key, request: Request) -> None:
    ref = request.ref
    if key is not OWNER:
        files.note_sender(ref.digest, sender_of(key))
        if key.role != "worker":
            files.note_senders(ref, key.tenant, key.name)
    elif isinstance(request, Touch) and request.user:
        files.note_senders(ref, request.tenant, request.user)


def may_name(ledger: Ledger, key: Key | None, ref: Ref) -> bool:
    """A file that it sent; or for a client, one that a job of its tenant holds."""
    if key is None or key.role == "admin":
        return True
    if key.role == "auditor" or not ref.digest.isalnum():
        return False
    if ledger.payload_refs.files.was_sent_by(ref.digest, sender_of(key)):
        return True
    holders = ledger.payload_refs.holders(ref.digest)[-_HOLDERS:] if key.role == "client" else []
    with contextlib.suppress(MissingSegment):
        return any(ledger.tenant_of(each.partition("/")[0]) == key.tenant for each in holders[::-1])
    return False


def has_sent(ledger: Ledger, key: Key | None, ref: Ref) -> bool:
    return ledger.payload_refs.files.has(ref) and may_name(ledger, key, ref)


def digests_for(ledger: Ledger, job: Job) -> set[str]:
    """The files that an attempt at the job may read."""
    work = job.work
    holders = []
    if (
        is_file(work.input)
        or work.uses
        or work.snapshot
        or work.after
        or work.has_outputs
        or job.text
    ):
        holders.append(work.id)
    if job.session:
        holders += steps_of(work.id), state_of(work.id)
    elif job.text and work.session:
        holders.append(state_of(work.session))
    held = {digest for holder in holders for digest in ledger.payload_refs.files_of(holder)}
    return held | {work.snapshot.digest} if job.range_end and work.snapshot else held


def files_for(ledger: Ledger, job: Job) -> tuple[Ref, ...]:
    """Without those that are gone, which the attempt then reports."""
    work, found = job.work, []
    has_files = is_file(work.input) or work.uses or work.after or work.has_outputs
    if not (has_files or job.text or job.session):
        return (work.snapshot,) if work.snapshot else ()  # Most jobs, and it spares a query.
    for digest in sorted(digests_for(ledger, job)):
        if (size := ledger.payload_refs.files.size_of(digest)) is not None:
            found.append(Ref(digest, size))
    return tuple(found)


def may_fetch(ledger: Ledger, key: Key, ref: Ref, job_id: str) -> bool:
    """A worker gets only what its own running attempts read, and what it is told to prefetch."""
    if key.role != "worker":
        return may_name(ledger, key, ref)
    state = ledger.cluster.state
    if not (job := state.jobs.get(job_id)):
        return False
    workers = map(state.workers.get, state.readers_of(job))
    is_there = any(worker and worker.offer.key == key.name for worker in workers)
    return is_there and ref.digest in digests_for(ledger, job)
