"""Tying a state directory to a store, and to the directory that its coordinators share.

The store has an id. A file with it marks the shared directory, and another the state directory,
from which links lead to what is shared. So workers and clients need to know only the latter.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from moorage.store.bucket.catalog import choice_of
from moorage.store.postgres import schema
from moorage.store.postgres.pipeline import Pipeline
from moorage.store.postgres.reader import PostgresReader
from moorage_protocol.errors import DirectoryError
from moorage_protocol.host.state_dir import Home
from moorage_protocol.payloads.payload_store import write_whole
from moorage_protocol.record import Record

_MARK = "store.id"
_FOLDERS = ("payloads", "checkpoints", "history")
KEYS = ("signing.key", "transport.key", "secrets.key")


class StoreLink(Record, frozen=True):
    id: str
    url: str
    """Without its password."""


def tie_of(home: Home) -> StoreLink | None:
    try:
        return msgspec.json.decode(home.store.read_bytes(), type=StoreLink)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        why = getattr(error, "strerror", error)
        raise DirectoryError(f"cannot read {home.store}: {why}") from None


def mark_of(shared: Path) -> str | None:
    try:
        return (shared / _MARK).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def check_kind(home: Home, store: str, shared: str) -> None:
    """Refuse what would put a second log over the first one's payloads."""
    if store and home.log.exists():
        raise DirectoryError(
            f"{home.path} holds a log of its own. Choose another directory, or move that log to "
            "the store with `moorage backup` and `moorage restore`."
        )
    if not store and (tie := tie_of(home)):
        raise DirectoryError(f"the log of {home.path} is in {tie.url}. Give that with --store.")
    if not store and shared:
        raise DirectoryError("a shared directory is for the coordinators of a store. Give --store.")
    if not store and (home.path / _MARK).exists():
        raise DirectoryError(f"{home.path} is a store's shared directory. Choose another.")


def check_tie(pipeline: Pipeline, home: Home) -> None:
    found = schema.identity(pipeline)
    if (tie := tie_of(home)) and not (found and found.id == tie.id):
        raise DirectoryError(
            f"{home.path} belongs to another log than the one in {pipeline.name}. "
            f"It was in {tie.url}. Give that store, or choose another directory."
        )


def _claim(pipeline: Pipeline, id: str, shared: Path, given: bool) -> None:
    rows = pipeline.run([("BEGIN", ()), schema.ALONE, ("SELECT shared FROM store", ())])
    known, mark = rows[0][0], mark_of(shared)
    if known is not None and mark != id:
        problem = f"{shared} is not that directory" if given else "none was given"
        raise DirectoryError(
            f"the coordinators of {pipeline.name} share {os.fsdecode(known)}, and {problem}. "
            "Mount it, and name it with --shared."
        )
    if mark is None:
        if Home(shared).log.exists():
            raise DirectoryError(f"{shared} holds another log. Share an empty directory.")
        shared.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(shared / _MARK, f"{id}\n".encode(), os.replace)
    elif mark != id:
        raise DirectoryError(
            f"{shared} belongs to another store than {pipeline.name}. Share an empty directory."
        )
    pipeline.run([("UPDATE store SET shared = $1", (os.fsencode(shared),)), ("COMMIT", ())])


def _check_free(link: Path, target: Path) -> None:
    if link.is_symlink() or not link.exists() or link.resolve() == target.resolve():
        return
    if not link.is_dir() or any(link.iterdir()):
        raise DirectoryError(f"{link} is in the way of {target}. Move it there, or away.")


def _link(link: Path, target: Path) -> None:
    while link.resolve() != target.resolve():
        with contextlib.suppress(FileExistsError):  # A worker that is starting made the folder.
            if link.is_symlink():
                link.unlink()
            elif link.exists():
                link.rmdir()
            link.symlink_to(target)


def detach(home: Home) -> None:
    """Once all that was shared is in a bucket."""
    for name in (*_FOLDERS, *KEYS):
        if (link := home.path / name).is_symlink() and home.store.exists():
            link.unlink()
    for name in _FOLDERS:
        (home.path / name).mkdir(mode=0o700, exist_ok=True)


def _tie(pipeline: Pipeline, home: Home, id: str) -> None:
    if tie_of(home) != (wanted := StoreLink(id, pipeline.name)):
        write_whole(home.store, msgspec.json.encode(wanted), os.replace)


def attach(pipeline: Pipeline, home: Home, shared: str, objects: str = "") -> None:
    """Set the store up if it is new. Without `shared`, the state directory serves as that.

    A store with a bucket shares no directory, except to move what is in it.
    """
    check_tie(pipeline, home)
    store, folder = schema.ensure(pipeline), Path(shared or home.path)
    id, choice = store.id, choice_of(PostgresReader(pipeline))
    try:
        if is_moved := bool(choice and choice.in_use):
            home.bucket.touch(0o600)
        if is_moved or (objects and store.shared is None):
            return _tie(pipeline, home, id)
        if choice and objects and mark_of(folder) != id:
            raise DirectoryError(
                f"the move of {pipeline.name} to a bucket is not complete. Let it end on a "
                f"coordinator that has {os.fsdecode(store.shared or b'')}."
            )
        for name in (*_FOLDERS, *KEYS):
            _check_free(home.path / name, folder / name)
        _claim(pipeline, id, folder, bool(shared))
        _tie(pipeline, home, id)
        for name in _FOLDERS:
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        for name in (*_FOLDERS, *KEYS):
            _link(home.path / name, folder / name)
    except OSError as error:
        raise DirectoryError(f"cannot use {folder} as the shared directory: {error}") from None
