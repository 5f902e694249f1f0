"""The list of segments. Those of one kind follow each other without a gap, from the first event."""

from pathlib import Path
from typing import Literal, Protocol

import msgspec

from moorage.store.backend import StoreConnection
from moorage.store.errors import DamagedIndex
from moorage.store.sqlite.database import has_table, tables
from moorage_protocol.model.work import KEYED
from moorage_protocol.record import Record

Kind = Literal["events", "jobs"]
"""The second is a part of the index of finished jobs, and can be made again from the first."""
TABLES: dict[Kind, tuple[str, ...]] = {
    "events": ("batches",),
    "jobs": ("finished", "finished_ranges"),
}
"""In each, the first column is an event's number and the last is large."""
DRAFT = ".draft-"


class History(Protocol):
    """Where segments are. A folder's `Path` is one."""

    def __truediv__(self, name: str, /) -> Path:
        """The file of that name, which exists unless the segment is missing."""


class Contents(Record, frozen=True):
    """Of a segment of jobs: enough to tell when it need not be opened."""

    jobs: int = 0
    ids: tuple[str, str] = ("", "")
    """The least and the greatest, of those that are made from the time."""
    has_keyed: bool = False
    submitted: tuple[int, int] = (0, 0)

    def may_have(self, least: str, greatest: str) -> bool:
        is_keyed = self.has_keyed and greatest >= KEYED
        return is_keyed or (least <= self.ids[1] and greatest >= self.ids[0])


class Segment(Record, frozen=True):
    name: str
    kind: Kind
    start: int
    stop: int
    """Its first and its last event."""
    contents: Contents = Contents()


def listed(db: StoreConnection, kind: Kind, after: int = 0, limit: int = 1 << 30) -> list[Segment]:
    """Those that have any event after this one."""
    if not has_table(db, "segments"):
        return []
    query = (
        "SELECT name, start, stop, CAST(contents AS BLOB) FROM segments "
        "WHERE kind = ? AND stop > ? ORDER BY stop LIMIT ?"
    )
    try:
        return [
            Segment(name, kind, start, stop, msgspec.msgpack.decode(contents, type=Contents))
            for name, start, stop, contents in db.execute(query, (kind, after, limit)).fetchall()
        ]
    except msgspec.MsgspecError as error:
        raise DamagedIndex(f"the list of segments is damaged ({error})") from None


def add(db: StoreConnection, segment: Segment) -> None:
    row = segment.name, segment.kind, segment.start, segment.stop
    db.execute(
        "INSERT INTO segments VALUES (?, ?, ?, ?, ?)",
        (*row, msgspec.msgpack.encode(segment.contents)),
    )


def forget_jobs(db: StoreConnection) -> None:
    db.execute("DELETE FROM segments WHERE kind = 'jobs'")


def delete_some(db: StoreConnection, segment: Segment) -> bool:
    """Of the live rows that it holds, the oldest first. False once there are none."""
    for table in TABLES[segment.kind]:
        key, most = tables()[table].columns[0], 1000 if table == "finished" else 32
        query = f"SELECT {key} FROM {table} WHERE {key} <= ? ORDER BY 1 LIMIT ?"
        if rows := db.execute(query, (segment.stop, most)).fetchall():
            db.execute(f"DELETE FROM {table} WHERE {key} <= ?", rows[-1])
            return True
    return False
