"""Which payload files a key may name or fetch. Knowing a digest is not enough: the log has it."""

import contextlib
import os
from pathlib import Path

from moorage.coordinator.upkeep.retention import state_of, steps_of
from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles, is_file

_HOLDERS = 50


def receipt(files: PayloadFiles, key: Key, digest: str) -> Path:
    """An empty file beside a payload, which shows that this tenant or worker key sent it."""
    owner = f"worker {key.name}" if key.role == "worker" else f"tenant {key.tenant}"
    return files.receipt(digest, owner)


def may_name(ledger: Ledger, key: Key | None, ref: Ref) -> bool:
    """A file that it sent; or for a client, one that a job of its tenant holds."""
    if key is None or key.role == "admin":
        return True
    if key.role == "auditor" or not ref.digest.isalnum():
        return False
    if os.path.exists(receipt(ledger.payload_refs.files, key, ref.digest)):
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
        with contextlib.suppress(OSError):
            found.append(Ref(digest, ledger.payload_refs.files.path(digest).stat().st_size))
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
