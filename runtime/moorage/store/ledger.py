"""The state and the disk, kept in step: facts go in, decisions come out, a commit ends a batch."""

import sqlite3
from collections.abc import Callable, Collection

import msgspec

from moorage.core.policy.decide import decide
from moorage.core.state.apply import apply
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage.store import event_log, snapshots
from moorage.store.backend import StoreConnection
from moorage.store.folding import fold
from moorage.store.history.segments import History
from moorage.store.postgres.writer import OldViews, PostgresWriter
from moorage.store.records import Records
from moorage.store.sealing.sealed_history import SealedHistory
from moorage.store.sqlite.secure_delete import FileScrub, Scrub
from moorage.store.tables import definitions
from moorage.store.tables.checks import Checks
from moorage.store.tables.finished_records import (
    FinishedJob,
    FinishedRange,
    about_to_finish,
    about_to_succeed,
)
from moorage.store.tables.job_keys import JobKeys
from moorage.store.tables.secrets import Secrets
from moorage.store.tenant_salts import Salts
from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.state_dir import Home
from moorage_protocol.ids import new_id
from moorage_protocol.model.columns import Payloads
from moorage_protocol.model.events import (
    AttemptEnded,
    ErasureRequested,
    Event,
    JobFinished,
    JobSubmitted,
    PayloadsErased,
)
from moorage_protocol.model.ranges import AttemptsSucceeded, Entry, JobsSubmitted, JobsSucceeded
from moorage_protocol.payloads.payload_store import PayloadFiles

SNAPSHOT_EVENTS = 50_000


class Decided(msgspec.Struct, gc=False):
    """All that followed from one fact. The state is already as these decisions leave it."""

    first: int
    """The number of the first decision."""
    decisions: list[Entry]
    finished: dict[str, tuple[FinishedJob, Collection[str]]]
    """By id, the jobs that have left the state, each with the jobs that waited for it."""
    succeeded: FinishedRange | None = None
    """Those that have left it as a range. Nothing waited for them."""


