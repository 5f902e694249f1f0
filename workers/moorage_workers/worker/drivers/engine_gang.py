"""The first worker's part in holding the GPUs of a split engine. Its turns start that engine."""

import math
import time

from moorage_protocol.model.work import Ending
from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.engine_process import EngineProcess
from moorage_workers.worker.drivers.interface import Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool

_WITHOUT_ENGINE_SECONDS = 3.0
"""For how long the GPUs wait for a turn, when nothing is loaded."""


class EngineGangDriver(Driver):
    def __init__(self, worker: WorkerContext, pool: RunnerPool) -> None:
        self._worker, self._pool = worker, pool
        self.attempts: dict[str, LocalAttempt] = {}
        """By job, as the next."""
        self._latest: dict[str, EngineProcess] = {}

    def start(self, attempt: LocalAttempt) -> bool:
        attempt.started = attempt.used_at = time.monotonic()
        self.attempts[attempt.dispatch.work.id] = attempt
        return True

    def stop(self, attempt: LocalAttempt, why: Reason) -> None:
        if attempt.stopping in (None, "stopped"):
            attempt.stopping = why

    def _look_after(self, attempt: LocalAttempt, engine: EngineProcess, now: float) -> None:
        """Turns that have begun may finish, unless it has overrun or its worker shuts down."""
        if attempt.stopping == "stopped":
            for ticket in [t for t, turn in engine.attempts.items() if turn.started is None]:
                engine.stop(ticket, "stopped")
        is_unused = now - engine.used > self._worker.plan.replica_idle and not engine.is_kept
        is_over = not engine.attempts and (is_unused or attempt.stopping)
        if not engine.ending and (is_over or attempt.stopping == "over_limit"):
            engine.end(gently=False)

    def advance(self, now: float) -> float:
        """The other workers keep their GPUs until this one reports that the engine is gone."""
        for job, attempt in list(self.attempts.items()):
            if engines := [engine for engine in self._pool.engines if engine.engine_job == job]:
                attempt.used_at, self._latest[job] = now, engines[-1]
                self._look_after(attempt, engines[-1], now)
            elif attempt.stopping or now - attempt.used_at > _WITHOUT_ENGINE_SECONDS:
                del self.attempts[job]
                ending = Ending("succeeded", attempt.micros(now))
                if attempt.stopping not in (None, "stopped"):
                    ending = attempt.cut_short(now)
                if last := self._latest.pop(job, None):
                    ending = last.process.measured_whole(attempt, ending)
                self._worker.link.ended(attempt.dispatch.ticket, ending)
        return now + 0.25 if self.attempts else math.inf
