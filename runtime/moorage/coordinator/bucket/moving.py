"""Taking a bucket into use: all that is in the cluster's folders goes there before it serves.

No file is deleted until one commit says that the bucket has everything. So a move that is
interrupted goes on at the next start, or is given up by leaving the setting out.
"""

import functools
import itertools
import logging
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moorage.coordinator.bucket.open_uploads import drop_uploads, open_uploads
from moorage.coordinator.bucket.upkeep import send_checkpoints
from moorage.coordinator.bucket.waiting import Waiting
from moorage.store.backend import StoreConnection
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import PAYLOADS, Catalog, Entry, is_name, name_of
from moorage.store.bucket.s3 import Bucket
from moorage.store.bucket.starts import start_of
from moorage.store.history.segments import TABLES, listed
from moorage_protocol.format.units import show_bytes
from moorage_protocol.host.state_dir import Home
from moorage_protocol.ids import new_id

log = logging.getLogger("moorage")

_PAYLOAD = re.compile(r"([0-9a-f]{64})(?:\.(\w+))?")
_AT_ONCE, _BATCH = 8, 64
_REPORT_SECONDS = 10.0


def _files(folder: Path) -> Iterator[tuple[Path, str, str]]:
    """Payloads and their receipts, each with its digest and with the sender's tag if it has one."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if found := _PAYLOAD.fullmatch(entry.name):
                yield Path(entry), found[1], found[2] or ""


def _send(bucket: Bucket, paths: list[Path]) -> list[tuple[Entry, bytes]]:
    def send(path: Path) -> tuple[Entry, bytes]:
        status, name = path.stat(), name_of(path.name, new_id())
        bucket.write_file(name, path)
        with path.open("rb") as file:
            start = start_of(lambda most: os.pread(file.fileno(), most, 0))
        # Earlier releases did not mark their objects, so all stay for the retention.
        return Entry(
            name, path.name, status.st_size, status.st_mtime_ns // 10**6, True, False
        ), start

    with ThreadPoolExecutor(_AT_ONCE, "moorage-move") as pool:
        return list(pool.map(send, paths))


async def _delete_unlisted(catalog: Catalog, bucket: Bucket, wait: Waiting) -> None:
    """What an interrupted move has left, which no erasure would find."""
    await wait(lambda: drop_uploads(bucket, open_uploads(bucket)))
    token = None
    while token != "":
        names, token = await wait(functools.partial(bucket.page, PAYLOADS, token or ""))
        for name in filter(is_name, catalog.unknown(names)):
            catalog.delete_unlisted(name)


async def move(db: StoreConnection, home: Home, bucket: Bucket, wait: Waiting) -> None:
    """The caller's transaction goes on after this."""
    catalog, files, size, report_at = Catalog(db), 0, 0, time.monotonic() + _REPORT_SECONDS
    found = _files(home.payloads)
    while batch := [*itertools.islice(found, _BATCH)]:
        paths = [path for path, digest, tag in batch if not tag and not catalog.get(digest)]
        for entry, start in await wait(functools.partial(_send, bucket, paths)):
            catalog.add(entry, start)
            files, size = files + 1, size + entry.size
        for path, digest, tag in batch:
            if tag and path.with_suffix("").exists():
                catalog.add_sender(digest, tag)
        db.execute("COMMIT")
        db.execute("BEGIN IMMEDIATE")
        if time.monotonic() >= report_at:
            report_at = time.monotonic() + _REPORT_SECONDS
            log.info("moving payloads to %s: %s so far", bucket.url, show_bytes(size))
    await _delete_unlisted(catalog, bucket, wait)
    for segment in [each for kind in TABLES for each in listed(db, kind)]:
        if (path := home.history / segment.name).exists():
            await wait(functools.partial(bucket.write_file, folders.HISTORY + segment.name, path))
    await wait(functools.partial(send_checkpoints, bucket, home))
    if files:
        log.info("moved %d payloads (%s) to %s", files, show_bytes(size), bucket.url)


def delete_moved(home: Home) -> None:
    """With the drafts. Nothing writes to this folder any more."""
    with os.scandir(home.payloads) as entries:
        for entry in entries:
            if _PAYLOAD.fullmatch(entry.name) or entry.name.startswith("draft-"):
                os.unlink(entry)
