"""Functions run in the runners of the pool."""

import math

from moorage_protocol.model.events import ErasedFrom
from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.interface import Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool


class FunctionDriver(Driver):
    def __init__(self, worker: WorkerContext, pool: RunnerPool) -> None:
        self._worker, self._pool = worker, pool

    def start(self, attempt: LocalAttempt) -> bool:
        pool = self._pool
        self._worker.load(attempt)
        runner = None if attempt.dispatch.work.gang else pool.idle_for(attempt)
        if not pool.prepare_for(attempt, runner) or (not runner and pool.templates.is_starting):
            return False
        if runner:
            runner.adopt(attempt)
        runner = runner or pool.spawn(attempt)
        runner.give(attempt, pool.budget(attempt, runner))
        return True

    def follow(self, attempt: LocalAttempt, last: LocalAttempt) -> bool:
        self._worker.load(attempt)
        if self._pool.files.is_being_checked(attempt):
            return False
        for runner in self._pool.runners:
            if runner.attempts and runner.attempts[-1] is last:
                if runner.ending or last.snapshot != attempt.snapshot or not runner.serves(attempt):
                    return False
                runner.give(attempt, self._pool.budget(attempt, runner))
                return True
        return False

    def extend(self, last: LocalAttempt, more: list[LocalAttempt]) -> bool:
        for runner in self._pool.runners:
            if runner.attempts and runner.attempts[-1] is last and runner.serves(last):
                runner.give_more(more)
                return True
        return False

    def take_back(self, attempt: LocalAttempt) -> None:
        for runner in self._pool.runners:
            if attempt in runner.attempts:
                self._worker.link.machine.unstarted(runner.take_back())

    def stop(self, attempt: LocalAttempt, why: Reason) -> None:
        self.take_back(attempt)
        for runner in self._pool.runners:
            if runner.attempts:
                runner.read_results()  # It may have finished by now.
            if attempt in runner.attempts:
                attempt.stopping = attempt.stopping or why
                runner.end(gently=why != "over_limit")

    def advance(self, now: float) -> float:
        for runner in self._pool.runners:
            runner.flush()
        self._pool.files.report()
        return math.inf

    def gathering(self) -> float:
        return min([r.gathering for r in self._pool.runners if r.attempts], default=math.inf)

    def tidy(self, now: float) -> None:
        self._pool.tidy(now)

    def forget(self, erased: ErasedFrom) -> None:
        self._pool.retire(erased.tenant)

    def is_forgetting(self) -> bool:
        return any(runner.ending and not runner.attempts for runner in self._pool.runners)

    def close(self) -> None:
        for runner in self._pool.runners:
            runner.end(gently=False)
        self._pool.templates.end_all(for_good=True)
        self._pool.builds.close()
        self._pool.files.stop_waiting()

    def has_processes(self) -> bool:
        pool = self._pool
        return (
            bool(pool.runners or pool.builds.running)
            or pool.files.is_busy
            or not pool.templates.is_empty
        )
