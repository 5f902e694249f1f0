"""Which job holds which payload.

A hold's data is NULL for a file. For a small payload it is that payload, or it is empty if all
who hold it share one copy.
"""

import math
from collections.abc import Container, Iterable

from moorage.store.backend import StoreConnection, put_rows
from moorage.store.payload_lock import is_pinned
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles


class PayloadRefs:
    def __init__(self, db: StoreConnection, files: PayloadFiles) -> None:
        self._connection = db
        self._unwritten: dict[str, dict[str, bytes | None]] = {}
        self.files = files
        self._released: dict[str, float] = {}
        self._last_shared = ""
        self.deleted: set[str] = set()
        """The files that have gone, until the clients that rely on them have been told."""

    @property
    def _db(self) -> StoreConnection:
        self.write()
        return self._connection

    def add(self, job: str, ref: Ref, data: bytes | None = None) -> None:
        self._unwritten.setdefault(job, {}).setdefault(ref.digest, data)

    def share(self, jobs: Iterable[str], ref: Ref, data: bytes | None) -> None:
        for job in jobs:
            self.add(job, ref, data and b"")
        if data and ref.digest != self._last_shared:
            self._last_shared = ref.digest
            self._db.execute("INSERT OR IGNORE INTO copies VALUES (?, ?)", (ref.digest, data))

    def write(self) -> None:
        if self._unwritten:
            holds, self._unwritten = self._unwritten.items(), {}
            values = [x for job, held in holds for each in held.items() for x in (job, *each)]
            put_rows(self._connection, "INSERT OR IGNORE INTO holds", 3, values)

    def copy(self, source: str, job: str) -> None:
        """Let `job` hold all that `source` does."""
        query = "INSERT OR IGNORE INTO holds SELECT ?, digest, data FROM holds WHERE job = ?"
        self._db.execute(query, (job, source))

    def get(self, job: str, ref: Ref) -> bytes | None:
        """None if the payload is a file, or is gone."""
        query = "SELECT data FROM holds WHERE job = ? AND digest = ?"
        row = self._db.execute(query, (job, ref.digest)).fetchone()
        if row and row[0] == b"":
            query = "SELECT data FROM copies WHERE digest = ?"
            row = self._db.execute(query, (ref.digest,)).fetchone()
        return row[0] if row else None

    def discard(self, ref: Ref) -> None:
        """Delete a file that was sent in vain, unless a job holds it."""
        if ref.digest.isalnum():
            self._released[ref.digest] = math.inf

    def _drop_copies(self, digests: Iterable[str]) -> None:
        held = "SELECT 1 FROM holds WHERE digest = ?1 AND length(data) = 0"
        query = f"DELETE FROM copies WHERE digest = ?1 AND NOT EXISTS ({held})"
        self._db.executemany(query, zip(digests))
        self._last_shared = ""

    def release(self, job: str, ref: Ref) -> None:
        self._db.execute("DELETE FROM holds WHERE job = ? AND digest = ?", (job, ref.digest))
        self._released[ref.digest] = math.inf

    def release_all(self, job: str, finished: float = math.inf) -> None:
        self.keep_only(job, (), finished)

    def keep_only(self, job: str, digests: Container[str], finished: float = math.inf) -> None:
        """An object that was touched after `finished` is in use again, and is left to the sweep."""
        query = "SELECT digest, length(data) FROM holds WHERE job = ?"
        db, unwritten = self._connection, self._unwritten.get(job, {})
        gone = [row for row in db.execute(query, (job,)).fetchall() if row[0] not in digests]
        rows = ((job, digest) for digest, _ in gone)
        db.executemany("DELETE FROM holds WHERE job = ? AND digest = ?", rows)
        # The inputs of a session's steps mostly go in the commit that brought them.
        for digest in [digest for digest in unwritten if digest not in digests]:
            gone.append((digest, None if (data := unwritten.pop(digest)) is None else len(data)))
        self._released.update((digest, finished) for digest, size in gone if size is None)
        if shared := [digest for digest, size in gone if size == 0]:
            self._drop_copies(shared)

    def has(self, job: str, ref: Ref) -> bool:
        query = "SELECT 1 FROM holds WHERE job = ? AND digest = ?"
        return self._db.execute(query, (job, ref.digest)).fetchone() is not None

    def is_held(self, digest: str) -> bool:
        query = "SELECT 1 FROM holds WHERE digest = ? AND data IS NULL LIMIT 1"
        return self._db.execute(query, (digest,)).fetchone() is not None

    def files_of(self, job: str) -> list[str]:
        query = "SELECT digest FROM holds WHERE job = ? AND data IS NULL"
        return [digest for (digest,) in self._db.execute(query, (job,))]

    def file_holders_ending(self, end: str) -> list[str]:
        query = "SELECT job FROM holds WHERE data IS NULL AND job LIKE ?"
        return [job for (job,) in self._db.execute(query, (f"%{end}",))]

    def holders(self, digest: str) -> list[str]:
        query = "SELECT job FROM holds WHERE digest = ? AND data IS NULL ORDER BY rowid"
        return [job for (job,) in self._db.execute(query, (digest,))]

    def drop(self, digest: str, *jobs: str) -> None:
        """End these holds on a file, and leave the file to the caller."""
        query = "DELETE FROM holds WHERE job = ? AND digest = ?"
        self._db.executemany(query, ((job, digest) for job in jobs))

    def last_row(self) -> int:
        return self._db.execute("SELECT max(rowid) FROM holds").fetchone()[0] or 0

    def copies(self, after: int, limit: int) -> list[tuple[int, str, str, int | None]]:
        """The rows after one: the number, the holder, the digest, and the size of its data."""
        query = "SELECT rowid, job, digest, length(data) FROM holds WHERE rowid > ? ORDER BY 1"
        return self._db.execute(f"{query} LIMIT ?", (after, limit)).fetchall()

    def wipe(self, rows: dict[int, str]) -> None:
        """By number, each with its digest."""
        self._db.executemany("DELETE FROM holds WHERE rowid = ?", zip(rows))
        self._drop_copies(set(rows.values()))

    def delete_released_files(self) -> None:
        """In a folder, only after the commit, so that no hold that is on disk lacks its file."""
        files = self.files
        if not self._released or (not files.is_in_bucket and is_pinned(files.folder)):
            return
        while self._released:
            digest, finished = self._released.popitem()
            is_there = files.size_of(digest) is not None  # Most were small, and never files.
            if is_there and not self.is_held(digest) and files.release(digest, finished):
                self.deleted.add(digest)
