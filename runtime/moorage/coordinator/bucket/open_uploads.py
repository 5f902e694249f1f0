"""Dropping interrupted uploads early, for an erasure. Nothing tells whose data they hold."""

import functools
import time

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.store.bucket.catalog import PAYLOADS, Catalog, is_name
from moorage.store.bucket.s3 import Bucket, Page

Upload = tuple[str, str]
"""Its name and its id. One that was finished, but never entered in the catalog, has no id."""
_SILENCE_SECONDS = 12.0
"""A sender asks for something every five seconds. One that was only slow begins again."""


def open_uploads(bucket: Bucket) -> list[Upload]:
    return [each for each in bucket.unfinished_uploads(PAYLOADS) if is_name(each[0])]


def drop_uploads(bucket: Bucket, uploads: list[Upload]) -> None:
    for upload in uploads:
        bucket.drop_upload(*upload)


class OpenUploads:
    def __init__(
        self, bucket: Bucket, catalog: Catalog, calls: BucketCalls, heard: dict[str, float]
    ) -> None:
        """`heard` has, by name, when each upload was last asked about, or first seen."""
        self._bucket, self._catalog, self._calls, self._heard = bucket, catalog, calls, heard
        self._erasure: object = None
        self._is_listing = False
        self._silent: dict[Upload, float] | None = None
        """Those of which nothing has been heard since the erasure, and when they last spoke."""

    def are_settled(self, erasure: object, is_only_copy: bool) -> bool:
        """Ask until each that was open at the first asking has gone on, or has been dropped."""
        if erasure != self._erasure and not self._is_listing:
            self._erasure, self._silent, self._is_listing = erasure, None, True
            # The objects come second, so that an upload that is finished meanwhile is not missed.
            look = functools.partial(open_uploads, self._bucket)
            self._calls.start("open uploads", look, self._list_objects, self._failed)
        if (silent := self._silent) is None:
            return False
        for upload in [each for each in silent if self._has_gone_on(each[0], silent[each])]:
            del silent[upload]
        # To an older copy of the log, all newer payloads look as if they were never entered.
        if (unlisted := [name for name, id in silent if not id]) and not is_only_copy:
            return False
        if silent and time.monotonic() > max(silent.values()) + _SILENCE_SECONDS:
            for name in unlisted:
                self._catalog.delete_unlisted(name)
            drop = functools.partial(drop_uploads, self._bucket, [u for u in silent if u[1]])
            self._calls.start("silent uploads", drop, lambda _: silent.clear())
        return not silent

    def _has_gone_on(self, name: str, since: float) -> bool:
        return self._heard.get(name, 0) > since or ("finish", name) in self._calls.running

    def _failed(self, _: str) -> None:
        self._erasure, self._is_listing = None, False

    def _list_objects(self, found: list[Upload], token: str = "") -> None:
        def listed(page: Page) -> None:
            found.extend((name, "") for name in self._catalog.unknown(page[0]) if is_name(name))
            if page[1]:
                self._list_objects(found, page[1])
            else:
                now, self._is_listing = time.monotonic(), False
                self._silent = {each: self._heard.setdefault(each[0], now) for each in found}

        look = functools.partial(self._bucket.page, PAYLOADS, token)
        self._calls.start("objects", look, listed, self._failed)
