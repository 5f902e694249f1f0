"""Deleting from the bucket what nobody will ask for: unheld payloads, and interrupted uploads."""

import functools

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.open_uploads import Upload, drop_uploads, open_uploads
from moorage.coordinator.bucket.reading import ServedFiles
from moorage.coordinator.upkeep.sweep import on_its_way_seconds
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import PAYLOADS, is_name, now_ms
from moorage.store.bucket.s3 import Page
from moorage.store.ledger import Ledger

_LEASES = 10
"""An upload is abandoned once its sender has asked for nothing for so many leases."""


class BucketSweep:
    """A sender whose upload is dropped too soon begins again, so that loses nothing."""

    def __init__(
        self,
        ledger: Ledger,
        files: ServedFiles,
        calls: BucketCalls,
        heard: dict[str, float],
        now: float,
    ) -> None:
        """`heard` has, by name, when each upload was last asked about, or first seen."""
        self._refs, self._files, self._calls = ledger.payload_refs, files, calls
        self._bucket, self._catalog = files.bucket, files.catalog
        self._patience = on_its_way_seconds(ledger)
        self._silence = _LEASES * ledger.cluster.state.lease_ms / 1000
        self._now, self._after = now, ""
        self._rows_at = self._listing_at = self._uploads_at = now + self._silence
        self._token = ""
        self._heard = heard

    def step(self, now: float, oldest_ms: int) -> None:
        """Within a cycle. What was last used before `oldest_ms` is past the retention."""
        self._now = now
        if now >= self._rows_at:
            self._look_at_rows(oldest_ms)
        if now >= self._uploads_at:
            self._uploads_at = now + self._silence / 2
            self._calls.start("uploads", self._list_uploads, self._drop_abandoned)
        if now >= self._listing_at:
            self._listing_at = now + self._silence
            page = functools.partial(self._bucket.page, PAYLOADS, self._token)
            self._token = ""  # It may not outlast a failure.
            self._calls.start("listing", page, functools.partial(self._delete_unlisted, oldest_ms))

    def _look_at_rows(self, oldest_ms: int) -> None:
        # While the bucket fails, a report that names one file may be waiting to send another.
        is_calm = self._now - self._calls.sound_since > self._patience
        sent_before = now_ms() - 1000 * self._patience
        for entry in (page := self._catalog.page(self._after)):
            is_due = (
                entry.used < oldest_ms if entry.lasting else is_calm and entry.used < sent_before
            )
            if is_due and not self._refs.is_held(entry.digest):
                self._files.delete(entry.digest)
                self._refs.deleted.add(entry.digest)
        self._after = page[-1].digest if page else ""
        if not page:
            self._rows_at = self._now + self._patience

    def _is_abandoned(self, name: str) -> bool:
        return self._now - self._heard.setdefault(name, self._now) > self._silence

    def _list_uploads(self) -> list[Upload]:
        return open_uploads(self._bucket) + self._bucket.unfinished_uploads(folders.HISTORY)

    def _drop_abandoned(self, uploads: list[Upload]) -> None:
        abandoned = [(name, id) for name, id in uploads if self._is_abandoned(name)]
        drop = functools.partial(drop_uploads, self._bucket, abandoned)
        self._calls.start("drop", drop, lambda _: None)
        oldest = self._now - 4 * self._silence
        for name in [name for name, heard in self._heard.items() if heard < oldest]:
            del self._heard[name]

    def _delete_unlisted(self, oldest_ms: int, page: Page) -> None:
        """Such an object was finished just before a crash, by a sender that has not come back.

        But a copy of the log that is only seconds newer may list it, so it is kept for as long.
        """
        names, self._token = page
        for name in self._catalog.unknown(names):
            is_silent = self._now - self._heard.get(name, 0) > self._silence
            if is_name(name) and is_silent and names[name] < oldest_ms:
                self._catalog.delete_unlisted(name)
        self._listing_at = self._now + (0 if self._token else self._patience)
