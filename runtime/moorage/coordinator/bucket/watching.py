"""Whether the bucket answers. The coordinator does not see how transfers fare."""

import functools
import logging

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.store.bucket.catalog import MARK, Choice
from moorage.store.bucket.s3 import Bucket

log = logging.getLogger("moorage")

_EVERY_SECONDS = _SLOW_SECONDS = 5.0


def lost_mark(bucket: Bucket, choice: Choice) -> str:
    return (
        f"{bucket.url} has lost {MARK}, which held {choice.id}, and may have lost payloads too. "
        "If its store is whole, write that file again"
    )


class Watch:
    def __init__(self, bucket: Bucket, calls: BucketCalls, choice: Choice) -> None:
        self._bucket, self._calls, self._choice = bucket, calls, choice
        self._asked, self._is_asking = -_EVERY_SECONDS, False
        self.problem = ""
        self.doubt = ""
        """Why the bucket is not to be believed when it says that something is not there."""

    def step(self, now: float) -> None:
        if not self._is_asking and now >= self._asked + _EVERY_SECONDS:
            self._asked, self._is_asking = now, True
            ask = functools.partial(self._bucket.read, MARK)
            self._calls.start("watch", ask, self._read, self._answered)
        elif self._is_asking and now >= self._asked + _SLOW_SECONDS:
            self.problem = self._calls.note_trouble(f"{self._bucket.url} does not answer")

    def _read(self, mark: bytes | None) -> None:
        self.doubt = "" if mark else self._calls.note_trouble(lost_mark(self._bucket, self._choice))
        self._answered(self.doubt)

    def _answered(self, problem: str) -> None:
        if self.problem and not problem:
            log.info("%s answers again", self._bucket.url)
        self.problem, self._is_asking = problem, False
