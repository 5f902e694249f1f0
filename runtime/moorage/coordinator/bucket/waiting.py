"""Waiting for a call to the bucket while the coordinator does not serve, and keeps its lease."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

import trio

from moorage.store.errors import BucketError

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="moorage-bucket", daemon=True).start()
    return future


class Waiting:
    def __init__(self, pause: Callable[[], None]) -> None:
        self._pause = pause

    def _turns(self, future: "Future[T]", seconds: float) -> Iterator[None]:
        until = time.monotonic() + seconds
        while not wait([future], 0.05).done:
            self._pause()
            if time.monotonic() > until:
                raise BucketError("the bucket is slow to answer")
            yield

    async def __call__(self, call: Callable[[], T], seconds: float = math.inf) -> T:
        """A signal can stop the coordinator meanwhile."""
        for _ in self._turns(future := in_background(call), seconds):
            await trio.lowlevel.checkpoint()
        self._pause()
        await trio.lowlevel.checkpoint()
        return future.result()

    def blocking(self, call: Callable[[], T], seconds: float = math.inf) -> T:
        for _ in self._turns(future := in_background(call), seconds):
            pass
        return future.result()
