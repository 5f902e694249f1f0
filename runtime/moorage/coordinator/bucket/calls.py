"""Calls to the bucket, on threads. What follows from each is done later, within a cycle."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from moorage.store.bucket.s3 import CONNECTIONS
from moorage.store.errors import BucketError

log = logging.getLogger("moorage")

T = TypeVar("T")
_Call = tuple[Hashable, Callable[[], Any], Callable[[Any], object], Callable[[str], object]]
_COMPLAIN_EVERY_SECONDS = 60.0


class BucketCalls:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._ended: deque[tuple[_Call, Any, Exception | None]] = deque()
        self.wake: Callable[[], None] = lambda: None
        self._threads, self._is_closed = 0, False
        self._complain_at = 0.0
        self.running: set[Hashable] = set()
        self.sound_since = time.monotonic()
        """No call has failed since then."""

    def start(
        self,
        name: Hashable,
        call: Callable[[], T],
        then: Callable[[T], object],
        otherwise: Callable[[str], object] = lambda _: None,
    ) -> None:
        """Unless one of that name is under way."""
        if name in self.running:
            return
        self.running.add(name)
        self._waiting.put((name, call, then, otherwise))
        if self._threads < min(len(self.running), CONNECTIONS):
            self._threads += 1
            threading.Thread(target=self._run, name="moorage-bucket", daemon=True).start()

    def _run(self) -> None:
        while (call := self._waiting.get()) and not self._is_closed:
            try:
                self._ended.append((call, call[1](), None))
            except Exception as error:
                self._ended.append((call, None, error))
            self.wake()

    def settle(self) -> bool:
        """Tells whether any call has ended."""
        for _ in range(count := len(self._ended)):
            (name, _, then, otherwise), result, error = self._ended.popleft()
            self.running.remove(name)
            if error:
                otherwise(self._note_failure(error))
            else:
                then(result)
        return count > 0

    def _note_failure(self, error: Exception) -> str:
        if isinstance(error, BucketError | OSError):
            return self.note_trouble(str(error))
        return self.note_trouble(f"a call to the bucket failed: {error!r}", error)

    def note_trouble(self, problem: str, trace: Exception | None = None) -> str:
        self.sound_since = now = time.monotonic()
        if now >= self._complain_at:
            self._complain_at = now + _COMPLAIN_EVERY_SECONDS
            log.error("%s. What needs the bucket waits.", problem, exc_info=trace)
        return problem

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._threads):
            self._waiting.put(None)
