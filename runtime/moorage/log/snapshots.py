"""The latest copy of the state, which spares a restart the log before it."""

import hashlib
import sqlite3

import msgspec

from moorage.core.state import State
from moorage.log.chain import Head
from moorage_protocol.frames import Undecodable

LAYOUT = 1
"""Of the snapshot and the index. Raise it when either changes, and both are rebuilt."""


class Snapshot(msgspec.Struct):
    layout: int
    head: Head
    state: State


def save(db: sqlite3.Connection, head: Head, state: State) -> None:
    body = msgspec.msgpack.encode(Snapshot(LAYOUT, head, state))
    digest = hashlib.sha256(body).hexdigest()
    db.execute("INSERT OR REPLACE INTO snapshot VALUES (1, ?, ?)", (digest, body))


def is_damaged(db: sqlite3.Connection) -> bool:
    rows = db.execute("SELECT hash, CAST(body AS BLOB) FROM snapshot")
    return any(hashlib.sha256(body).hexdigest() != digest for digest, body in rows)


def load(db: sqlite3.Connection) -> Snapshot | None:
    """None unless there is a whole snapshot of a point in this log."""
    row = db.execute("SELECT hash, CAST(body AS BLOB) FROM snapshot").fetchone()
    if not row or hashlib.sha256(row[1]).hexdigest() != row[0]:
        return None
    try:
        snapshot = msgspec.msgpack.decode(row[1], type=Snapshot)
    except Undecodable:
        return None
    query = "SELECT hash FROM batches WHERE first <= ? ORDER BY first DESC LIMIT 1"
    in_log = db.execute(query, (snapshot.head.seq,)).fetchone() == (snapshot.head.hash,)
    return snapshot if in_log and snapshot.layout == LAYOUT else None
