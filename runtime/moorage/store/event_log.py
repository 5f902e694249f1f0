"""The log itself: batches of events, each holding the hash of the one before."""

import hashlib
from collections.abc import Iterator

import msgspec

from moorage.store.backend import StoreConnection
from moorage.store.errors import Cause, Damage
from moorage.store.history import segments
from moorage.store.history.segment_file import SegmentReader
from moorage.store.history.segments import History
from moorage.store.postgres.writer import PostgresWriter
from moorage_protocol.model.events import FORMAT, Batch
from moorage_protocol.model.ranges import Entry, StoredBatch
from moorage_protocol.record import Record
from moorage_protocol.wire import safe_decode
from moorage_protocol.wire.frames import Undecodable

_encode = msgspec.msgpack.Encoder().encode
_decode = safe_decode.bounded(msgspec.msgpack.Decoder(StoredBatch))
_PAGE = 256
_ROWS = "SELECT first, hash, CAST(body AS BLOB) FROM batches"
Row = tuple[int, str, bytes]
_NEWER = "the batch matches its hash but cannot be read; if a newer release wrote it, upgrade"


class Head(Record, frozen=True):
    """Where a log ends."""

    log: str = ""
    seq: int = 0
    hash: str = ""
    time: int = 0
    epoch: int = 0


def _head_of(batch: StoredBatch, digest: str) -> Head:
    return Head(batch.log, batch.last, digest, batch.time, batch.epoch)


def append(db: StoreConnection, head: Head, epoch: int, time: int, events: list[Entry]) -> Head:
    batch = StoredBatch(FORMAT, head.log, epoch, head.seq + 1, time, head.hash, events)
    body = _encode(batch)
    if type(db) is PostgresWriter:  # SQLite's file has one writer, by the lock on its directory.
        db.check_append(epoch, head.hash)
    head = _head_of(batch, hashlib.sha256(body).hexdigest())
    db.execute("INSERT INTO batches VALUES (?, ?, ?)", (batch.first, head.hash, body))
    db.execute("INSERT OR REPLACE INTO head VALUES (1, ?, ?)", (head.seq, head.hash))
    return head


def _check(head: Head, first: int, digest: str, body: bytes) -> StoredBatch:
    seq = head.seq + 1
    if first != seq:
        raise Damage(
            seq, f"events {seq} to {first - 1} are missing: a batch was removed", "missing"
        )
    if hashlib.sha256(body).hexdigest() != digest:
        raise Damage(seq, "the batch that starts here does not match its hash: it was changed")
    try:
        batch = _decode(body)
    except Undecodable as error:
        raise Damage(seq, f"{_NEWER} ({error})", "unreadable") from None
    if batch.format > FORMAT:
        raise Damage(seq, f"{_NEWER} (format {batch.format})", "unreadable")
    cause: Cause = "edited"
    if batch.first != seq:
        problem, cause = f"it says that it starts at {batch.first}: it was moved", "reordered"
    elif batch.previous != head.hash:
        problem = "it does not follow the batch before it: one of them was rewritten"
    elif head.seq and batch.log != head.log:
        problem = "it belongs to another log"
    elif batch.time < head.time or batch.epoch < head.epoch:
        problem, cause = "its time or epoch runs backwards", "reordered"
    elif not batch.events:
        problem = "it is empty"
    else:
        return batch
    raise Damage(seq, f"the batch that starts here is wrong: {problem}", cause)


def expanded(batch: StoredBatch) -> Batch:
    try:
        return batch.expanded()
    except ValueError as error:
        raise Damage(batch.first, f"the batch that starts here is wrong: {error}") from None


def rows(
    db: StoreConnection, history: History | None, after: int = 0, through: int = 1 << 62
) -> Iterator[Row]:
    """The batches that start between two events, unchecked. `history` has the segments."""
    query = f"{_ROWS} WHERE first > ? AND first <= ? ORDER BY 1 LIMIT ?"
    while after < through:
        # In pages, so that a slow reader does not keep the writer from folding its journal back.
        page = db.execute(query, (after, through, _PAGE)).fetchall()
        # Only now: a segment is listed before its batches are deleted.
        if sealed := segments.listed(db, "events", after, 1):
            yield from SegmentReader(history, sealed[0]).execute(query, (after, through, -1))
            after = sealed[0].stop
        elif page:
            yield from page
            after = page[-1][0]
        else:
            return


def row_with(db: StoreConnection, history: History | None, seq: int = 1 << 62) -> Row:
    """The batch that has this event, or else the last, unchecked."""
    query = f"{_ROWS} WHERE first <= ? ORDER BY 1 DESC LIMIT 1"
    found: Row | None = db.execute(query, (seq,)).fetchone()
    for segment in () if found else segments.listed(db, "events", seq - 1, 1):
        found = SegmentReader(history, segment).execute(query, (seq,)).fetchone()
    return found or (0, "", b"")


def read(
    db: StoreConnection, head: Head, history: History | None = None
) -> Iterator[tuple[Batch, Head]]:
    """As `read_stored`, but with each job's own events in place of ranges."""
    return ((expanded(batch), after) for batch, after in read_stored(db, head, history))


def read_stored(
    db: StoreConnection, head: Head, history: History | None = None
) -> Iterator[tuple[StoredBatch, Head]]:
    """The batches after `head`, each checked, with the head that it makes."""
    for first, digest, body in rows(db, history, head.seq):
        batch = _check(head, first, digest, body)
        head = _head_of(batch, digest)
        yield batch, head


def recorded_end(db: StoreConnection) -> tuple[int, str]:
    """Where the last commit said that the log ends."""
    return db.execute("SELECT seq, hash FROM head").fetchone() or (0, "")


def start_of_last(db: StoreConnection) -> int:
    return int(db.execute("SELECT coalesce(max(first), 0) FROM batches").fetchone()[0])


def start_of_next(db: StoreConnection, seq: int) -> int | None:
    """Of the first live batch after the one that has this event."""
    start: int | None = db.execute(
        "SELECT min(first) FROM batches WHERE first > ?", (seq,)
    ).fetchone()[0]
    return start


def hash_at(db: StoreConnection, seq: int) -> str:
    """Of the live batch that has this event, or else of the last."""
    query = "SELECT hash FROM batches WHERE first <= ? ORDER BY first DESC LIMIT 1"
    return str((db.execute(query, (seq,)).fetchone() or ("",))[0])


def check_end(db: StoreConnection, head: Head) -> None:
    seq, digest = recorded_end(db)
    if seq > head.seq:
        raise Damage(
            head.seq + 1, f"events {head.seq + 1} to {seq} are missing: the end was cut", "cut"
        )
    if (seq, digest) != (head.seq, head.hash):
        raise Damage(head.seq, "the last batch is not the one that was last committed")
