"""The first worker's part in holding the GPUs of a split engine. Its turns start that engine."""

import math
import time

from moorage_protocol.model.work import Ending
from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.interface import Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool

_WITHOUT_ENGINE_SECONDS = 3.0
"""For how long the GPUs wait for a turn, when nothing is loaded."""


class EngineGangDriver(Driver):
    def __init__(self, worker: WorkerContext, pool: RunnerPool) -> None:
        self._worker, self._pool = worker, pool
        self.holders: dict[str, LocalAttempt] = {}
        """By job."""

    def start(self, attempt: LocalAttempt) -> bool:
        attempt.started = attempt.used_at = time.monotonic()
        self.holders[attempt.dispatch.work.id] = attempt
        return True

    def stop(self, attempt: LocalAttempt, why: Reason) -> None:
        attempt.stopping = attempt.stopping or why

    def advance(self, now: float) -> float:
        """The other workers keep their GPUs until this one reports that the engine is gone."""
        for job, attempt in list(self.holders.items()):
            engines = [engine for engine in self._pool.engines if engine.holder == job]
            for engine in engines:
                is_idle = not engine.attempts and now - engine.used > self._worker.plan.replica_idle
                if not engine.ending and (attempt.stopping or (is_idle and not engine.is_kept)):
                    engine.hand_back()
            if engines:
                attempt.used_at = now
            elif attempt.stopping or now - attempt.used_at > _WITHOUT_ENGINE_SECONDS:
                del self.holders[job]
                idle = Ending("succeeded", attempt.micros(now))
                ending = attempt.cut_short(now) if attempt.stopping else idle
                self._worker.link.ended(attempt.dispatch.ticket, ending)
        return now + 0.25 if self.holders else math.inf
