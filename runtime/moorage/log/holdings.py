"""Which job holds which payload file, and its own copy of each small result that it depends on."""

import contextlib
import math
from collections.abc import Callable, Container, Iterable

from moorage.log.connection import Connection, put_rows
from moorage.log.pins import is_pinned
from moorage_protocol import bulk
from moorage_protocol.payloads import PayloadFiles
from moorage_protocol.work import Ref


class Holdings:
    def __init__(self, db: Connection, files: PayloadFiles) -> None:
        self._connection = db
        self._unwritten: list[object] = []
        self.files = files
        self._released: dict[str, float] = {}
        self.on_delete: Callable[[str], None] = lambda _: None

    @property
    def _db(self) -> Connection:
        self.write()
        return self._connection

    def add(self, job: str, ref: Ref, data: bytes | None = None) -> None:
        self._unwritten += job, ref.digest, data

    def write(self) -> None:
        if values := self._unwritten:
            self._unwritten = []
            put_rows(self._connection, "INSERT OR IGNORE INTO holds", 3, values)

    def copy(self, source: str, job: str) -> None:
        """Let `job` hold all that `source` does."""
        query = "INSERT OR IGNORE INTO holds SELECT ?, digest, data FROM holds WHERE job = ?"
        self._db.execute(query, (job, source))

    def get(self, job: str, ref: Ref) -> bytes | None:
        """None if the payload is a file, or is gone."""
        query = "SELECT data FROM holds WHERE job = ? AND digest = ?"
        row = self._db.execute(query, (job, ref.digest)).fetchone()
        return row[0] if row else None

    def release(self, job: str, ref: Ref) -> None:
        self._db.execute("DELETE FROM holds WHERE job = ? AND digest = ?", (job, ref.digest))
        self._released[ref.digest] = math.inf

    def release_all(self, job: str, finished: float = math.inf) -> None:
        """A file that was touched after `finished` is in use again, and is left to the sweep."""
        self._released.update(dict.fromkeys(self.files_of(job), finished))
        self._db.execute("DELETE FROM holds WHERE job = ?", (job,))

    def keep_only(self, job: str, digests: Container[str]) -> None:
        held = self._db.execute("SELECT digest FROM holds WHERE job = ?", (job,)).fetchall()
        rows = [(job, digest) for (digest,) in held if digest not in digests]
        self._released.update(dict.fromkeys(set(self.files_of(job)), math.inf))
        self._db.executemany("DELETE FROM holds WHERE job = ? AND digest = ?", rows)

    def has(self, job: str, ref: Ref) -> bool:
        query = "SELECT 1 FROM holds WHERE job = ? AND digest = ?"
        return self._db.execute(query, (job, ref.digest)).fetchone() is not None

    def is_held(self, digest: str) -> bool:
        query = "SELECT 1 FROM holds WHERE digest = ? AND data IS NULL LIMIT 1"
        return self._db.execute(query, (digest,)).fetchone() is not None

    def files_of(self, job: str) -> list[str]:
        query = "SELECT digest FROM holds WHERE job = ? AND data IS NULL"
        return [digest for (digest,) in self._db.execute(query, (job,))]

    def holders(self, digest: str) -> list[str]:
        query = "SELECT job FROM holds WHERE digest = ? AND data IS NULL ORDER BY rowid"
        return [job for (job,) in self._db.execute(query, (digest,))]

    def drop(self, digest: str, *jobs: str) -> None:
        """End these holds on a file, and leave the file to the caller."""
        query = "DELETE FROM holds WHERE job = ? AND digest = ?"
        self._db.executemany(query, ((job, digest) for job in jobs))

    def last_row(self) -> int:
        return self._db.execute("SELECT max(rowid) FROM holds").fetchone()[0] or 0

    def copies(self, after: int, limit: int) -> list[tuple[int, str, int | None]]:
        """The rows after one: the number, the holder, and the size of its copy if it has one."""
        query = "SELECT rowid, job, length(data) FROM holds WHERE rowid > ? ORDER BY 1 LIMIT ?"
        return self._db.execute(query, (after, limit)).fetchall()

    def wipe(self, rows: Iterable[int]) -> None:
        self._db.executemany("DELETE FROM holds WHERE rowid = ?", zip(rows))

    def delete_released_files(self) -> None:
        """Call this after the commit, so that no hold that is on disk lacks its file."""
        if not self._released or is_pinned(self.files.folder):
            return
        while self._released:
            digest, finished = self._released.popitem()
            path = self.files.path(digest)
            with contextlib.suppress(OSError):
                if not self.is_held(digest) and path.stat().st_mtime <= finished:
                    bulk.delete(path)
                    self.on_delete(digest)
