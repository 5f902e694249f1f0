"""Telling a log from an older copy of it, which would delete newer payloads as left over.

The log and the bucket both have a count that keeps growing, and the log is always ahead. So a
log that is behind the bucket is a copy, and so is a bucket that is behind what was written to it.
"""

import functools
import secrets

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.store.backend import StoreConnection
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import Choice, choose
from moorage.store.bucket.s3 import Bucket
from moorage_protocol.errors import DirectoryError

_QUIET_STEPS = 4
"""A copy of a running cluster's log is found out before it changes the count itself."""


def next_count(count: int) -> int:
    """By chance, so that two copies that run at once do not keep in step."""
    return count + 1 + secrets.randbelow(1000)


def _counts_in(bucket: Bucket) -> list[int]:
    return [int(name) for name in folders.names_in(bucket, folders.COUNT) if name.isdecimal()]


def count_in(bucket: Bucket) -> int:
    return max(_counts_in(bucket), default=0)


def check_not_older(bucket: Bucket, known: int, found: int) -> None:
    if found > known:
        raise DirectoryError(
            f"a later copy of this log has used {bucket.url}, and this one would delete its "
            "payloads. Use that copy, or restore a backup. To go on with this one all the same, "
            f"stop the other and delete {folders.COUNT} under that prefix."
        )


def write_count(bucket: Bucket, known: int, count: int) -> int:
    """Returns the highest count that others have written, and writes only if that was known.

    Each count has a name of its own, so a write that comes late does no harm.
    """
    others = [each for each in _counts_in(bucket) if each != count]
    if (found := max(others, default=0)) <= known:
        bucket.write(f"{folders.COUNT}{count}", b"\n")
        for other in others:
            bucket.delete(f"{folders.COUNT}{other}")
    return found


class Counting:
    def __init__(
        self, db: StoreConnection, bucket: Bucket, calls: BucketCalls, choice: Choice
    ) -> None:
        self._db, self._bucket, self._calls, self._choice = db, bucket, calls, choice
        self._known, self._due, self._steps = choice.latest, 0.0, 0
        self._has_advanced = False

    @property
    def is_latest(self) -> bool:
        """The bucket has shown that no later copy of the log has used it."""
        return self._steps > 0

    @property
    def is_only_copy(self) -> bool:
        """No other copy of the log has used the bucket since this coordinator started."""
        return self._steps > _QUIET_STEPS

    def after_commit(self, now: float, lease_seconds: float) -> None:
        """A count is written only a while after its commit, which a replica then has too."""
        if self._has_advanced:
            self._due, self._has_advanced = now + lease_seconds / 2, False
        if now < self._due:
            return
        self._due = now + lease_seconds / 2
        if self._steps < _QUIET_STEPS:
            self._calls.start("count", functools.partial(count_in, self._bucket), self._seen)
        else:
            self._calls.start("count", self.write, self._written)

    def write(self) -> int:
        """It waits for the bucket. A clean stop calls it too, so that a short run also counts."""
        return write_count(self._bucket, self._known, self._choice.latest)

    def _advance(self, written: int) -> None:
        latest = next_count(self._choice.latest)
        self._choice = self._choice._replace(latest=latest, written=written)
        choose(self._db, self._choice)
        self._has_advanced = True

    def _seen(self, found: int) -> None:
        check_not_older(self._bucket, self._known, found)
        if not self._steps:
            self._advance(found)
        self._steps += 1

    def _written(self, found: int) -> None:
        check_not_older(self._bucket, self._known, found)
        self._known = self._choice.latest
        self._advance(self._known)
        self._steps += 1