class Ledger(Records):
    """After any error from the database, the state is ahead of the disk: open a new ledger."""

    def __init__(
        self,
        db: StoreConnection,
        files: PayloadFiles,
        followed: snapshots.Position | None = None,
        pause: Callable[[], None] = lambda: None,
        history: History | None = None,
    ) -> None:
        """`followed` is where a standby has got to. `pause` is called during long work."""
        db.execute("BEGIN IMMEDIATE")
        super().__init__(db, files, history or Home(files.folder.parent).history)
        self._pause = pause
        self._events: list[Entry] = []
        self._snapshot: snapshots.Writing | None = None
        self._wants_snapshot = False
        self.job_keys = JobKeys(db)
        self.checks = Checks(db)
        self.salts = Salts(db)
        self.secrets = Secrets(db)
        self.shortage = ""
        """Why no new work is taken, while a disk is nearly full."""
        if not (start := snapshots.starting_point(db, followed)):
            snapshots.discard(db)  # It vouches for the index.
            self.finished_jobs.clear()
            self.tree_blocks.clear()
            self.erasures.clear()
        self.cluster, self.head = start or (Cluster(), event_log.Head(log=new_id()))
        definitions.attach(db, self.cluster.definitions)
        self._snapshot_at = self.head.seq
        self._replay(pause)
        self.sealed = SealedHistory(db, self.finished_jobs)

    def _replay(self, pause: Callable[[], None]) -> None:
        for batch, self.head in event_log.read_stored(self._db, self.head, self.history):  # noqa: B020
            fold(self.cluster, batch, (self.finished_jobs.live, self.erasures))
            definitions.write(self._db, self.cluster.definitions)
            pause()
        event_log.check_end(self._db, self.head)

    def _finish(
        self, event: JobFinished, data: bytes | None
    ) -> tuple[FinishedJob, Collection[str]]:
        """Before it is applied."""
        cluster, entry = self.cluster, about_to_finish(self.cluster, event)
        self.finished_jobs.live.add(entry)
        self.inline.forget(entry.job.seq)
        if data and (ending := event.outcome.ending) and ending.payload:
            self.inline.add(entry.seq, data)
        is_postponed = event.job in cluster.state.postponed
        return entry, () if is_postponed else tuple(cluster.dependents.of.get(event.job, ()))

    def begin(self, now: int) -> None:
        """Open the next batch. Its time never runs backwards, whatever the clock does."""
        if not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")
        if not self._events:
            self.cluster.state.time = max(self.cluster.state.time, now)

    def record(self, fact: Event, data: bytes | None = None) -> Decided:
        """`data` is the small payload that the fact names: a job's input, or its result."""
        if data and type(fact) is JobSubmitted:
            self.inline.add(self.cluster.state.seq + 1, data, needed_soon=True)
        elif type(fact) is ErasureRequested or type(fact) is PayloadsErased:
            self.erasures.note(self.cluster.state.seq + 1, fact)
        return self._decide(fact, data if type(fact) is AttemptEnded else None)

    def record_range(self, fact: JobsSubmitted | AttemptsSucceeded, payloads: Payloads) -> Decided:
        """With the jobs' inputs, or their results."""
        if isinstance(fact, JobsSubmitted):
            self.inline.ranges.add(self.cluster.state.seq + 1, payloads, fact.work)
        decided = self._decide(fact, None)
        if decided.succeeded:
            self.inline.ranges.add(decided.succeeded.seq, payloads)
        return decided

    def _decide(self, fact: Entry, result: bytes | None) -> Decided:
        self._events.append(fact)
        decided = Decided(self.cluster.state.seq + fact.count + 1, [], {})
        try:
            apply(self.cluster, fact)
            for decision in decide(self.cluster, fact):
                decided.decisions.append(decision)
                if type(decision) is JobFinished:
                    decided.finished[decision.job] = self._finish(decision, result)
                elif type(decision) is JobsSucceeded:
                    decided.succeeded = about_to_succeed(self.cluster)
                    self.finished_jobs.live.add(decided.succeeded)
                apply(self.cluster, decision)
        except InvalidValue as error:
            # Callers turn that error into a refusal and commit. Half a decision must never be.
            raise Inconsistent(f"deciding on {type(fact).__name__} failed: {error}") from error
        self._events += decided.decisions
        return decided

    def scrub(self) -> Scrub:
        if isinstance(self._db, PostgresWriter):
            return OldViews(self._db)
        assert isinstance(self._db, sqlite3.Connection)
        return FileScrub(self._db)

    def take_restored_mark(self) -> bool:
        """Whether the log has come from a backup since a coordinator last ran on it."""
        is_marked = bool(self._db.execute("SELECT 1 FROM restored").fetchone())
        self._db.execute("DELETE FROM restored")
        return is_marked

    @property
    def is_writing_snapshot(self) -> bool:
        """Each commit writes a part of it."""
        return self._snapshot is not None

    def has_snapshot_after(self, seq: int) -> bool:
        """If not, the next commits write one."""
        self._wants_snapshot = self._snapshot_at <= seq
        return not (self._wants_snapshot or self._snapshot)

    def commit(self, *, snapshot: bool = False) -> None:
        """When this returns, the batch is on disk."""
        state, snapshot = self.cluster.state, snapshot or self._wants_snapshot
        if self._events:
            self.head = event_log.append(self._db, self.head, state.epoch, state.time, self._events)
            self._events = []
            # A longer queue makes a snapshot dearer, so it makes them rarer.
            snapshot |= state.seq - self._snapshot_at > SNAPSHOT_EVENTS + 8 * len(state.jobs)
        self.inline.write()
        self.output.write()
        self.payload_refs.write()
        self.finished_jobs.live.write()
        self.tree_blocks.write()
        self.unfetched.write()
        definitions.write(self._db, self.cluster.definitions)
        if snapshot:
            self._snapshot = snapshots.Writing(self._db, self.head, state, self._pause)
            self._snapshot_at, self._wants_snapshot = state.seq, False
        if self._snapshot and not self._snapshot.step():
            self._snapshot = None
        if self.payload_refs.files.is_in_bucket:  # Its catalog changes in the same commit.
            self.payload_refs.delete_released_files()
        self._db.execute("COMMIT")
        self.payload_refs.delete_released_files()

    def save_snapshot(self) -> None:
        self.begin(0)
        self.commit(snapshot=True)
        while self._snapshot:
            self.begin(0)
            self.commit()
            self._pause()
