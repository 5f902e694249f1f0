"""Taking a backup, also while a coordinator writes."""

import contextlib
import hashlib
import sqlite3
from pathlib import Path

from moorage.store import event_log
from moorage.store.copies.archive_file import check_not_erased, missing_files, write_archive
from moorage.store.errors import LogError
from moorage.store.reading import scans
from moorage.store.reading.source import LogSource
from moorage.store.sqlite.database import SCHEMA, copy_table, has_rows
from moorage_protocol.host.state_dir import Home
from moorage_protocol.record import Record


class Contents(Record, frozen=True, omit_defaults=False):
    events: int
    files: int
    missing_files: int
    """Jobs hold them, but they were gone before the backup began."""
    keys: tuple[str, ...]
    needs_secrets_key: bool = False
    """It has secrets, or jobs' variables. Their key is not in it."""


def key_paths(home: Home) -> dict[str, Path]:
    return {"signing.key": home.signing_key, "transport.key": home.transport_key}


def contents_of(db: sqlite3.Connection) -> Contents:
    (files,) = db.execute("SELECT count(*) FROM files WHERE part = 0").fetchone()
    missing = missing_files(db)
    keys = tuple(name for (name,) in db.execute("SELECT name FROM private_keys ORDER BY name"))
    return Contents(event_log.recorded_end(db)[0], files, missing, keys, has_rows(db, "secrets"))


def damaged_files(backup: Path) -> list[str]:
    """The digests of those whose bytes have changed, for which a restore would refuse it."""
    damaged = []
    with contextlib.closing(sqlite3.connect(backup)) as db:
        for (digest,) in db.execute("SELECT digest FROM files WHERE part = 0"):
            found, query = hashlib.sha256(), "SELECT data FROM files WHERE digest = ? ORDER BY part"
            for (data,) in db.execute(query, (digest,)):
                found.update(data)
            if found.hexdigest() != digest:
                damaged.append(digest)
    return damaged


def take(source: LogSource, out: Path) -> Contents:
    if not (home := source.home) or not source.files:
        raise LogError(
            f"the payload files of {source.name} are not on this host. Take the backup where "
            "the coordinator runs, and name its state directory with --dir."
        )
    if source.store and source.db.execute("SELECT 1 WHERE pg_is_in_recovery()").fetchone():
        raise LogError(
            f"{source.name} is a replica, which may lag behind the payload files and checkpoints. "
            "Take the backup from the primary."
        )
    try:
        with source.pinned(), scans.one_view(source):
            write_archive(source, out, payloads=True)
            with contextlib.closing(sqlite3.connect(out, isolation_level=None)) as copy:
                version = copy.execute("PRAGMA user_version").fetchone()[0]
                copy.executescript(f"{SCHEMA} PRAGMA user_version = {version}; BEGIN;")
                for table in ("salts", "secrets", "job_keys", "rank_output", "checks"):
                    copy_table(table, source.db, copy)
                copy.execute("CREATE TABLE private_keys (name TEXT PRIMARY KEY, data BLOB)")
                for name, path in key_paths(home).items():
                    with contextlib.suppress(FileNotFoundError):
                        row = name, path.read_bytes()
                        copy.execute("INSERT INTO private_keys VALUES (?, ?)", row)
                copy.execute("COMMIT")
    except OSError as error:
        raise LogError(f"cannot back up {source.name}: {error}") from None
    with contextlib.closing(sqlite3.connect(out)) as copy:
        check_not_erased(source, copy)
        return contents_of(copy)
