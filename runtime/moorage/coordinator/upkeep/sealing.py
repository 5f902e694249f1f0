"""Moving history that is past the retention out of the live store, one segment at a time.

Another process writes the file. It counts once a commit lists it, and only then do its rows go. So
a crash at any point leaves at worst a file that is written again.
"""

import contextlib
import logging
import shutil
import time

from moorage.receipts.tree import JobTree
from moorage.store import snapshots
from moorage.store.errors import MissingSegment, NotFetchedYet
from moorage.store.history.segment_file import SegmentReader
from moorage.store.history.segments import DRAFT, Segment
from moorage.store.ledger import Ledger
from moorage.store.reading.task_process import TaskFailed, TaskProcess
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home

log = logging.getLogger("moorage")

_RETRY_SECONDS = 60.0
_ABANDONED_SECONDS = 3600.0


class Sealing:
    def __init__(
        self, ledger: Ledger, tree: JobTree, home: Home, config: CoordinatorConfig
    ) -> None:
        self._ledger, self._sealed, self._home, self._config = ledger, ledger.sealed, home, config
        self._process: TaskProcess[list[Segment]] | None = None
        self._tree, self._retry, self._is_checked = tree, 0.0, False
        self._looked_at: tuple[int, int] | None = None
        self.is_busy = False
        with contextlib.suppress(OSError):
            self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Drafts, and the parts of an index that has since been made again."""
        for path in self._home.history.glob(f"{DRAFT}*"):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(path)
        parts = {*self._home.history.glob(f"{self._ledger.head.log}-*.jobs.*")}
        for path in parts - {self._home.history / name for name in self._sealed.names()}:
            path.unlink()

    def step(self, now: float) -> None:
        """Within a cycle."""
        self.is_busy = False
        try:
            if now >= self._retry:
                self._step()
        except NotFetchedYet:
            pass
        except (TaskFailed, MissingSegment, OSError) as error:
            log.error("old history cannot be sealed, and stays in the live store: %s", error)
            self.close()
            self._retry, self._looked_at = now + _RETRY_SECONDS, None

    def _step(self) -> None:
        ledger, sealed = self._ledger, self._sealed
        if self._process:
            if (written := self._process.poll()) is not None:
                self._process, self._looked_at, self._is_checked = None, None, False
                for segment in written:
                    sealed.add(segment)
        elif sealed.unfinished:
            for segment in () if self._is_checked else sealed.unfinished:
                SegmentReader(ledger.history, segment).close()
            self._is_checked = True
            sealed.delete_some()
            self.is_busy = True
        elif self._looked_at != (
            ends := (ledger.cluster.state.expired_through, self._tree.in_blocks)
        ):
            due = sealed.due(ledger.head.log, snapshots.LAYOUT, self._config.segment_events, *ends)
            if not due:
                self._looked_at = ends
            # A start must need no segment.
            elif not ledger.shortage and ledger.has_snapshot_after(max(each.stop for each in due)):
                self._process = TaskProcess(
                    "moorage.store.sealing", due, list[Segment], self._home, self._config.store
                )

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None
