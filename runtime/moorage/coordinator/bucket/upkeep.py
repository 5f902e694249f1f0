"""Bringing the bucket in step with what has been committed: output, checkpoints and deletions."""

import functools
from collections.abc import Callable

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.reading import ServedFiles
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import Entry
from moorage.store.bucket.s3 import Bucket
from moorage.store.signing import signed_heads
from moorage_protocol.host.state_dir import Home
from moorage_protocol.payloads.payload_store import SALT

_SENDING, _DELETING = 4, 256
_DELETERS = 4
_RETRY_SECONDS = 1.0
_PINNED = "a backup is copying payloads from the bucket"


def send_checkpoints(bucket: Bucket, home: Home) -> None:
    there = set(folders.names_in(bucket, folders.CHECKPOINTS))
    here = {path.name: path for path in signed_heads.paths_in(home.checkpoints)}
    kept = sorted(name for name in {*there, *here} if name.endswith(signed_heads.SUFFIX))
    for name in reversed(kept[-signed_heads.KEPT :]):
        if name not in there:
            bucket.write_file(folders.CHECKPOINTS + name, here[name])
    for name in there.intersection(kept[: -signed_heads.KEPT]):
        bucket.delete(folders.CHECKPOINTS + name)


class Upkeep:
    def __init__(
        self, files: ServedFiles, home: Home, calls: BucketCalls, is_pinned: Callable[[], bool]
    ) -> None:
        self._files, self._catalog, self._bucket = files, files.catalog, files.bucket
        self._home, self._calls, self._is_pinned = home, calls, is_pinned
        self._sending: set[str] = set()
        self._deleters = 0
        self._now = self._send_at = self._delete_at = self._sign_at = 0.0
        self._sent_checkpoint: object = None

    def after_commit(self, now: float, checkpoint: object) -> None:
        """`checkpoint` changes with each that is signed."""
        self._now = now
        if self._catalog.may_have_unsent and len(self._sending) < _SENDING and now >= self._send_at:
            for entry in self._catalog.unsent(_SENDING):
                if entry.name not in self._sending:
                    self._send(entry)
        if self._catalog.may_have_deleted and not self._deleters and now >= self._delete_at:
            self._delete()
        if checkpoint != self._sent_checkpoint and now >= self._sign_at:
            self._sign_at = now + _RETRY_SECONDS
            send = functools.partial(send_checkpoints, self._bucket, self._home)
            self._calls.start("checkpoints", send, lambda _: self._note_checkpoint(checkpoint))

    def _note_checkpoint(self, checkpoint: object) -> None:
        self._sent_checkpoint = checkpoint

    def _send(self, entry: Entry) -> None:
        data = self._catalog.data_of(entry)

        def sent(_: None) -> None:
            self._sending.remove(entry.name)
            self._catalog.note_sent(entry.name, data[:SALT])
            self._files.remember(entry.digest, data)  # Somebody may be following the job.

        def failed(_: str) -> None:
            self._sending.remove(entry.name)
            self._send_at = self._now + _RETRY_SECONDS

        self._sending.add(entry.name)
        write = functools.partial(self._bucket.write, entry.name, data)
        self._calls.start(("send", entry.name), write, sent, failed)

    def _delete(self) -> None:
        names = [e.name for e in self._catalog.deleted(_DELETING) if e.name not in self._sending]
        if names and self._is_pinned():
            self._files.obstacle, self._delete_at = _PINNED, self._now + _RETRY_SECONDS
            return
        for index in range(min(_DELETERS, len(names))):
            self._deleters += 1
            self._start_deleter(index, names[index::_DELETERS])

    def _start_deleter(self, index: int, names: list[str]) -> None:
        gone: list[str] = []

        def delete() -> str:
            for name in names:
                self._bucket.delete(name)
                gone.append(name)
            return ""

        def ended(problem: str) -> None:
            self._deleters -= 1
            self._files.obstacle = problem
            if problem:
                self._delete_at = self._now + _RETRY_SECONDS
            for name in gone:
                self._catalog.note_gone(name)

        self._calls.start(("delete", index), delete, ended, ended)
