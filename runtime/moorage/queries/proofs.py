"""Answers that prove something: a checkpoint of this moment, and proofs within its tree."""

import contextlib

import msgspec
from msgspec.structs import replace

from moorage.core.state.records import endings_with_files
from moorage.queries import answers
from moorage.receipts import leaves, merkle
from moorage.receipts.layout import (
    SHOWN_BYTES,
    SHOWN_WITH_CLASS,
    ProvenJob,
    Shown,
    SignedSalt,
    salt_statement,
)
from moorage.receipts.tree import JobTree
from moorage.store import listings
from moorage.store.records import Records
from moorage.store.signing import signed_heads
from moorage.store.signing.signing_key import SigningKey
from moorage.store.tables.finished_records import FinishedJob
from moorage_protocol.errors import InvalidValue, PayloadError
from moorage_protocol.model.keys import Key
from moorage_protocol.model.process_spec import decode_launch
from moorage_protocol.payloads.payload_store import SALT, first_part, is_file
from moorage_protocol.wire import messages as m


def _is_plain_command(entry: FinishedJob, data: bytes) -> bool:
    """Whether its input can be shown: it has no variables, and names no other job."""
    work = entry.job.work
    if work.kind != "command" or work.has_env or len(data) > SHOWN_BYTES:
        return False
    with contextlib.suppress(PayloadError, ValueError, RecursionError):
        launch = decode_launch(first_part(data))
        return not (launch.env or launch.sealed_env or launch.inputs)
    return False


class Proofs:
    def __init__(self, records: Records, key: SigningKey | None) -> None:
        self._records, self._key = records, key
        self.tree = JobTree(records)

    def answer(self, request: int, question: m.ProofRequest, asker: Key | None) -> m.Answer:
        """Raises what `answers.guarded` turns into a problem."""
        head = self.tree.head()
        if isinstance(question, m.GetCheckpoint):
            if not self._key:
                raise InvalidValue("nothing can be signed without the signing key")
            text = signed_heads.sign(self._records.head, head, self._key).text()
            return m.Answer(request, checkpoint=text)
        if question.size > head.size:
            raise InvalidValue(
                f"the checkpoint has {question.size} finished jobs, and this log only {head.size}"
            )
        if isinstance(question, m.GetConsistency):
            spans = merkle.consistency(min(question.old, question.size), question.size)
            return m.Answer(request, proof=self.tree.proof(spans))
        return m.Answer(request, receipt=msgspec.json.encode(self._proven(question, asker)))

    def _proven(self, asked: m.GetReceipt, asker: Key | None) -> ProvenJob:
        records, scope = self._records, asker.scope if asker else ""
        entry = answers.find(records, asked.job, scope)
        if not isinstance(entry, FinishedJob):
            text = f"job {entry.work.id} has not finished, and only then has it a receipt"
            raise answers.Unanswerable(m.Problem("unfinished", text))
        if (index := self.tree.index_of(entry.seq)) >= asked.size:
            text = f"job {entry.job.work.id} finished after the latest checkpoint was signed"
            raise answers.Unanswerable(m.Problem("unfinished", text))
        work, leaf, shown = entry.job.work, self.tree.leaves.of(entry), Shown()
        may_read = not (asker and asker.role == "auditor")
        if may_read and not (records.erasures.of(entry) or records.has_expired(entry)):
            shown = self._from_payloads(entry, leaf)
        if leaf.environment:
            state, attempt = records.cluster.state, leaves.last_attempt(entry.job)
            report = state.reports[attempt.placed.report] if attempt else None
            shown = replace(shown, packages=(*leaves.packages_of(state.needs[work.needs], report),))
        earlier = leaves.earlier_jobs(work) if asked.steps else ()
        if earlier and (not scope or all(records.tenant_of(job) == scope for job in earlier)):
            shown = replace(shown, after=earlier)
        proof = self.tree.proof(merkle.inclusion(index, asked.size))
        return ProvenJob(leaf, shown, index, tuple(each.hex() for each in proof))

    def _from_payloads(self, entry: FinishedJob, leaf: leaves.Leaf) -> Shown:
        """A copy of the log may have none of them."""
        records, job, shown = self._records, entry.job, Shown()
        if (data := records.inline.get(job.seq)) and _is_plain_command(entry, data):
            shown = replace(shown, input=data)
        with contextlib.suppress(PayloadError):
            shown = self._with_result(shown, entry)
        with contextlib.suppress(PayloadError):
            if leaf.output:
                output = records.output.listing(job.work.id, job.attempts[-1].ticket)
                shown = replace(shown, output=output)
        bundles = filter(None, (ending.outputs for ending in endings_with_files(job)))
        found = [listings.of_bundle(records.payload_refs.files, ref) for ref in bundles]
        return replace(shown, files=(*filter(None, found),)) if found and all(found) else shown

    def _with_result(self, shown: Shown, entry: FinishedJob) -> Shown:
        """An error is left out: its traceback tells more than its owner may mean to."""
        ending = entry.outcome.ending
        if entry.outcome.state != "succeeded" or not (ending and (ref := ending.payload)):
            return shown
        if is_file(ref):
            data: bytes | None = self._records.payload_refs.files.start(ref)[:SALT]
        else:
            data = self._records.inline.get(entry.seq)
        if data and ref.size <= (SHOWN_WITH_CLASS if b"_make_skeleton" in data else SHOWN_BYTES):
            return replace(shown, result=data)
        if not (data and self._key):
            return shown
        salt = data[:SALT].hex()
        signature = self._key.sign(salt_statement(ref.digest, salt))
        return replace(shown, result_salt=SignedSalt(salt, signature))
