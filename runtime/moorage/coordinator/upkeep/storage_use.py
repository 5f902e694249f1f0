"""How much the coordinator keeps for each tenant that has a quota of storage.

It is counted from the tables now and then, a little in each cycle. What arrives meanwhile is added.
"""

from collections import Counter
from collections.abc import Iterator

from moorage.coordinator.job_files import outputs_of
from moorage.core.state.records import Job
from moorage.store.ledger import Ledger
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import is_file, tag_of

_PAGE = 200
_SOON_SECONDS, _USUALLY_SECONDS = 1.0, 60.0
_DUTY = 10


def _shared_by(job: Job) -> dict[str, int]:
    refs = *job.work.uses, job.work.snapshot, *outputs_of(job)
    return {ref.digest: ref.size for ref in refs if ref}


class StorageUse:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._state = ledger, ledger.cluster.state
        self._counted: dict[str, int] = {}
        self._results, self._inputs = Counter[str](), Counter[str]()
        """Since the count. Some of those inputs may be gone again."""
        self._uploads: set[tuple[str, Ref]] = set()
        """Those among the inputs."""
        self._round: Iterator[None] | None = None
        self._began = self._ended = self._took = 0.0
        self._has_checkpoints = False
        self.is_stale = True

    @property
    def is_counting(self) -> bool:
        return self._round is not None

    def _quota(self, tenant: str) -> int | None:
        return self._ledger.cluster.accounts.allowance_of(tenant).storage

    def of(self, tenant: str) -> int | None:
        """None unless it has been counted."""
        is_known = self._quota(tenant) is not None and tenant in self._counted
        return self._stored(tenant) if is_known else None

    def _stored(self, tenant: str) -> int:
        return self._counted.get(tenant, 0) + self._results[tenant] + self._inputs[tenant]

    def take_input(self, tenant: str, size: int) -> str:
        """Why the tenant may not store that much more. Otherwise it is counted."""
        if (quota := self._quota(tenant)) is None:
            return ""
        if (stored := self._stored(tenant)) + size > quota:
            return (
                f"the tenant {tenant} stores {show_bytes(stored)}, and {show_bytes(size)} more "
                f"would pass its quota of {show_bytes(quota)}. Erase some jobs, or wait for the "
                "retention to delete those that were fetched."
            )
        self._inputs[tenant] += size
        return ""

    def take_upload(self, tenant: str, ref: Ref) -> str:
        """Likewise. One that begins again is counted once."""
        if (tenant, ref) in self._uploads or self._quota(tenant) is None:
            return ""
        if not (problem := self.take_input(tenant, ref.size)):
            self._uploads.add((tenant, ref))
        return problem

    def take_result(self, tenant: str, size: int, anyway: bool = False) -> str:
        """Likewise, worded as an overrun. Only what is sure to be stored counts against it."""
        if (quota := self._quota(tenant)) is None:
            return ""
        stored = self._counted.get(tenant, 0) + self._results[tenant] + size
        if stored > quota and not anyway:
            return (
                f"its tenant's storage: its limit is {show_bytes(quota)}, and it reached "
                f"{show_bytes(stored)}"
            )
        self._results[tenant] += size
        return ""

    def note_checkpoint(self, tenant: str) -> None:
        """It replaces another, so only a count can tell what it adds."""
        self._has_checkpoints |= self._quota(tenant) is not None

    def step(self, now: float) -> None:
        if self._round:
            if next(self._round, True):
                self._round, self._ended, self._took = None, now, now - self._began
        elif any(self._quota(tenant) is not None for tenant in self._state.allowances) and (
            self.is_stale or now >= self._ended + max(self._pause(), _DUTY * self._took)
        ):
            self._round, self._began, self.is_stale = self._count(), now, False
            self._has_checkpoints = False

    def _pause(self) -> float:
        tenants = {*self._results, *self._inputs}
        is_near = any(2 * self._stored(each) > (self._quota(each) or 0) for each in tenants)
        return _SOON_SECONDS if is_near or self._has_checkpoints else _USUALLY_SECONDS

    def _count(self) -> Iterator[None]:
        ledger, state = self._ledger, self._state
        results, inputs = self._results.copy(), self._inputs.copy()
        uploads = self._uploads.copy()
        tenants = [
            t for t in {*state.accounts, *state.allowances, *inputs} if self._quota(t) is not None
        ]
        own, shared = dict.fromkeys(tenants, 0), {tenant: dict[str, int]() for tenant in tenants}
        seq, end = state.expired_through, state.seq + 1
        for tenant in tenants:
            own[tenant] += ledger.unfetched.size_past(tenant, seq)
        for number, job in enumerate([j for j in state.jobs.values() if j.work.tenant in own], 1):
            own[job.work.tenant] += self._of_unfinished(job)
            shared[job.work.tenant] |= _shared_by(job)
            if not number % _PAGE:
                yield
        while entries := ledger.finished_jobs.between(seq, end, _PAGE):
            for entry in entries:
                work, ending, seq = entry.job.work, entry.outcome.ending, entry.seq
                if work.tenant in own and not ledger.erasures.of(entry):
                    result = ending.payload.size if ending and ending.payload else 0
                    kept = result + (0 if is_file(work.input) else work.input.size)
                    own[work.tenant] += kept + ledger.output.stored_size(work.id)
                    shared[work.tenant] |= _shared_by(entry.job)
            yield
        yield from self._add_objects(shared)
        self._counted = {tenant: own[tenant] + sum(shared[tenant].values()) for tenant in tenants}
        self._results -= results
        self._inputs -= inputs
        self._uploads -= uploads

    def _of_unfinished(self, job: Job) -> int:
        size = 0 if is_file(job.work.input) and self._was_sent(job) else job.work.input.size
        if (session := job.session) and session.checkpoint:
            size += session.checkpoint.size + session.pack_bytes
        return size + (self._ledger.output.stored_size(job.work.id) if job.attempts else 0)

    def _was_sent(self, job: Job) -> bool:
        """Then it is counted among the tenant's objects."""
        files, work = self._ledger.payload_refs.files, job.work
        return files.was_sent_by(work.input.digest, f"tenant {work.tenant}")

    def _add_objects(self, sizes: dict[str, dict[str, int]]) -> Iterator[None]:
        """The files that each tenant has sent, whether or not a job uses them."""
        files = self._ledger.payload_refs.files
        tenants = {tag_of(f"tenant {tenant}"): tenant for tenant in sizes}
        for number, (digest, tag) in enumerate(files.senders(), 1):
            if tag in tenants and (size := files.size_of(digest)):
                sizes[tenants[tag]][digest] = size
            if not number % _PAGE:
                yield
