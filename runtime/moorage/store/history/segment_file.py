"""A segment's file: SQLite, with some of the log's tables, whose last column is compressed.

The rows are small and alike, so they share a dictionary. Views undo the compression, and thus every
query that reads the live tables reads a segment too.
"""

import contextlib
import itertools
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from moorage.store.backend import RowIterator, StoreConnection
from moorage.store.errors import LogError, MissingSegment
from moorage.store.history.segments import TABLES, History, Kind, Segment, listed
from moorage.store.sqlite.database import SCHEMA, tables

_SAMPLES, _SAMPLE_BYTES = 64, 1024


def write(path: Path, kind: Kind, rows_of: Callable[[str], Iterator[Sequence[Any]]]) -> None:
    import zstandard

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF; CREATE TABLE dictionary (data BLOB); BEGIN;")
        firsts = (
            row for table in TABLES[kind] for row in itertools.islice(rows_of(table), _SAMPLES)
        )
        samples = b"".join(row[-1][:_SAMPLE_BYTES] for row in firsts)
        db.execute("INSERT INTO dictionary VALUES (?)", (samples,))
        words = zstandard.ZstdCompressionDict(samples, zstandard.DICT_TYPE_RAWCONTENT)
        compress = zstandard.ZstdCompressor(dict_data=words, write_checksum=True).compress
        for table in TABLES[kind]:
            db.execute(next(each for each in SCHEMA.split(";") if f" EXISTS {table} (" in each))
            marks = ", ".join("?" * len(tables()[table].columns))
            rows = ((*row[:-1], compress(row[-1])) for row in rows_of(table))
            db.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        db.execute("COMMIT")


def check_present(db: StoreConnection, folder: History | None, kind: Kind) -> None:
    """Before work that needs them all, and would do harm if it stopped halfway."""
    for segment in listed(db, kind):
        SegmentReader(folder, segment).close()


class SegmentReader:
    """A `StoreConnection` whose every failure is a `MissingSegment`."""

    in_transaction = False

    def __init__(self, folder: History | None, segment: Segment) -> None:
        import zstandard

        self._segment, self._path = segment, Path("history", segment.name)
        if not folder or "/" in segment.name:
            raise self._missing("is missing")
        self._path = folder / segment.name
        if not self._path.exists():
            raise self._missing("is missing")
        with self._reading():
            uri = f"{self._path.absolute().as_uri()}?immutable=1"
            self._db = db = sqlite3.connect(uri, uri=True, check_same_thread=False)
            weakref.finalize(self, db.close)
            (samples,) = db.execute("SELECT CAST(data AS BLOB) FROM dictionary").fetchone() or (
                b"",
            )
            words = zstandard.ZstdCompressionDict(samples, zstandard.DICT_TYPE_RAWCONTENT)
            decompress = zstandard.ZstdDecompressor(dict_data=words).decompress
            db.create_function("decompress", 1, decompress, deterministic=True)
            for table in TABLES[segment.kind]:
                *plain, last = tables()[table].columns
                columns = f"{', '.join(plain)}, decompress({last}) AS {last}"
                db.execute(f"CREATE TEMP VIEW {table} AS SELECT {columns} FROM main.{table}")

    def _missing(self, why: str) -> MissingSegment:
        segment = self._segment
        what = "events" if segment.kind == "events" else "the index of the jobs of events"
        remedy = ", or make it again from the events with `moorage coordinator --rebuild`" * (
            segment.kind == "jobs"
        )
        return MissingSegment(
            segment.start,
            f"the segment {self._path} {why}. It has {what} {segment.start} to {segment.stop}. "
            f"Put it back{remedy}.",
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._missing(f"cannot be read ({error})") from None

    def _rows(self, sql: str, values: Any) -> Iterator[Any]:
        with self._reading():
            cursor = self._db.execute(sql, values)
            yield from iter(cursor.fetchone, None)

    def execute(self, sql: str, values: Any = (), /) -> RowIterator:
        return RowIterator(self._rows(sql, values))

    def executemany(self, sql: str, rows: Iterable[Any], /) -> None:
        raise LogError(f"{self._path} is sealed")

    def rollback(self) -> None:
        pass

    def close(self) -> None:
        self._db.close()
