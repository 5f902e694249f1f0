"""What questions are answered from: a log's state and its tables, with or without a coordinator."""

from collections.abc import Iterator

from moorage.core.state import clock_steps
from moorage.core.state.cluster import Cluster
from moorage.store.backend import StoreConnection
from moorage.store.event_log import Head, row_with, rows
from moorage.store.history.job_index import JobIndex
from moorage.store.history.segments import History
from moorage.store.tables.erasures import Erasures
from moorage.store.tables.finished_records import FinishedJob
from moorage.store.tables.job_output import OutputStore
from moorage.store.tables.payload_refs import PayloadRefs
from moorage.store.tables.small_payloads import InlinePayloads
from moorage.store.tables.tree_blocks import TreeBlocks
from moorage.store.tables.unfetched import Unfetched
from moorage_protocol.payloads.payload_store import PayloadFiles


class Records:
    cluster: Cluster
    head: Head
    bucket = "", ""
    """Where large payloads are, and why that does not answer, as a running coordinator knows."""

    def __init__(
        self,
        db: StoreConnection,
        files: PayloadFiles,
        history: History | None,
        index: StoreConnection | None = None,
    ) -> None:
        """`index` has the tables that the log rebuilds, if those in `db` cannot be used."""
        self._db, self.history = db, history
        self.finished_jobs = JobIndex(index or db, history)
        self.tree_blocks = TreeBlocks(index or db)
        self.erasures = Erasures(index or db)
        self.payload_refs = PayloadRefs(db, files)
        self.inline = InlinePayloads(db, self.payload_refs)
        self.output = OutputStore(db, self.payload_refs)
        self.unfetched = Unfetched(db, self.finished_jobs.live)

    def batch_with(self, seq: int) -> bytes:
        """The stored batch that has this event, unchecked."""
        return row_with(self._db, self.history, seq)[2]

    def batches_after(self, seq: int, through: int) -> Iterator[tuple[int, bytes]]:
        """The stored batches that start between two events, unchecked, each after its start."""
        return ((first, body) for first, _, body in rows(self._db, self.history, seq, through))

    def tenant_of(self, job_id: str) -> str | None:
        if job := self.cluster.state.jobs.get(job_id):
            return job.work.tenant
        entry = self.finished_jobs.get(job_id)
        return entry.job.work.tenant if entry else None

    def has_expired(self, entry: FinishedJob) -> bool:
        is_past = entry.seq <= self.cluster.state.expired_through
        return is_past and not self.unfetched.get(entry.job.work.id)

    def expiry_of(self, entry: FinishedJob) -> int | None:
        """None while it waits to be fetched."""
        state = self.cluster.state
        (since,) = self.unfetched.get(entry.job.work.id) or (entry.time,)
        return None if since is None else clock_steps.later(state, since, state.retention_ms)
