"""A worker's part in an erasure: its processes' memory, its caches and its copies of payloads."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from moorage_protocol import limits
from moorage_protocol.host.safe_remove import doom, remove_doomed
from moorage_protocol.host.tenant_caches import doom_caches
from moorage_protocol.wire import messages as m
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.interface import Driver

log = logging.getLogger("moorage")

_TIDY_SECONDS, _RETRY_SECONDS = 10.0, 5.0
_DIGEST = 64


class Purger:
    def __init__(
        self, worker: WorkerContext, drivers: list[Driver], drop_unused_files: Callable[[], bool]
    ) -> None:
        """`drop_unused_files` is false if it has to be called again."""
        self._worker, self._drivers, self._drop_unused_files = worker, drivers, drop_unused_files
        self._thread = ThreadPoolExecutor(1, "moorage-purge")
        self._purge: m.Purge | None = None
        self._discard: m.Discard | None = None
        self._removal: Future[None] | None = None
        self._tidy_at = self._retry_at = 0.0

    def take(self, order: m.Purge | m.Discard) -> None:
        """A later purge covers all that an unfinished one does."""
        if isinstance(order, m.Purge):
            self._purge, self._discard, self._removal = order, None, None
            for driver in self._drivers:
                for erased in order.tenants:
                    driver.forget(erased)
            self._ask(order.through)
            return
        for session in order.sessions:
            self._worker.sandboxes.scratch.forget(session)
        if self._purge and order.through == self._purge.through:
            self._discard = order

    def _ask(self, through: int) -> None:
        worker, code = self._worker, set[str]()
        for folder in worker.state.code_folders() if through else ():
            code.update(path.name for path in folder.glob("?" * _DIGEST))
        sessions = [name for name in worker.sandboxes.scratch.sessions() if 0 < len(name) <= 64]
        if through or sessions:
            lists = (tuple(names)[: limits.ITEMS] for names in (code, sessions))
            worker.link.connection.send(m.Copies(through, *lists))

    def _remove(self, purge: m.Purge, discard: m.Discard) -> None:
        state, gone = self._worker.state, set(discard.code)
        folders: list[Path] = state.code_folders()
        for folder in folders:
            for path in [path for path in folder.glob("*") if path.name in gone]:
                doom(path, folder)
        for erased in purge.tenants:
            folders += doom_caches(state, erased)
        for folder in dict.fromkeys(folders):
            for _ in remove_doomed(folder):
                pass
        self._worker.sandboxes.scratch.wait()

    def _retry(self, error: BaseException, now: float) -> None:
        log.error("an erasure waits: %s", error)
        self._retry_at = now + _RETRY_SECONDS

    def advance(self, now: float) -> None:
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_SECONDS
            self._ask(0)
        if not (self._purge and self._discard) or now < self._retry_at:
            return
        if not self._removal and not any(driver.is_forgetting() for driver in self._drivers):
            try:
                if not self._drop_unused_files():
                    return
            except OSError as failure:
                self._retry(failure, now)
                return
            self._worker.forget_launches()
            self._removal = self._thread.submit(self._remove, self._purge, self._discard)
            self._removal.add_done_callback(lambda _: self._worker.children.poller.wake())
        if self._removal and self._removal.done():
            error, self._removal = self._removal.exception(), None
            if error:
                self._retry(error, now)
            else:
                self._worker.link.connection.send(m.Purged(self._purge.through))
                self._purge = self._discard = None
