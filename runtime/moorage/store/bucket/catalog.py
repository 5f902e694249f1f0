"""Which bucket a log uses, and which payloads are in it. The coordinator decides by this alone.

Each upload has a name of its own, so a deletion that comes late cannot hit a newer copy. A row
without a digest is an object that is still to be deleted.
"""

import re
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from moorage.store.backend import StoreConnection
from moorage.store.sqlite.database import has_table

PAYLOADS, MARK = "payloads/", "cluster.id"
_NAME = re.compile(rf"{PAYLOADS}[0-9a-f]{{64}}-\w+", re.ASCII)
_PAGE = 200


class Choice(NamedTuple):
    id: str
    """The bucket has it too, which shows whose prefix that is."""
    url: str
    in_use: bool
    """False until all that was in files has been moved there."""
    latest: int = 0
    """No count in the bucket is higher, unless this log is an older copy."""
    written: int = 0
    """The last count that the bucket is known to have."""


class Entry(NamedTuple):
    name: str
    digest: str
    size: int
    used: int
    """When it was sent or last touched, in milliseconds."""
    lasting: bool
    """Any number of later jobs may name it."""
    unsent: bool
    """The coordinator has made it, and its row has all of its bytes until the bucket does."""
    claimed: bool = False
    """Only a tenant or a worker says that it has this digest."""


_ENTRIES = f"SELECT {', '.join(Entry._fields)} FROM objects"


def choice_of(db: StoreConnection) -> Choice | None:
    query = f"SELECT {', '.join(Choice._fields)} FROM bucket"
    row = has_table(db, "bucket") and db.execute(query).fetchone()
    return Choice(row[0], row[1], bool(row[2]), *row[3:]) if row else None


def choose(db: StoreConnection, choice: Choice) -> None:
    row = choice.id, choice.url, int(choice.in_use), choice.latest, choice.written
    db.execute("INSERT OR REPLACE INTO bucket VALUES (1, ?, ?, ?, ?, ?)", row)


def name_of(digest: str, token: str) -> str:
    return f"{PAYLOADS}{digest}-{token}"


def is_name(name: str) -> bool:
    """Whatever else somebody has put under the prefix is left alone."""
    return bool(_NAME.fullmatch(name))


def now_ms() -> int:
    return time.time_ns() // 10**6


class Catalog:
    def __init__(self, db: StoreConnection) -> None:
        self._db = db
        self.may_have_unsent = self.may_have_deleted = True
        """These spare an idle coordinator the queries."""

    def _entries(self, rest: str, *values: object) -> list[Entry]:
        return [Entry(*row) for row in self._db.execute(f"{_ENTRIES} {rest}", values).fetchall()]

    def get(self, digest: str) -> Entry | None:
        return next(iter(self._entries("WHERE digest = ? LIMIT 1", digest)), None)

    def data_of(self, entry: Entry) -> bytes:
        """The payload's start, or all of it."""
        query = "SELECT CAST(data AS BLOB) FROM objects WHERE name = ? LIMIT 1"
        return bytes(self._db.execute(query, (entry.name,)).fetchone()[0])

    def has_name(self, name: str) -> bool:
        query = "SELECT 1 FROM objects WHERE name = ?"
        return self._db.execute(query, (name,)).fetchone() is not None

    def unknown(self, names: Collection[str]) -> list[str]:
        query = "SELECT name FROM objects WHERE name >= ? AND name <= ?"
        rows = self._db.execute(query, (min(names), max(names))) if names else ()
        return sorted(set(names) - {name for (name,) in rows})

    def add(self, entry: Entry, data: bytes) -> None:
        row = *entry[:4], *map(int, entry[4:]), data
        self._db.execute("INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.may_have_unsent |= entry.unsent

    def touch(self, digest: str, used: int) -> None:
        self._db.execute(
            "UPDATE objects SET used = ?, lasting = 1 WHERE digest = ?", (used, digest)
        )

    def note_checked(self, name: str) -> None:
        self._db.execute("UPDATE objects SET claimed = 0 WHERE name = ?", (name,))

    def page(self, after: str) -> list[Entry]:
        return self._entries("WHERE digest > ? ORDER BY digest LIMIT ?", after, _PAGE)

    def unsent(self, most: int) -> list[Entry]:
        found = self._entries("WHERE unsent > 0 ORDER BY used LIMIT ?", most)
        self.may_have_unsent = bool(found)
        return found

    def note_sent(self, name: str, start: bytes) -> None:
        query = "UPDATE objects SET unsent = 0, data = ? WHERE name = ? AND unsent > 0"
        self._db.execute(query, (start, name))

    def delete(self, digest: str) -> None:
        changes = "digest = NULL, unsent = 0, used = ?, data = ?"
        self._db.execute(f"UPDATE objects SET {changes} WHERE digest = ?", (now_ms(), b"", digest))
        self._db.execute("DELETE FROM senders WHERE digest = ?", (digest,))
        self.may_have_deleted = True

    def delete_unlisted(self, name: str) -> None:
        """It counts as the oldest deletion, so that any erasure waits for it."""
        row = name, b""
        self._db.execute("INSERT OR IGNORE INTO objects VALUES (?, NULL, 0, 0, 0, 0, 0, ?)", row)
        self.may_have_deleted = True

    def deleted(self, most: int) -> list[Entry]:
        """The oldest first."""
        found = self._entries("WHERE digest IS NULL ORDER BY used LIMIT ?", most)
        self.may_have_deleted = bool(found)
        return found

    def make_deleted_oldest(self) -> None:
        """The clock of an earlier coordinator may have been ahead."""
        self._db.execute("UPDATE objects SET used = 0 WHERE digest IS NULL")

    def note_gone(self, name: str) -> None:
        self._db.execute("DELETE FROM objects WHERE name = ? AND digest IS NULL", (name,))

    def clear(self) -> None:
        self._db.execute("DELETE FROM objects")
        self._db.execute("DELETE FROM senders")

    def add_sender(self, digest: str, tag: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO senders VALUES (?, ?)", (tag, digest))

    def has_sender(self, digest: str, tag: str) -> bool:
        query = "SELECT 1 FROM senders WHERE tag = ? AND digest = ?"
        return self._db.execute(query, (tag, digest)).fetchone() is not None

    def sent_by(self, tag: str) -> list[str]:
        query = "SELECT digest FROM senders WHERE tag = ?"
        return [digest for (digest,) in self._db.execute(query, (tag,))]

    def senders(self) -> Iterator[tuple[str, str]]:
        """In pages, so that commits may come between them."""
        query = "SELECT tag, digest FROM senders WHERE (tag, digest) > (?, ?) ORDER BY 1, 2 LIMIT ?"
        after = "", ""
        while rows := self._db.execute(query, (*after, _PAGE)).fetchall():
            yield from ((digest, tag) for tag, digest in rows)
            after = rows[-1]
