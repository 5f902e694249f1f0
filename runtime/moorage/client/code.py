"""Snapshots of the user's own code, which travel with their jobs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from moorage_protocol import limits
from moorage_protocol.errors import InvalidValue
from moorage_protocol.launch import SnapshotFile
from moorage_protocol.payloads import SALT, PayloadFiles
from moorage_protocol.units import show_bytes
from moorage_protocol.work import Ref

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]
_NEVER = frozenset({".git", "__pycache__", ".ipynb_checkpoints"})


def _rules_in(folder: Path) -> Rules:
    from pathspec import GitIgnoreSpec

    try:
        text = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape")
    except (FileNotFoundError, IsADirectoryError):
        return ()
    try:
        return ((folder, GitIgnoreSpec.from_lines(text.splitlines())),)
    except ValueError as error:
        raise InvalidValue(f"code: {folder / '.gitignore'} cannot be read: {error}") from None


def _inherited_rules(path: Path) -> Rules:
    """Of the folders from the repository's root down to `path`'s; without one, from the current."""
    tops = [folder for folder in (path, *path.parents) if (folder / ".git").exists()]
    top = tops[0] if tops else Path.cwd()
    folders = [folder for folder in reversed(path.parents) if folder.is_relative_to(top)]
    rules = tuple(rule for folder in folders for rule in _rules_in(folder))
    return () if _is_ignored(path, True, rules) else rules  # It was asked for by name.


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(f"{path.relative_to(folder)}{'/' * is_folder}").include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, rules: Rules, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back up.
        return
    rules += _rules_in(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir()
        if path.name in _NEVER or _is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            if path.is_file():
                yield path
        elif not (path / "pyvenv.cfg").exists() and not (path / "run/coordinator.lock").exists():
            yield from _walk(path, rules, above | {real})


@dataclass(frozen=True)
class Snapshot:
    ref: Ref
    path: tuple[bytes, ...]
    """Its folders to import from."""
    names: dict[Path, bytes]
    """Where in it each file is."""


class Code:
    """Each path goes into the snapshot under its own name. It is read again when it changes."""

    def __init__(self, paths: tuple[Path, ...]) -> None:
        for path in paths:
            if not path.exists():
                raise InvalidValue(f"code: {path} does not exist")
        if len({path.name for path in paths}) < len(paths):
            raise InvalidValue("code: two of the paths have the same last part. Name their parent.")
        self._paths = paths
        self._latest: tuple[object, Snapshot] | None = None

    def _list(self) -> dict[Path, tuple[bytes, os.stat_result]]:
        found, size = {}, 0
        for top in self._paths:
            for path in _walk(top, _inherited_rules(top), frozenset()) if top.is_dir() else [top]:
                found[path] = os.fsencode(path.relative_to(top.parent)), path.stat()
                size += found[path][1].st_size
                if size > limits.SNAPSHOT or len(found) > limits.SNAPSHOT_FILES:
                    largest = max(found, key=lambda path: found[path][1].st_size)
                    raise InvalidValue(
                        f"code: {top} is over the limit of {show_bytes(limits.SNAPSHOT)} or "
                        f"{limits.SNAPSHOT_FILES} files; the largest so far is {largest}. "
                        "List data in .gitignore, and send it with client.put()."
                    )
        return found

    def snapshot(self, files: PayloadFiles) -> Snapshot:
        try:
            found = self._list()
            stamps = [(name, s.st_ctime_ns, s.st_size, s.st_ino) for name, s in found.values()]
            if self._latest and self._latest[0] == stamps and files.touch(self._latest[1].ref):
                return self._latest[1]
            listing = [SnapshotFile(name, bool(s.st_mode & 0o100)) for name, s in found.values()]
            contents = [path.read_bytes() for path in found]
        except OSError as error:
            raise InvalidValue(f"code: {error}") from None
        # Unsalted, so that equal code is stored and unpacked once, whoever sends it.
        ref = files.store_file([msgspec.msgpack.encode(listing), *contents], bytes(SALT))
        roots = [
            os.fsencode(folder.relative_to(top.parent))
            for top in self._paths
            for folder in (top, top / "src")
            if folder.is_dir() and not (top / "__init__.py").exists()
        ]
        snapshot = Snapshot(ref, (*roots, b""), {path: name for path, (name, _) in found.items()})
        self._latest = stamps, snapshot
        return snapshot
