"""A lock with which a backup keeps payload files from being deleted while it copies them."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from moorage.store.backend import StoreConnection
from moorage.store.errors import LogError

_ADVISORY = int.from_bytes(b"Moor")


def _lock_of(payloads: Path) -> Path:
    return payloads.resolve().with_name("backup.lock")


@contextlib.contextmanager
def pinned(payloads: Path) -> Iterator[None]:
    """Every file that is held in a view of the log that is taken in here stays until the end."""
    descriptor = os.open(_lock_of(payloads), os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        if os.geteuid() == 0:  # The coordinator must be able to open it.
            with contextlib.suppress(OSError):
                os.fchown(descriptor, payloads.stat().st_uid, -1)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def pinned_in_store(db: StoreConnection) -> Iterator[None]:
    """Likewise for a bucket, where a store's coordinators have no directory in common."""
    db.execute("SELECT 1 FROM pg_advisory_lock_shared(?)", (_ADVISORY,)).fetchall()
    try:
        yield
    finally:
        with contextlib.suppress(LogError):  # It has gone with its connection.
            db.execute("SELECT pg_advisory_unlock_shared(?)", (_ADVISORY,)).fetchall()


def is_pinned_in_store(db: StoreConnection) -> bool:
    query = (
        f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objid = {_ADVISORY} "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
    return db.execute(query).fetchone() is not None


def is_pinned(payloads: Path) -> bool:
    """If not, files whose release is already committed may go: no later view holds them."""
    try:
        with _lock_of(payloads).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
