"""Where an audit reads from: a state directory, a log's file, an archive or a database."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from moorage.store.backend import StoreConnection
from moorage.store.bucket.catalog import choice_of
from moorage.store.bucket.files import BucketFiles
from moorage.store.bucket.folders import BucketHistory
from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import LogError
from moorage.store.history.segments import History
from moorage.store.payload_lock import pinned, pinned_in_store
from moorage.store.postgres import schema, shared_dir, urls
from moorage.store.postgres.pipeline import Pipeline
from moorage.store.postgres.reader import PostgresReader
from moorage.store.sqlite.database import open_for_reading
from moorage_protocol.errors import DirectoryError
from moorage_protocol.host.state_dir import Home
from moorage_protocol.payloads.payload_store import PayloadFiles

ARCHIVE_ID = int.from_bytes(b"Moor")
"""SQLite's `application_id` of an archive, which is a log's tables and a few of its own."""
_PATIENCE_SECONDS = 300.0
_SQLITE = b"SQLite format 3\0"
_WAY_OUT = "Name a state directory with --dir, or a log.sqlite, an archive or a URL with --log."


@dataclass(frozen=True)
class LogSource:
    path: Path
    """The SQLite file, or for a database the null device."""
    db: StoreConnection
    """Read-only, and outside a transaction."""
    home: Home | None
    files: PayloadFiles | None
    is_archive: bool = False
    store: str = field(default="", repr=False)
    """A database's URL, with any password."""
    is_directory: bool = False
    """It was named by its state directory, where all of its payloads belong."""

    @property
    def url(self) -> str:
        return self.store and urls.public(self.store)

    @property
    def name(self) -> str:
        """For messages, and for `open_source`."""
        return self.url or str(self.path)

    @property
    def bucket(self) -> Bucket | None:
        return self.files.bucket if isinstance(self.files, BucketFiles) else None

    @functools.cached_property
    def history(self) -> History | None:
        """Where its segments are. Those of a copied file are beside it."""
        folder = self.home.history if self.home else None
        if self.bucket:
            return BucketHistory(self.bucket, folder)
        return folder or (None if self.store else self.path.with_name("history"))

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        """Every payload that is held in a view that is taken in here stays until the end."""
        assert self.files
        return pinned_in_store(self.db) if self.store and self.bucket else pinned(self.files.folder)

    def hold_view(self) -> None:
        """From now on, a log that is growing is read as it is at this moment."""
        self.db.execute("BEGIN")


def _check_header(path: Path) -> None:
    """Only after SQLite gave up: closing the file would drop this process's locks on it."""
    try:
        with path.open("rb") as file:
            header = file.read(len(_SQLITE))
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from None
    if header != _SQLITE:
        raise LogError(f"{path} is not a log or an archive, or its start is damaged. {_WAY_OUT}")


def _files(db: StoreConnection, home: Home | None) -> PayloadFiles | None:
    try:
        choice = choice_of(db)
    except sqlite3.Error:  # Whatever reads the log will name the damage.
        choice = None
    if not (choice and choice.in_use):
        return PayloadFiles(home.payloads) if home and home.payloads.is_dir() else None
    bucket = Bucket(choice.url)
    if not (home or bucket.has_credentials()):  # An auditor may be given the database alone.
        return None
    return BucketFiles(home.payloads if home else Path(os.devnull), db, bucket)


def _open(path: Path, stack: contextlib.ExitStack) -> LogSource:
    try:
        db = stack.enter_context(contextlib.closing(open_for_reading(path)))
        is_archive = db.execute("PRAGMA application_id").fetchone()[0] == ARCHIVE_ID
        has_log = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'batches'").fetchone()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        _check_header(path)
        raise LogError(f"{path} cannot be read: {error}") from None
    if not has_log:
        raise LogError(f"{path} cannot be read as a log: it has no table of batches. {_WAY_OUT}")
    home = Home(path.parent)
    if is_archive or path != home.log:
        return LogSource(path, db, None, None, is_archive)
    return LogSource(path, db, home, _files(db, home))


def _connect(url: str, home: Home | None, stack: contextlib.ExitStack) -> LogSource:
    url = urls.with_password(url)
    pipeline = Pipeline(url, _PATIENCE_SECONDS, writable=False)
    stack.callback(pipeline.close)
    if (store := schema.identity(pipeline)) is None:
        raise LogError(
            f"there is no log in {pipeline.name}. A coordinator makes one when it starts."
        )
    if home:
        shared_dir.check_tie(pipeline, home)
    elif store.shared:
        # It has a state directory's layout. An auditor's host need not mount it.
        with contextlib.suppress(OSError):
            shared = Home(os.fsdecode(store.shared))
            home = shared if shared_dir.mark_of(shared.path) == store.id else None
    db = PostgresReader(pipeline)
    return LogSource(Path(os.devnull), db, home, _files(db, home), store=url)


def _open_place(place: Path, stack: contextlib.ExitStack) -> LogSource:
    try:
        if tie := shared_dir.tie_of(Home(place)):
            return replace(_connect(tie.url, Home(place), stack), is_directory=True)
        file = Home(place).log if place.is_dir() else place
        if not file.is_file():
            raise LogError(f"there is no log {'at' if file == place else 'in'} {place}. {_WAY_OUT}")
        return replace(_open(file, stack), is_directory=file != place)
    except OSError as error:
        raise LogError(f"cannot read {place}: {error.strerror}") from None
    except DirectoryError as error:
        raise LogError(str(error)) from None


@contextlib.contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[LogSource]:
    """Open a log for reading, also while a coordinator writes it. Raises `LogError`."""
    with contextlib.ExitStack() as stack:
        if urls.is_url(path):
            yield _connect(str(path), None, stack)
        else:
            yield _open_place(Path(path).expanduser().absolute(), stack)


def place_of(log: str) -> Path | str:
    """What `--log` names, in a form that may be shown, and given to a child process."""
    return urls.remember(log) if urls.is_url(log) else Path(log).expanduser().absolute()
