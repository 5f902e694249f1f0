"""Whether the bucket answers. The coordinator does not see how transfers fare."""

import functools
import logging

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.store.bucket.catalog import MARK
from moorage.store.bucket.s3 import Bucket

log = logging.getLogger("moorage")

_EVERY_SECONDS = _SLOW_SECONDS = 5.0


class Watch:
    def __init__(self, bucket: Bucket, calls: BucketCalls) -> None:
        self._bucket, self._calls = bucket, calls
        self._asked, self._is_asking = -_EVERY_SECONDS, False
        self.problem = ""

    def step(self, now: float) -> None:
        if not self._is_asking and now >= self._asked + _EVERY_SECONDS:
            self._asked, self._is_asking = now, True
            ask = functools.partial(self._bucket.read, MARK)
            self._calls.start("watch", ask, lambda _: self._answered(""), self._answered)
        elif self._is_asking and now >= self._asked + _SLOW_SECONDS:
            self.problem = self._calls.note_trouble(f"{self._bucket.url} does not answer")

    def _answered(self, problem: str) -> None:
        if self.problem and not problem:
            log.info("%s answers again", self._bucket.url)
        self.problem, self._is_asking = problem, False
