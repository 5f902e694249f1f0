"""A log that answers a client's questions as its coordinator would, with or without one."""

import contextlib

import msgspec

from moorage.audit.finished_job import recall
from moorage.core.state.cluster import Cluster
from moorage.errors import error_of
from moorage.queries import answers
from moorage.store import event_log, snapshots
from moorage.store.backend import StoreConnection
from moorage.store.errors import DamagedIndex, SqliteUnusable
from moorage.store.folding import fold
from moorage.store.history.job_index import JobIndex
from moorage.store.reading import scans
from moorage.store.reading.archived_files import ArchivedFiles
from moorage.store.reading.source import LogSource
from moorage.store.records import Records
from moorage.store.sqlite.database import empty_index
from moorage.store.tables import definitions
from moorage.store.tables.erasures import Erasures
from moorage.store.tables.finished_jobs import FinishedJobs
from moorage_protocol.wire import messages as m


class OfflineLog:
    """Use it from the thread that opened `source`, and while that is open."""

    def __init__(self, source: LogSource) -> None:
        self._source = source
        self._cluster: Cluster | None = None
        self._head = event_log.Head()
        self._own_index: StoreConnection | None = None
        """Made from the events, if the log has no index that this release can use."""

    def refresh(self) -> None:
        """Catch up with the log. `ask` does too, so this only takes the wait out of that."""
        with scans.one_view(self._source):
            self._caught_up()

    def ask(self, question: m.Request) -> m.Answer:
        """Raises what a client's connection does, or `LogError`. A status has the pid 0."""
        with scans.one_view(self._source):
            try:
                answer = self._answer(self._cluster_for(question), question)
            except DamagedIndex:
                self._start_over()
                answer = self._answer(self._caught_up(), question)
        if answer.problem:
            raise error_of(answer.problem)
        if status := answer.status:
            return msgspec.structs.replace(answer, status=msgspec.structs.replace(status, pid=0))
        return answer

    def _cluster_for(self, question: m.Request) -> Cluster:
        if self._cluster is None and isinstance(question, m.GetExplanation) and question.job:
            with contextlib.suppress(SqliteUnusable):  # Its tables were dropped.
                if question.needs is None and (
                    cluster := recall(self._source, self._index(), question.job)
                ):
                    return cluster
        return self._caught_up()

    def _index(self) -> JobIndex:
        # A new one each time, since it remembers its newest id and the coordinator adds to it.
        return JobIndex(self._own_index or self._source.db, self._source.history)

    def _answer(self, cluster: Cluster, question: m.Request) -> m.Answer:
        return answers.answer(self._records(cluster), m.Ask(0, question))

    def records(self) -> Records:
        """As of now. Call it within one view, and keep this object while they are used."""
        return self._records(self._caught_up())

    def _records(self, cluster: Cluster) -> Records:
        source, db = self._source, self._source.db
        records = Records(
            db, source.files or ArchivedFiles(source), source.history, self._own_index
        )
        records.cluster, records.head = cluster, self._head
        definitions.attach(db, cluster.definitions)
        return records

    def _start_over(self) -> Cluster:
        self._cluster, self._head = Cluster(), event_log.Head()
        self._own_index = empty_index(self)
        return self._cluster

    def _start(self) -> Cluster:
        with contextlib.suppress(SqliteUnusable):
            if snapshot := snapshots.load(self._source.db):
                cluster = self._cluster = Cluster(snapshot.state)
                self._head = snapshot.head
                self._replay(cluster)
                if sum(cluster.state.finished.values()) == self._index().count():
                    return cluster
        return self._start_over()

    def _caught_up(self) -> Cluster:
        try:
            cluster = self._cluster or self._start()
            self._replay(cluster)
        except BaseException:  # It may have stopped within a batch.
            self._cluster = self._own_index = None
            raise
        return cluster

    def _replay(self, cluster: Cluster) -> None:
        own = self._own_index
        tables = (FinishedJobs(own), Erasures(own)) if own else None
        for batch, self._head in scans.stored_batches(self._source, self._head):  # noqa: B020
            fold(cluster, batch, tables)
