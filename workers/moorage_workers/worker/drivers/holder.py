"""Keeping a device for the one process of a gang, which another worker runs."""

import time

from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.interface import Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool


class HolderDriver(Driver):
    def __init__(self, worker: WorkerContext, pool: RunnerPool) -> None:
        self._link, self._pool = worker.link, pool

    def start(self, attempt: LocalAttempt) -> bool:
        attempt.started = time.monotonic()
        if attempt.dispatch.work.kind == "engine":  # It is told to take nearly all.
            return self._pool.make_room(self._pool.available)
        return self._pool.prepare_for(attempt)

    def stop(self, attempt: LocalAttempt, why: Reason) -> None:
        attempt.stopping = why
        self._link.ended(attempt.dispatch.ticket, attempt.cut_short(time.monotonic()))
