"""Writes segments, as a process of its own. It changes nothing in the live store."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from moorage.store.backend import StoreConnection
from moorage.store.bucket.folders import HISTORY
from moorage.store.errors import Damage, LogError
from moorage.store.history import segment_file
from moorage.store.history.job_index import contents_of
from moorage.store.history.segment_file import SegmentReader
from moorage.store.history.segments import DRAFT, TABLES, Segment
from moorage.store.reading.source import LogSource
from moorage.store.reading.task_process import serve
from moorage.store.sqlite.database import tables
from moorage_protocol.payloads.payload_store import sync_folder

_PAGE = 256


def _rows(db: StoreConnection, table: str, segment: Segment) -> Iterator[Sequence[Any]]:
    """They never change, so no view need be held."""
    key, *plain, last = tables()[table].columns
    query = (
        f"SELECT {key}, {', '.join(plain)}, CAST({last} AS BLOB) FROM {table} "
        f"WHERE {key} > ? AND {key} <= ? ORDER BY 1 LIMIT ?"
    )
    after = segment.start - 1
    while rows := db.execute(query, (after, segment.stop, _PAGE)).fetchall():
        yield from rows
        after = rows[-1][0]


def _check(db: StoreConnection, written: SegmentReader, segment: Segment) -> None:
    """The rows are about to be deleted from the live store."""
    for table in TABLES[segment.kind]:
        pairs = itertools.zip_longest(_rows(db, table, segment), _rows(written, table, segment))
        for live, sealed in pairs:
            if live != sealed:
                raise LogError(f"{segment.name} does not read back as it was written")
            if table == "batches" and hashlib.sha256(live[2]).hexdigest() != live[1]:
                raise Damage(live[0], "the batch that starts here does not match its hash")


def _seal(source: LogSource, segment: Segment) -> Segment:
    assert source.home
    history = source.home.history
    history.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=history) as folder:
        draft = Path(folder, segment.name)
        segment_file.write(draft, segment.kind, lambda table: _rows(source.db, table, segment))
        _check(source.db, written := SegmentReader(draft.parent, segment), segment)
        if segment.kind == "jobs":
            segment = replace(segment, contents=contents_of(written))
        draft.chmod(0o400)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if source.bucket:
            source.bucket.write_file(HISTORY + segment.name, draft)
        draft.replace(history / segment.name)
    for each in (history, history.resolve().parent):
        sync_folder(each)
    return segment


if __name__ == "__main__":
    serve(list[Segment], lambda source, due: [_seal(source, segment) for segment in due])
