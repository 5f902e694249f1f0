"""A log as one file that verifies by itself: SQLite, with the log's tables and its checkpoints."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moorage.store import event_log
from moorage.store.errors import LogError
from moorage.store.history import job_index
from moorage.store.history.segments import TABLES
from moorage.store.reading.scans import check_apart, one_view, stored_texts
from moorage.store.reading.source import ARCHIVE_ID, LogSource
from moorage.store.signing.signed_heads import Checkpoint
from moorage.store.sqlite.database import SCHEMA, copy_table, has_table, tables
from moorage.store.tables.erasures import Erasures
from moorage_protocol.errors import InvalidValue
from moorage_protocol.payloads.payload_store import sync_folder

# Tables are named to go in, not to stay out, so that no later secret does by default.
_ALWAYS = ("head", "definitions", "erasures", "erased_jobs")
_INDEX = ("tree", "snapshot", "snapshot_parts")
_PAYLOADS = ("payloads", "payload_ranges", "holds", "copies", "output", "output_parts")
_UNFETCHED = ("unfetched", "unfetched_ranges")
_MISSING = """SELECT count(DISTINCT digest) FROM holds
    WHERE data IS NULL AND digest NOT IN (SELECT digest FROM files)"""
_OWN = f"""
DROP TABLE salts;
DROP TABLE secrets;
DROP TABLE job_keys;
CREATE TABLE checkpoints (name TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE files (
    digest TEXT NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (digest, part)
);
PRAGMA application_id = {ARCHIVE_ID};
"""


def missing_files(copy: sqlite3.Connection) -> int:
    return int(copy.execute(_MISSING).fetchone()[0])


def check_not_erased(source: LogSource, copy: sqlite3.Connection) -> None:
    """An erasure does not wait for the pin, so it may have deleted files that a view held.

    Only a caller that has left that view can see it.
    """
    db, seq = source.db, event_log.recorded_end(copy)[0]
    query = "SELECT 1 FROM erasures WHERE seq > ?"
    if missing_files(copy) and has_table(db, "erasures") and db.execute(query, (seq,)).fetchone():
        raise LogError(
            f"an erasure deleted payload files while {source.name} was being copied. "
            "Try again once it has finished."
        )


def _file_parts(source: LogSource) -> Iterator[tuple[str, int, bytes]]:
    if source.is_archive:
        yield from source.db.execute("SELECT * FROM files")
    elif source.files:
        for (digest,) in source.db.execute("SELECT DISTINCT digest FROM holds WHERE data IS NULL"):
            yield from ((digest, *part) for part in enumerate(source.files.pieces(digest)))


def _copy_history(source: LogSource, copy: sqlite3.Connection) -> None:
    """With what is sealed as if it were not, so that an archive needs no other file."""
    copy.executemany(
        "INSERT INTO batches VALUES (?, ?, ?)", event_log.rows(source.db, source.history)
    )
    for table in TABLES["jobs"]:
        columns = tables()[table].columns
        rows = job_index.rows_of(source.db, source.history, table, ", ".join(columns))
        copy.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)


def _copy(
    source: LogSource, copy: sqlite3.Connection, payloads: bool, signed: Checkpoint | None
) -> int:
    db = source.db
    copy.executescript(f"PRAGMA journal_mode = OFF; {SCHEMA} {_OWN}")
    copy.execute("BEGIN")
    copy.executemany("INSERT INTO checkpoints VALUES (?, ?)", stored_texts(source))
    if signed:
        row = signed.file_name, signed.text()
        copy.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", row)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # An auditor may be allowed only to read.
            if payloads and source.files:
                stack.enter_context(source.pinned())
        stack.enter_context(one_view(source))
        if payloads and (request := Erasures(db).unfinished()):
            raise LogError(
                f"the erasure at event {request.seq} is still being carried out. "
                "Payloads can be copied once the coordinator has finished it."
            )
        query = "SELECT format FROM store" if source.store else "PRAGMA user_version"
        copy.execute(f"PRAGMA user_version = {db.execute(query).fetchone()[0]}")
        _copy_history(source, copy)
        for table in _ALWAYS + _INDEX + (_PAYLOADS + _UNFETCHED) * payloads:
            copy_table(table, db, copy)
        if payloads:
            copy.executemany("INSERT INTO files VALUES (?, ?, ?)", _file_parts(source))
    copy.execute("COMMIT")
    check_not_erased(source, copy)
    return event_log.recorded_end(copy)[0]


def write_archive(
    source: LogSource, out: str | os.PathLike[str], payloads: bool, signed: Checkpoint | None = None
) -> int:
    """Write `out` whole or not at all, closed to other users. Returns how many events it has.

    `signed` joins the checkpoints that are kept with the log.
    """
    path = Path(out).expanduser().absolute()
    try:
        if path.exists() and not path.is_file():
            raise InvalidValue(f"an archive must be written to a file, and {path} is not one")
        check_apart(source, path)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
            draft = Path(folder, "archive")
            draft.touch(0o600)
            with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                events = _copy(source, copy, payloads, signed)
            draft.replace(path)
        sync_folder(path.parent)
    except (OSError, sqlite3.Error) as error:
        why = getattr(error, "strerror", None) or error
        raise LogError(f"cannot archive {source.name} as {path}: {why}") from None
    return events
