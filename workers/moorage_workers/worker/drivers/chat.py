"""Orders for chats and turns: each goes to its tenant's reader, or to its engine."""

import math
import time
from collections.abc import Mapping

from moorage_protocol.model.events import ErasedFrom
from moorage_protocol.model.inference import ALL_TENANTS
from moorage_protocol.model.work import RETURNED
from moorage_protocol.wire.messages import Dispatch, Generating
from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.engine_process import EngineProcess
from moorage_workers.worker.drivers.interface import Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool

_READER_IDLE_SECONDS = 600.0
_LOOK_SECONDS = 0.05
_MOST_IDLE_ENGINES = 8


def _is_for(runner: EngineProcess, dispatch: Dispatch) -> bool:
    """A reader is in its submitter's kind of sandbox, so it reads only models that they may."""
    if isinstance(order := dispatch.text, Generating):
        return runner.engine == order.route.engine
    whose = runner.engine, runner.resident.tenant, runner.is_guest
    return whose == ("", dispatch.work.tenant, dispatch.is_guest)


class ChatDriver(Driver):
    def __init__(
        self, worker: WorkerContext, pool: RunnerPool, engine_jobs: Mapping[str, LocalAttempt]
    ) -> None:
        """`engine_jobs` are the attempts that hold the GPUs of split engines, by job."""
        self._worker, self._pool, self._engine_jobs = worker, pool, engine_jobs
        self._readers: list[EngineProcess] = []
        self._waiting: dict[int, LocalAttempt] = {}

    @property
    def runners(self) -> list[EngineProcess]:
        return self._readers + self._pool.engines

    def has_processes(self) -> bool:
        return bool(self._readers or self._pool.engines)

    def gathering(self) -> float:
        return 0 if self._waiting or self.has_processes() else math.inf

    def start(self, attempt: LocalAttempt) -> bool:
        self._waiting[attempt.dispatch.ticket] = attempt
        return True

    def stop(self, attempt: LocalAttempt, why: Reason) -> None:
        if self._waiting.pop(ticket := attempt.dispatch.ticket, None):
            self._worker.link.ended(ticket, RETURNED)
        for runner in self.runners:
            if ticket in runner.attempts:
                runner.stop(ticket, why)

    def forget(self, erased: ErasedFrom) -> None:
        for runner in self.runners:
            runner.is_spoilt |= erased.prompts and erased.tenant in runner.tenants

    def is_forgetting(self) -> bool:
        return any(runner.is_spoilt for runner in self.runners)

    def close(self) -> None:
        for runner in self.runners:
            runner.end(gently=bool(runner.engine))

    def tidy(self, now: float) -> None:
        for reader in self._readers:
            if not reader.attempts and now - reader.used > _READER_IDLE_SECONDS:
                reader.end(gently=False)
        for engine in self._pool.engines:
            is_idle = not engine.attempts and now - engine.used > self._worker.plan.replica_idle
            if engine.is_extra and is_idle and engine.stage in ("over", "suspended"):
                engine.end(gently=True)

    def advance(self, now: float) -> float:
        # Engines that are wanted get their turns first, so that none of them is taken for idle.
        for may_spawn in (False, True) if self._waiting else ():
            for ticket, attempt in list(self._waiting.items()):
                if self._has_lost_gpus(attempt.dispatch):
                    self.stop(attempt, "stopped")
                    continue
                try:
                    runner = self._find(attempt.dispatch)
                    if may_spawn and not runner:
                        runner = self._spawn(attempt.dispatch)
                    if runner and runner.stage == "over":
                        runner.give(self._waiting.pop(ticket))
                    elif runner and runner.stage == "suspended" and may_spawn:
                        self._pool.resume_engine(runner)
                except OSError as error:
                    del self._waiting[ticket]
                    self._worker.link.ended(ticket, *self._worker.unstartable(str(error)))
        for runner in self.runners:
            runner.advance(now)
        return now + _LOOK_SECONDS if self._waiting else math.inf

    def _has_lost_gpus(self, dispatch: Dispatch) -> bool:
        if not (isinstance(order := dispatch.text, Generating) and order.route.engine_job):
            return False
        if held := self._engine_jobs.get(order.route.engine_job):
            held.used_at = time.monotonic()
        return not held or bool(held.stopping)

    def _find(self, dispatch: Dispatch) -> EngineProcess | None:
        usable = (runner for runner in self.runners if not (runner.ending or runner.is_spoilt))
        return next((runner for runner in usable if _is_for(runner, dispatch)), None)

    def _spawn(self, dispatch: Dispatch) -> EngineProcess | None:
        """None while the memory that it needs is still being freed."""
        order = dispatch.text if isinstance(dispatch.text, Generating) else None
        spoilt = (runner for runner in self.runners if runner.is_spoilt)
        if any(each.resident.tenant in (dispatch.work.tenant, ALL_TENANTS) for each in spoilt):
            return None
        held = (
            self._engine_jobs[order.route.engine_job] if order and order.route.engine_job else None
        )
        if order:
            self._free_host(order.route.plan.host_memory)
            if not self._pool.make_room(self._pool.available if held else order.route.plan.memory):
                return None
        group = self._pool.engines if order else self._readers
        group.append(EngineProcess(self._worker, dispatch, order, group.remove, held))
        return group[-1]

    def _free_host(self, wanted: int) -> None:
        engines = [engine for engine in self._pool.engines if not engine.ending]
        idle = sorted((e for e in engines if not e.attempts), key=lambda engine: engine.used)
        held = sum(engine.host_memory for engine in engines)
        # What is idle is reserved nowhere, so it may keep only half of the host's memory.
        while idle and (
            len(idle) >= _MOST_IDLE_ENGINES
            or (wanted and held + wanted > self._worker.host_memory / 2)
        ):
            held -= idle[0].host_memory
            idle.pop(0).end(gently=True)
