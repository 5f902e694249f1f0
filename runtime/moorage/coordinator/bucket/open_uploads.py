"""Dropping interrupted uploads early, for an erasure. Nothing tells whose data their parts hold."""

import functools
import time

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.store.bucket.catalog import PAYLOADS, is_name
from moorage.store.bucket.s3 import Bucket

Upload = tuple[str, str]
_SILENCE_SECONDS = 12.0
"""A sender asks for something every five seconds. One that was only slow begins again."""


def open_uploads(bucket: Bucket) -> list[Upload]:
    return [each for each in bucket.unfinished_uploads(PAYLOADS) if is_name(each[0])]


def drop_uploads(bucket: Bucket, uploads: list[Upload]) -> None:
    for upload in uploads:
        bucket.drop_upload(*upload)


class OpenUploads:
    def __init__(self, bucket: Bucket, calls: BucketCalls, heard: dict[str, float]) -> None:
        """`heard` has, by name, when each upload was last asked about, or first seen."""
        self._bucket, self._calls, self._heard = bucket, calls, heard
        self._erasure: object = None
        self._silent: dict[Upload, float] | None = None
        """Those of which nothing has been heard since the erasure, and when they last spoke."""

    def are_settled(self, erasure: object) -> bool:
        """Ask until each that was open at the first asking has gone on, or has been dropped."""
        if erasure != self._erasure:
            self._erasure, self._silent = erasure, None
        if (silent := self._silent) is None:
            look = functools.partial(open_uploads, self._bucket)
            self._calls.start("open uploads", look, functools.partial(self._listed, erasure))
            return False
        for upload in [each for each in silent if self._heard.get(each[0], 0) > silent[each]]:
            del silent[upload]
        if silent and time.monotonic() > max(silent.values()) + _SILENCE_SECONDS:
            drop = functools.partial(drop_uploads, self._bucket, [*silent])
            self._calls.start("silent uploads", drop, lambda _: silent.clear())
        return not silent

    def _listed(self, erasure: object, uploads: list[Upload]) -> None:
        if erasure == self._erasure:
            now = time.monotonic()
            self._silent = {each: self._heard.setdefault(each[0], now) for each in uploads}
