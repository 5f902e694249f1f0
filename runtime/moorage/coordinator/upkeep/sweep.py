"""Deleting the files that no job holds: abandoned uploads, unused objects and unpacked code."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from moorage.store.ledger import Ledger
from moorage.store.payload_lock import is_pinned
from moorage_protocol.host.state_dir import Home
from moorage_protocol.payloads.payload_store import LASTING

_LEASES = 60
"""A file is on its way, in a message that is not here yet, for fewer leases than this."""
_AT_ONCE = 200


def on_its_way_seconds(ledger: Ledger) -> float:
    return max(_LEASES * ledger.cluster.state.lease_ms / 1000, 60)


class Sweep:
    """A file for one job goes once two rounds have found it unheld, and any other by its age."""

    def __init__(self, ledger: Ledger, home: Home) -> None:
        self._ledger, self._home = ledger, home
        self._pause = on_its_way_seconds(ledger)
        self._due = 0.0
        self._round: Iterator[Path] | None = None
        self._unheld: set[tuple[str, int]] = set()
        self._unheld_before: set[tuple[str, int]] = set()

    def step(self, now: float, oldest_ms: int) -> None:
        """Call it after a commit. What was last used before `oldest_ms` is past the retention."""
        if now < self._due or is_pinned(self._home.payloads):
            return
        self._round = self._round or self._paths()
        for path in (paths := [*itertools.islice(self._round, _AT_ONCE)]):
            with contextlib.suppress(OSError):
                self._look_at(path, oldest_ms)
        if not paths:
            self._round, self._due = None, now + self._pause
            self._unheld, self._unheld_before = set(), self._unheld

    def _paths(self) -> Iterator[Path]:
        home = self._home
        for folder in (home.payloads, *home.code_folders()):
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                yield from (Path(entry) for entry in entries)

    def _is_for_one_job(self, path: Path, status: os.stat_result) -> bool:
        if path.parent != self._home.payloads or not stat.S_ISREG(status.st_mode):
            return False
        if path.suffix:  # A receipt goes with its payload.
            return not path.with_suffix("").exists()
        # Earlier releases did not mark their objects.
        is_new = status.st_mtime * 1000 > self._ledger.cluster.state.policy_since
        return is_new and not status.st_mode & LASTING

    def _look_at(self, path: Path, oldest_ms: int) -> None:
        payload_refs, status = self._ledger.payload_refs, path.stat()
        is_due = status.st_mtime * 1000 < oldest_ms
        if not (is_due or self._is_for_one_job(path, status)) or payload_refs.is_held(path.name):
            return
        seen = path.name, status.st_mtime_ns  # One that is still being written is new each time.
        if is_due or seen in self._unheld_before:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            payload_refs.deleted.add(path.name)
        else:
            self._unheld.add(seen)
