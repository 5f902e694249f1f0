"""Calls to providers, which take seconds or minutes, on threads beside the coordinator's cycles."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

from moorage.coordinator.pools.providers.registry import provider_of
from moorage_protocol.host.pool_settings import PoolSettings


class Call(NamedTuple):
    action: Literal["start", "stop", "list"]
    pool: str
    node: str = ""


class Answer(NamedTuple):
    call: Call
    problem: str = ""
    nodes: Mapping[str, bool] | None = None


class Calls(Protocol):
    answers: deque[Answer]

    def begin(self, call: Call) -> None: ...


class ThreadedCalls:
    def __init__(self, pools: tuple[PoolSettings, ...], log: str) -> None:
        self._providers = {each.pool.name: provider_of(each, log) for each in pools}
        self.answers = deque[Answer]()

    def begin(self, call: Call) -> None:
        threading.Thread(target=self._make, args=(call,), name="moorage-pools", daemon=True).start()

    def _make(self, call: Call) -> None:
        provider = self._providers[call.pool]
        actions: dict[str, Callable[[str], Mapping[str, bool] | None]] = {
            "start": provider.start,
            "stop": provider.stop,
            "list": lambda _: provider.nodes(),
        }
        try:
            self.answers.append(Answer(call, nodes=actions[call.action](call.node)))
        except Exception as error:  # Without an answer, the node would never be given back.
            self.answers.append(Answer(call, str(error) or repr(error)))
