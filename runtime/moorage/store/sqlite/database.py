"""The SQLite file. One transaction carries a batch of events and all that goes with it."""

import contextlib
import functools
import os
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moorage.store.backend import StoreConnection
from moorage.store.errors import LogError
from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.events import FORMAT

SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS batches (
    first INTEGER PRIMARY KEY, hash TEXT NOT NULL, body BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS head (one INTEGER PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS payloads (seq INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS payload_ranges (
    seq INTEGER PRIMARY KEY, jobs INTEGER NOT NULL, holder TEXT NOT NULL, data BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS holds (
    job TEXT NOT NULL, digest TEXT NOT NULL, data BLOB, PRIMARY KEY (job, digest)
);
CREATE INDEX IF NOT EXISTS held_files ON holds (digest) WHERE data IS NULL;
CREATE INDEX IF NOT EXISTS held_copies ON holds (digest) WHERE length(data) = 0;
CREATE TABLE IF NOT EXISTS copies (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS unfetched (
    job TEXT PRIMARY KEY, seq INTEGER NOT NULL, finished INTEGER NOT NULL, tenant TEXT NOT NULL,
    size INTEGER NOT NULL, fetched INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS fetched_late ON unfetched (fetched) WHERE fetched IS NOT NULL;
CREATE TABLE IF NOT EXISTS unfetched_ranges (
    job TEXT PRIMARY KEY, seq INTEGER NOT NULL, finished INTEGER NOT NULL, tenant TEXT NOT NULL,
    jobs INTEGER NOT NULL, size INTEGER NOT NULL, sizes BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS definitions (digest TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS restored (one INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS snapshot_parts (
    number INTEGER PRIMARY KEY, body BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS output (
    job TEXT NOT NULL, ticket INTEGER NOT NULL, start INTEGER NOT NULL, stream INTEGER NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (job, ticket, start)
);
CREATE TABLE IF NOT EXISTS output_parts (
    job TEXT NOT NULL, ticket INTEGER NOT NULL, stop INTEGER NOT NULL, digest TEXT NOT NULL,
    size INTEGER NOT NULL, data BLOB, PRIMARY KEY (job, ticket, stop)
);
CREATE TABLE IF NOT EXISTS rank_output (
    job TEXT NOT NULL, ticket INTEGER NOT NULL, rank INTEGER NOT NULL, taken INTEGER NOT NULL,
    open_stream INTEGER NOT NULL, PRIMARY KEY (job, ticket, rank)
);
CREATE INDEX IF NOT EXISTS open_lines ON rank_output (job, ticket) WHERE open_stream > 0;
CREATE TABLE IF NOT EXISTS finished (
    seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, job TEXT NOT NULL UNIQUE,
    submitted INTEGER NOT NULL UNIQUE, state TEXT NOT NULL, name TEXT NOT NULL, user TEXT NOT NULL,
    record BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS finished_ranges (
    seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, job TEXT NOT NULL UNIQUE,
    submitted INTEGER NOT NULL UNIQUE, jobs INTEGER NOT NULL, name TEXT NOT NULL,
    user TEXT NOT NULL, record BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS segments (
    name TEXT PRIMARY KEY, kind TEXT NOT NULL, start INTEGER NOT NULL, stop INTEGER NOT NULL,
    contents BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS segment_ends ON segments (kind, stop);
CREATE TABLE IF NOT EXISTS tree (
    number INTEGER PRIMARY KEY, seq INTEGER NOT NULL, hashes BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS snapshot (
    one INTEGER PRIMARY KEY, hash TEXT NOT NULL, body BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS salts (tenant TEXT PRIMARY KEY, salt BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS secrets (
    tenant TEXT NOT NULL, name TEXT NOT NULL, sealed BLOB NOT NULL, changed INTEGER NOT NULL,
    user TEXT NOT NULL, PRIMARY KEY (tenant, name)
);
CREATE TABLE IF NOT EXISTS job_keys (
    tenant TEXT NOT NULL, digest TEXT NOT NULL, job TEXT NOT NULL, fingerprint TEXT NOT NULL,
    PRIMARY KEY (tenant, digest)
);
CREATE INDEX IF NOT EXISTS keyed_jobs ON job_keys (job);
CREATE TABLE IF NOT EXISTS checks (
    original TEXT NOT NULL, job TEXT NOT NULL, PRIMARY KEY (original, job)
);
CREATE TABLE IF NOT EXISTS erasures (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, user TEXT NOT NULL, tenant TEXT NOT NULL,
    erased INTEGER
);
CREATE INDEX IF NOT EXISTS erased_tenants ON erasures (tenant);
CREATE TABLE IF NOT EXISTS erased_jobs (
    job TEXT NOT NULL, request INTEGER NOT NULL, PRIMARY KEY (job, request)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS bucket (
    one INTEGER PRIMARY KEY, id TEXT NOT NULL, url TEXT NOT NULL, in_use INTEGER NOT NULL,
    latest INTEGER NOT NULL, written INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS objects (
    name TEXT PRIMARY KEY, digest TEXT UNIQUE, size INTEGER NOT NULL, used INTEGER NOT NULL,
    lasting INTEGER NOT NULL, unsent INTEGER NOT NULL, claimed INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS unsent_objects ON objects (used) WHERE unsent > 0;
CREATE INDEX IF NOT EXISTS deleted_objects ON objects (used) WHERE digest IS NULL;
CREATE TABLE IF NOT EXISTS senders (
    tag TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (tag, digest)
);
CREATE INDEX IF NOT EXISTS sent_objects ON senders (digest);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class TableLayout(NamedTuple):
    columns: tuple[str, ...]
    key: tuple[str, ...]
    blobs: tuple[str, ...]


@functools.cache
def tables() -> dict[str, TableLayout]:
    """As `SCHEMA` defines them, for either kind of store."""
    found = {}
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCHEMA)
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            rows = db.execute("SELECT name, type, pk FROM pragma_table_info(?)", (name,)).fetchall()
            found[name] = TableLayout(
                tuple(column for column, _, _ in rows),
                tuple(column for column, _, is_key in rows if is_key),
                tuple(column for column, kind, _ in rows if kind == "BLOB"),
            )
    return found


def has_table(db: StoreConnection, name: str) -> bool:
    """A log that is only read may be from before there was such a table."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())


def has_rows(db: StoreConnection, table: str) -> bool:
    return has_table(db, table) and bool(db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone())


def copy_table(name: str, source: StoreConnection, target: StoreConnection) -> None:
    if has_table(source, name):
        columns = tables()[name].columns
        rows = source.execute(f"SELECT {', '.join(columns)} FROM {name}")
        target.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", rows)


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise LogError(f"{path} has format {version}; this release reads up to {FORMAT}. Upgrade.")


def open_for_writing(path: Path) -> sqlite3.Connection:
    if not path.exists():  # SQLite gives its side files the same mode.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, isolation_level=None, timeout=5)
    try:
        _check_format(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        # Always, since an erasure cannot find what an earlier deletion left in a free page.
        db.execute("PRAGMA secure_delete = ON")
        db.executescript(SCHEMA)
    except BaseException:
        db.close()
        raise
    return db


def wipe(db: StoreConnection, table: str, where: str, *values: object) -> int:
    """Delete rows, and return how many bytes of `data` they had."""
    (size,) = db.execute(f"SELECT sum(length(data)) FROM {table} WHERE {where}", values).fetchone()
    db.execute(f"DELETE FROM {table} WHERE {where}", values)
    return size or 0


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Safe while a coordinator writes, and on a read-only copy."""
    if not path.is_file():
        raise LogError(f"there is no log in {path.parent}. Name a state directory with --dir.")
    frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    uri = f"{path.as_uri()}?{'immutable=1' if frozen else 'mode=ro'}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=5)
    db.text_factory = lambda data: data.decode(errors="replace")  # Damage is reported, not raised.
    _check_format(db, path)
    return db


@contextlib.contextmanager
def new_log(home: Home) -> Iterator[sqlite3.Connection]:
    """One transaction. A run that fails or is interrupted leaves no log."""
    taken = InvalidValue(f"{home.path} has a log already. Give --out a new directory.")
    if any(home.path.glob(f"{home.log.name}*")):
        raise taken
    home.prepare()
    try:
        home.log.touch(0o600, exist_ok=False)
    except FileExistsError:
        raise taken from None
    try:
        with contextlib.closing(open_for_writing(home.log)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")
    except BaseException as error:
        home.log.unlink()
        if isinstance(error, sqlite3.Error):
            raise LogError(f"{home.log} cannot be written: {error}") from None
        raise


def empty_index(owner: object) -> sqlite3.Connection:
    """In a temporary file, so that history stays out of memory. It goes with its owner."""
    db = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, db.close)
    db.executescript(SCHEMA)
    return db
