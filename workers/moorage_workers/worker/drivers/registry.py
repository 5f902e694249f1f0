"""The driver of each kind of job."""

from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.drivers.chat import ChatDriver
from moorage_workers.worker.drivers.command import CommandDriver
from moorage_workers.worker.drivers.engine_gang import EngineGangDriver
from moorage_workers.worker.drivers.function import FunctionDriver
from moorage_workers.worker.drivers.holder import HolderDriver
from moorage_workers.worker.drivers.interface import HOLDER, Driver
from moorage_workers.worker.drivers.runner_pool import RunnerPool
from moorage_workers.worker.drivers.session import SessionDriver


def drivers_of(worker: WorkerContext, pool: RunnerPool) -> dict[str, Driver]:
    sessions, gangs = SessionDriver(worker, pool), EngineGangDriver(worker, pool)
    chats = ChatDriver(worker, pool, gangs.attempts)
    return {
        "function": FunctionDriver(worker, pool),
        "command": CommandDriver(worker, pool),
        "session": sessions,
        "call": sessions,
        "chat": chats,
        "turn": chats,
        "engine": gangs,
        HOLDER: HolderDriver(worker, pool),
    }
