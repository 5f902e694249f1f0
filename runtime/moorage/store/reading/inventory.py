"""All that is stored beside a log, for an audit. Nothing here is trusted."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from moorage.store.history import job_index
from moorage.store.reading.source import LogSource
from moorage.store.sqlite.database import has_rows, has_table
from moorage.store.tables.payload_ranges import payloads_in
from moorage.store.tables.tree_blocks import Block, TreeBlocks
from moorage_protocol.model.columns import Payloads

_ATTEMPT = "WHERE job = ? AND ticket = ?"


class Inventory:
    def __init__(self, source: LogSource) -> None:
        self._source, self._db = source, source.db
        self._has_parts = has_table(source.db, "output_parts")
        self._has_ranges = has_table(source.db, "payload_ranges")

    def small_payloads(self) -> Iterator[tuple[int, bytes]]:
        """In order, each with the event that names it."""
        return self._db.execute("SELECT seq, CAST(data AS BLOB) FROM payloads ORDER BY seq")

    def payload_ranges(self) -> Iterator[tuple[int, Payloads]]:
        """In order, each with the event that names its first."""
        rows = self._ranges("SELECT seq, jobs, CAST(data AS BLOB) FROM payload_ranges ORDER BY seq")
        return ((seq, payloads_in(data, count)) for seq, count, data in rows)

    def has_payload_after(self, seq: int) -> bool:
        alone = self._db.execute("SELECT 1 FROM payloads WHERE seq > ?", (seq,)).fetchone()
        return bool(alone or any(self._ranges("SELECT 1 FROM payload_ranges WHERE seq > ?", seq)))

    def _ranges(self, query: str, *values: object) -> Iterator[Any]:
        return self._db.execute(query, values) if self._has_ranges else iter(())

    def _index(self, table: str, columns: str) -> Iterator[Any]:
        return job_index.rows_of(self._db, self._source.history, table, columns)

    def range_rows(self) -> Iterator[tuple[int, int, str, int, int, str, str]]:
        columns = "seq, time, job, submitted, jobs, name, user"
        return self._index("finished_ranges", columns)

    def range_records(self) -> Iterator[tuple[bytes]]:
        return self._index("finished_ranges", "CAST(record AS BLOB)")

    def index_rows(self) -> Iterator[tuple[int, int, str, int, str, str, str]]:
        return self._index("finished", "seq, time, job, submitted, state, name, user")

    def index_records(self) -> Iterator[tuple[bytes]]:
        return self._index("finished", "CAST(record AS BLOB)")

    def tree_blocks(self) -> Iterator[Block]:
        return TreeBlocks(self._db).stored()

    def submission_of(self, job: str) -> int | None:
        """The event that submitted a finished job."""
        row = self._db.execute("SELECT submitted FROM finished WHERE job = ?", (job,)).fetchone()
        if row or not (entry := job_index.JobIndex(self._db, self._source.history).get(job)):
            return row[0] if row else None
        return entry.job.seq

    def held_copies(self) -> Iterator[tuple[str, str, bytes]]:
        """A holder, the digest and the bytes of each."""
        query = "SELECT job, digest, CAST(data AS BLOB) FROM holds WHERE length(data) > 0"
        if has_table(self._db, "copies"):
            first = "SELECT min(job) FROM holds WHERE digest = copies.digest AND length(data) = 0"
            query += f" UNION ALL SELECT ({first}), digest, CAST(data AS BLOB) FROM copies"
        return self._db.execute(query)

    def held_files(self) -> Iterator[tuple[str, str]]:
        """A holder and the digest of each."""
        query = "SELECT min(job), digest FROM holds WHERE data IS NULL GROUP BY digest"
        return self._db.execute(query)

    def has_payloads(self) -> bool:
        tables = "payloads", "payload_ranges", "holds", "output", "output_parts"
        return any(has_rows(self._db, table) for table in tables)

    def is_held(self, digest: str) -> bool:
        query = "SELECT 1 FROM holds WHERE digest = ? AND data IS NULL LIMIT 1"
        return bool(self._db.execute(query, (digest,)).fetchone())

    def holders(self, digest: str) -> list[str]:
        query = "SELECT job FROM holds WHERE digest = ? AND data IS NULL ORDER BY 1"
        return [job for (job,) in self._db.execute(query, (digest,))]

    def has_file(self, name: str) -> bool:
        if self._source.is_archive:
            return bool(
                self._db.execute("SELECT 1 FROM files WHERE digest = ?", (name,)).fetchone()
            )
        return bool(self._source.files and self._source.files.is_there(name))

    def digest_of_file(self, name: str) -> str | None:
        """None if it is gone, or not on this host."""
        pieces: Iterable[bytes] = self._source.files.pieces(name) if self._source.files else ()
        if self._source.is_archive:
            query = "SELECT CAST(data AS BLOB) FROM files WHERE digest = ? ORDER BY part"
            pieces = (data for (data,) in self._db.execute(query, (name,)))
        digest, is_empty = hashlib.sha256(), True
        for data in pieces:
            digest.update(data)
            is_empty = False
        return None if is_empty and not self.has_file(name) else digest.hexdigest()

    def output_parts(self, job: str, ticket: int) -> Iterable[tuple[str, int, bytes | None]]:
        """Of each: its digest, where it ends, and its bytes unless it is a file."""
        query = f"SELECT digest, stop, CAST(data AS BLOB) FROM output_parts {_ATTEMPT} ORDER BY 2"
        return self._db.execute(query, (job, ticket)) if self._has_parts else ()

    def has_output_rows(self, job: str, ticket: int) -> bool:
        query = f"SELECT 1 FROM output {_ATTEMPT} LIMIT 1"
        return bool(self._db.execute(query, (job, ticket)).fetchone())

    def attempts_with_rows(self) -> Iterable[tuple[str, int]]:
        return self._db.execute("SELECT DISTINCT job, ticket FROM output")

    def attempts_with_parts(self) -> Iterable[tuple[str, int]]:
        query = "SELECT DISTINCT job, ticket FROM output_parts"
        return self._db.execute(query) if self._has_parts else ()

    def check_file(self) -> None:
        """Raises if SQLite finds its own pages damaged."""
        if not self._source.store:
            (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict)
