"""What the coordinator itself reads from the bucket: jobs' output, and old events."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.counting import Counting
from moorage.coordinator.bucket.open_uploads import OpenUploads
from moorage.store.backend import StoreConnection
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import Entry
from moorage.store.bucket.files import BucketFiles
from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import NotFetchedYet
from moorage_protocol.limits import MIB

_CACHE = 64 * MIB
_RETRY_SECONDS = 1.0
_ABSENT_SECONDS = 5.0
_UNUSED_SECONDS = 600.0


class _Fetches:
    def __init__(self, calls: BucketCalls) -> None:
        self._calls, self._retry = calls, 0.0
        self._absent: dict[str, float] = {}

    def ask(self, name: str, fetch: Callable[[], bytes | bool], then: Callable[..., None]) -> None:
        """Returns only if the bucket has just said that it is not there."""
        now = time.monotonic()
        self._absent = {each: until for each, until in self._absent.items() if until > now}
        if name in self._absent:
            return

        def fetched(found: bytes | bool) -> None:
            if found:
                then(found)
            else:
                self._absent[name] = time.monotonic() + _ABSENT_SECONDS

        if now >= self._retry:
            self._calls.start(("fetch", name), fetch, fetched, self._failed)
        raise NotFetchedYet

    def _failed(self, _: str) -> None:
        self._retry = time.monotonic() + _RETRY_SECONDS


class ServedFiles(BucketFiles):
    """Reading what is not at hand raises `NotFetchedYet`."""

    def __init__(
        self,
        folder: Path,
        db: StoreConnection,
        bucket: Bucket,
        calls: BucketCalls,
        heard: dict[str, float],
        counting: Counting,
    ) -> None:
        super().__init__(folder, db, bucket)
        self._fetches, self._counting = _Fetches(calls), counting
        self._uploads = OpenUploads(bucket, self.catalog, calls, heard)
        self._recent: dict[str, bytes] = {}
        self.obstacle = ""
        """Why deleted objects are still in the bucket, if that is more than a moment's delay."""

    def remember(self, digest: str, data: bytes) -> None:
        if self.size_of(digest):  # It may have been erased meanwhile.
            self._recent[digest] = data
        while len(self._recent) > 1 and sum(map(len, self._recent.values())) > _CACHE:
            del self._recent[next(iter(self._recent))]

    def _download(self, entry: Entry) -> Iterator[bytes]:
        if data := self._recent.pop(entry.digest, None):
            self._recent[entry.digest] = data
            return iter([data])
        self._fetches.ask(
            entry.name,
            lambda: self.bucket.read(entry.name) or b"",
            lambda data: self.remember(entry.digest, data),
        )
        return iter(())

    def delete(self, digest: str) -> None:
        self._recent.pop(digest, None)
        super().delete(digest)

    def is_deleting(self, since: float) -> str:
        # An object that is deleted while the bucket is listed would pass for an interrupted one.
        is_due = any(entry.used <= 1000 * since for entry in self.catalog.deleted(1))
        if is_due or not self._uploads.are_settled(since, self._counting.is_only_copy):
            return self.obstacle or f"objects are being deleted from {self.bucket.url}"
        return ""


def _is_unused(path: Path, seconds: float) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime <= time.time() - seconds
    return False


class ServedHistory:
    """The index's segments are all in the folder, since decisions need them. Events come and go."""

    def __init__(self, folder: Path, bucket: Bucket, calls: BucketCalls) -> None:
        self._folder, self._bucket, self._fetches = folder, bucket, _Fetches(calls)
        self._calls = calls
        self.wait: Callable[[Callable[[], object]], object] | None = None
        """Until the coordinator serves, this makes a call and waits for it."""

    def __truediv__(self, name: str) -> Path:
        path = self._folder / name

        def fetch() -> bool:
            return folders.download(self._bucket, folders.HISTORY + name, path)

        if path.exists():
            with contextlib.suppress(OSError):
                os.utime(path)
        elif self.wait:
            self.wait(lambda: self._drop(self._sent(0), 0))
            self.wait(fetch)
        elif name.endswith(".events"):
            self._fetches.ask(name, fetch, lambda _: None)
        else:
            with contextlib.suppress(NotFetchedYet):  # It counts as missing until it is back.
                self._fetches.ask(name, fetch, lambda _: None)
        return path

    def _sent(self, seconds: float) -> list[Path]:
        """The unused segments, once the bucket has them. An operator may have put one back."""
        paths = [path for path in self._folder.glob("*.events") if _is_unused(path, seconds)]
        for path in paths:
            if self._bucket.size_of(name := folders.HISTORY + path.name) is None:
                self._bucket.write_file(name, path)
        return paths

    def _drop(self, paths: list[Path], seconds: float) -> None:
        for path in paths:
            if _is_unused(path, seconds):
                with contextlib.suppress(OSError):
                    path.unlink()

    def drop_unused(self) -> None:
        send = functools.partial(self._sent, _UNUSED_SECONDS)
        self._calls.start("unused", send, lambda paths: self._drop(paths, _UNUSED_SECONDS))
