"""Hashing and syncing the files of jobs in a line, while their runner keeps the device busy."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace

from moorage_protocol.errors import PayloadError
from moorage_protocol.model.work import Ending, Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_workers.ipc import result_buffers
from moorage_workers.isolation.sandboxes import Sandbox
from moorage_workers.worker.attempt import LocalAttempt
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.requests import files

T = TypeVar("T")
_THREADS = 4


class BackgroundFiles:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._results = PayloadFiles(worker.files.folder, patient=True)
        self._readers = ThreadPoolExecutor(_THREADS, "moorage-inputs")
        self._writers = ThreadPoolExecutor(_THREADS, "moorage-results")
        """On a full disk, all of these may wait."""
        self._publishing: dict[Future[Ref], tuple[int, Ending]] = {}

    def _start(self, threads: ThreadPoolExecutor, work: Callable[..., T], *given: Any) -> Future[T]:
        future = threads.submit(work, *given)
        future.add_done_callback(lambda _: self._worker.children.poller.wake())
        return future

    def _is_whole(self, ref: Ref) -> bool:
        with contextlib.suppress(PayloadError):
            self._worker.files.check(ref, self._worker.files.map(ref))
            return True
        return False  # Its runner will find that out too, and say why.

    def is_being_checked(self, attempt: LocalAttempt) -> bool:
        """The first call begins that, if its input is a file."""
        if attempt.dispatch.data is None and not attempt.checked:
            attempt.checked = self._start(
                self._readers, self._is_whole, attempt.dispatch.work.input
            )
        return bool(attempt.checked and not attempt.checked.done())

    def publish(self, ticket: int, ending: Ending, sandbox: Sandbox, draft: str) -> None:
        """The device is free at once. The ending is reported when its result is on disk."""
        self._worker.link.machine.ended(ticket)
        if buffer := sandbox.buffers.get(draft):  # Its sandbox may be closed meanwhile.
            future = self._start(self._writers, self._store, os.dup(buffer.fileno()))
        else:
            future = self._start(self._writers, files.publish, sandbox, self._worker.files, draft)
        self._publishing[future] = ticket, ending

    def _store(self, buffer: int) -> Ref:
        with open(buffer, "rb"):
            return self._results.store_whole(result_buffers.take(buffer))

    def stop_waiting(self) -> None:
        """For room on a full disk."""
        self._results.patient = False

    def report(self) -> None:
        for future in [future for future in self._publishing if future.done()]:
            ticket, ending = self._publishing.pop(future)
            try:
                ending = replace(ending, payload=future.result())
            except (OSError, PayloadError) as error:
                detail = f"its result could not be stored: {getattr(error, 'strerror', error)}"
                ending = Ending(
                    "crashed" if self._results.patient else "lost",
                    ending.micros,
                    detail=detail[:256],
                )
            self._worker.link.ended(ticket, ending)

    @property
    def is_busy(self) -> bool:
        return bool(self._publishing)
