"""Sending an outside engine's tokens on in groups.

Each message wakes the worker, the coordinator and a client, which may share the engine's cores.
"""

import threading
import time
from collections.abc import Callable

from moorage_workers.ipc.engine_messages import Step

SECONDS = 0.1
"""The longest that a token is held."""


class Pacer:
    """Any thread may use it."""

    def __init__(self, send: Callable[[Step], None]) -> None:
        self._send, self._lock, self._is_holding = send, threading.Lock(), threading.Event()
        self._held: list[tuple[int, int, str]] = []
        self._due = 0.0
        threading.Thread(target=self._send_when_due, daemon=True).start()

    def add(self, ticket: int, text: str, at_once: bool) -> None:
        with self._lock:
            self._held.append((ticket, 0, text))
            self._is_holding.set()
        if at_once or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            self._is_holding.clear()
            if held := self._held:
                self._held, self._due = [], time.monotonic() + SECONDS
                self._send(Step(held))

    def _send_when_due(self) -> None:
        while self._is_holding.wait():
            time.sleep(max(self._due - time.monotonic(), 0))
            if time.monotonic() >= self._due:
                self.flush()
