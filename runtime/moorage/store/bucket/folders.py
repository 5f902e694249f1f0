"""Sealed history, checkpoints and keys, which have the same names in a bucket as in a folder."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from moorage.store.bucket.s3 import Bucket
from moorage.store.history.segments import DRAFT
from moorage_protocol.payloads.payload_store import sync_folder

HISTORY, CHECKPOINTS, KEYS, COUNT = "history/", "checkpoints/", "keys/", "count/"


def names_in(bucket: Bucket, folder: str) -> list[str]:
    """Only such as a file can have."""
    names = (name.removeprefix(folder) for name in bucket.names(folder))
    return [name for name in names if name and "/" not in name and not name.startswith(".")]


def download(bucket: Bucket, name: str, path: Path) -> bool:
    """The file is whole or absent. False if the bucket does not have it. Raises OSError too."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=path.parent) as folder:
        with (draft := Path(folder, "file")).open("wb") as file:
            file.writelines(bucket.pieces(name))
            if not file.tell():
                return False
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(0o400)
        draft.replace(path)
    sync_folder(path.parent)
    return True


class BucketHistory:
    """For a reader that may wait. It takes segments from the bucket that `folder` lacks."""

    def __init__(self, bucket: Bucket, folder: Path | None) -> None:
        self._bucket, self._folder = bucket, folder
        self._own: Path | None = None

    def __truediv__(self, name: str) -> Path:
        if self._folder and (self._folder / name).exists():
            return self._folder / name
        if not self._own:
            self._own = Path(tempfile.mkdtemp(prefix="moorage-history-"))
            weakref.finalize(self, shutil.rmtree, self._own, ignore_errors=True)
        if not (path := self._own / name).exists():
            for older in self._own.glob("*.events") if name.endswith(".events") else ():
                older.unlink()  # They are read in order, and whoever has one open keeps it.
            if not download(self._bucket, HISTORY + name, path):
                return Path(f"s3:{self._bucket.url.bucket}", self._bucket.url.prefix, HISTORY, name)
        return path
