"""The large payloads of a cluster with a bucket, read and written as if they were files."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from moorage.store.backend import StoreConnection
from moorage.store.bucket.catalog import Catalog, Entry, name_of, now_ms
from moorage.store.bucket.s3 import Bucket
from moorage_protocol.errors import PayloadError, PayloadGone
from moorage_protocol.ids import new_id
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import Part, PayloadFiles, ref_of_pieces, tag_of


class BucketFiles(PayloadFiles):
    """Reading a payload waits for the bucket. All else only asks the catalog."""

    is_in_bucket = True

    def __init__(self, folder: Path, db: StoreConnection, bucket: Bucket) -> None:
        super().__init__(folder)
        self.catalog, self.bucket = Catalog(db), bucket

    def path(self, digest: str) -> Path:
        raise PayloadError(f"the payload {digest} is in {self.bucket.url}, and is no file")

    def _place_of(self, digest: str) -> str:
        return f"{digest} in {self.bucket.url}"

    def _write(self, pieces: Sequence[Part], size: int) -> Ref:
        ref = ref_of_pieces(pieces, size)
        if not self.has(ref):
            entry = Entry(name_of(ref.digest, new_id()), ref.digest, size, now_ms(), False, True)
            self.catalog.add(entry, b"".join(pieces))
        return ref

    def size_of(self, digest: str) -> int | None:
        return entry.size if (entry := self.catalog.get(digest)) else None

    def is_there(self, digest: str) -> bool:
        if not (entry := self.catalog.get(digest)):
            return False
        return entry.unsent or self.bucket.size_of(entry.name) is not None

    def touch(self, ref: Ref) -> bool:
        if is_there := self.has(ref):
            self.catalog.touch(ref.digest, now_ms())
        return is_there

    def delete(self, digest: str) -> None:
        self.catalog.delete(digest)

    def release(self, digest: str, finished: float) -> bool:
        entry = self.catalog.get(digest)
        if not entry or (entry.lasting and entry.used > 1000 * finished + 1):
            return False
        self.delete(digest)
        return True

    def note_sender(self, digest: str, sender: str) -> None:
        self.catalog.add_sender(digest, tag_of(sender))

    def was_sent_by(self, digest: str, sender: str) -> bool:
        return self.catalog.has_sender(digest, tag_of(sender))

    def sent_by(self, sender: str) -> list[str]:
        return self.catalog.sent_by(tag_of(sender))

    def senders(self) -> Iterator[tuple[str, str]]:
        return self.catalog.senders()

    def forget_sender(self, digest: str, sender: str) -> None:
        """Its senders have gone with it."""

    def _gone(self, ref: Ref) -> PayloadGone:
        return PayloadGone(f"{self.bucket.url} does not have the payload {ref.digest}")

    def start(self, ref: Ref) -> bytes:
        if not (entry := self.catalog.get(ref.digest)):
            raise self._gone(ref)
        return self.catalog.data_of(entry)

    def _download(self, entry: Entry) -> Iterator[bytes]:
        return self.bucket.pieces(entry.name)

    def pieces(self, digest: str) -> Iterator[bytes]:
        if not (entry := self.catalog.get(digest)):
            return iter(())
        return iter([self.catalog.data_of(entry)]) if entry.unsent else self._download(entry)

    def open_file(self, ref: Ref) -> BinaryIO:
        pieces = self.pieces(ref.digest)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            file.writelines(pieces)
            if not file.tell():
                raise self._gone(ref)
            file.seek(0)
        except BaseException:
            file.close()
            raise
        return file
