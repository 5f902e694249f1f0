"""What jobs printed.

An attempt's chunks are rows of `output` until about a MiB has gathered, or the attempt ends. Then
they become a *part*: a payload that lists them, which is a file unless it is small. The log has
the digest of each attempt's parts. The last part also has the `Listing` of its two streams.
Formats 1 and 2 have only rows.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from moorage.store.backend import StoreConnection
from moorage.store.errors import NotFetchedYet
from moorage.store.listings import Listing
from moorage.store.sqlite.database import has_table, wipe
from moorage.store.tables.payload_refs import PayloadRefs
from moorage_protocol import limits
from moorage_protocol.errors import PayloadError
from moorage_protocol.model.events import OutputRecorded
from moorage_protocol.model.views import Chunk
from moorage_protocol.model.work import Ref

PART = limits.MIB
_ROW = 256
"""What a chunk counts for besides its bytes, so that a part has few enough to be read at once."""
_PAGE = 128
_LAST = 1 << 62
_STREAMS = {1: "stdout", 2: "stderr"}
_PAGES_AT_END = 256
_ATTEMPT = "job = ? AND ticket = ?"
_decode = msgspec.msgpack.Decoder(list[Chunk]).decode


def output_of(job: str) -> str:
    """The holder of the files with a job's output."""
    return f"{job}/output"


def digest_of_parts(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@dataclass(slots=True)
class _Open:
    """The output of an attempt that runs."""

    end: int = 0
    gathered: int = 0
    unwritten: list[Chunk] = field(default_factory=list)
    has_rows: bool = False
    has_parts: bool = False
    hashed: int = 0
    """It is before `end` while what an earlier coordinator stored is read again."""
    hashes: dict[int, "hashlib._Hash"] = field(
        default_factory=lambda: {stream: hashlib.sha256() for stream in _STREAMS}
    )
    listing: Listing | None = None

    def hash(self, chunk: Chunk) -> None:
        self.hashed = chunk.offset + len(chunk.data)
        if chunk.stream in self.hashes:
            self.hashes[chunk.stream].update(chunk.data)


class OutputStore:
    def __init__(self, db: StoreConnection, payload_refs: PayloadRefs) -> None:
        self._db, self._payload_refs = db, payload_refs
        self._has_parts = has_table(db, "output_parts")
        self._open: dict[tuple[str, int], _Open] = {}
        self._unwritten: set[tuple[str, int]] = set()
        self._resumed: list[tuple[str, int]] = []

    def resume(self, job: str, ticket: int) -> None:
        """Take up the output of an attempt that began under another coordinator."""
        query = (
            "SELECT max(start + length(data)), sum(length(data)) + count(*) * ?3, "
            "(SELECT max(stop) FROM output_parts WHERE job = ?1 AND ticket = ?2) "
            "FROM output WHERE job = ?1 AND ticket = ?2"
        )
        rows, gathered, parts = self._db.execute(query, (job, ticket, _ROW)).fetchone()
        if end := rows or parts:
            self._open[job, ticket] = _Open(end, int(gathered or 0), [], bool(rows), bool(parts))
            self._resumed.append((job, ticket))

    def _hash_stored(self, job: str, ticket: int) -> bool:
        """One page of it. False if there is no more."""
        if not (output := self._open.get((job, ticket))) or output.hashed == output.end:
            return False
        self.write()
        try:
            page = self._page(job, ticket, output.hashed)
        except PayloadError:
            return False
        for chunk in page:
            output.hash(chunk)
        return bool(page)

    def hash_some(self) -> None:
        """Of the attempts that were resumed, so that little is left to read when they end."""
        with contextlib.suppress(NotFetchedYet):
            if self._resumed and not self._hash_stored(*self._resumed[-1]):
                self._resumed.pop()

    @property
    def is_resuming(self) -> bool:
        return bool(self._resumed)

    def digest_so_far(self, job: str, ticket: int) -> str:
        """That of its `Listing`. Empty if it has printed nothing."""
        if not (output := self._open.get((job, ticket))):
            return ""
        with contextlib.suppress(NotFetchedYet):
            for _ in range(_PAGES_AT_END):
                if not self._hash_stored(job, ticket):
                    break
        if output.hashed != output.end:
            return ""
        pairs = ((name, output.hashes[stream].hexdigest()) for stream, name in _STREAMS.items())
        output.listing = Listing(self._payload_refs.files.new_salt().hex(), tuple(pairs))
        return output.listing.digest

    def listing(self, job: str, ticket: int) -> Listing | None:
        """Of an attempt that has ended. Raises PayloadError."""
        query = f"SELECT digest, size, CAST(data AS BLOB) FROM output_parts WHERE {_ATTEMPT}"
        query += " ORDER BY stop DESC LIMIT 1"
        row = self._db.execute(query, (job, ticket)).fetchone() if self._has_parts else None
        rest = self._payload_refs.files.load(Ref(*row[:2]), row[2])[1:] if row else []
        return msgspec.msgpack.decode(rest[0], type=Listing) if rest else None

    def is_open(self, job: str, ticket: int) -> bool:
        return (job, ticket) in self._open

    def count_silent(self, ticket: int, most: int) -> int:
        """How many attempts in a row, from this one on, have printed nothing."""
        printing = (other - ticket for _, other in self._open if other >= ticket)
        return min(most, min(printing, default=most))

    def size(self, job: str, ticket: int) -> int:
        """How much an attempt that runs has printed so far."""
        return output.end if (output := self._open.get((job, ticket))) else 0

    def stored_size(self, job: str) -> int:
        query = "SELECT CAST(sum(size) AS INTEGER) FROM output_parts WHERE job = ?"
        return self._db.execute(query, (job,)).fetchone()[0] or 0

    def add(self, job: str, chunk: Chunk) -> None:
        if not chunk.data or chunk.offset < self.size(job, chunk.ticket):  # It was sent again.
            return
        output = self._open.setdefault(key := (job, chunk.ticket), _Open())
        if output.gathered >= PART:  # Only now, so that there is a last part to make at its end.
            self._make_part(*key, output)
        if output.hashed == output.end:
            output.hash(chunk)
        output.end = chunk.offset + len(chunk.data)
        output.gathered += len(chunk.data) + _ROW
        output.unwritten.append(chunk)
        self._unwritten.add(key)

    def _make_part(self, job: str, ticket: int, output: _Open, last: Listing | None = None) -> str:
        """Returns its digest."""
        db, chunks = self._db, output.unwritten
        if output.has_rows:
            query = (
                f"SELECT ticket, start, stream, data FROM output WHERE {_ATTEMPT} ORDER BY start"
            )
            chunks = [*(Chunk(*row) for row in db.execute(query, (job, ticket))), *chunks]
            db.execute(f"DELETE FROM output WHERE {_ATTEMPT}", (job, ticket))
        parts = [msgspec.msgpack.encode(each) for each in (chunks, last) if each]
        try:
            ref, data = self._payload_refs.files.store(parts)
        except PayloadError:  # The log has a reserve on a full disk, or a disk of its own.
            ref, data = self._payload_refs.files.inline(parts)
        if data is None:
            self._payload_refs.add(output_of(job), ref)
        row = job, ticket, output.end, ref.digest, ref.size, data
        db.execute("INSERT INTO output_parts VALUES (?, ?, ?, ?, ?, ?)", row)
        output.gathered, output.unwritten, output.has_rows, output.has_parts = 0, [], False, True
        return ref.digest

    def close(self, job: str, ticket: int) -> OutputRecorded:
        """Once the attempt has ended. The event must be in the same commit."""
        output = self._open.pop((job, ticket))
        had_parts = output.has_parts
        digests = [self._make_part(job, ticket, output, output.listing)] if output.gathered else []
        if had_parts:
            query = f"SELECT digest FROM output_parts WHERE {_ATTEMPT} ORDER BY stop"
            digests = [digest for (digest,) in self._db.execute(query, (job, ticket))]
        return OutputRecorded(job, ticket, digest_of_parts(digests), output.end)

    def write(self) -> None:
        while self._unwritten:
            job, ticket = self._unwritten.pop()
            if (output := self._open.get((job, ticket))) and output.unwritten:
                rows = ((job, ticket, c.offset, c.stream, c.data) for c in output.unwritten)
                self._db.executemany("INSERT INTO output VALUES (?, ?, ?, ?, ?)", rows)
                output.unwritten, output.has_rows = [], True

    def merge(self, job: str, rank: int, chunk: Chunk) -> None:
        """Append a rank's chunk to its attempt's output, with the rank before each line.

        The chunk's offset counts that rank's bytes alone. How many have been taken is in the same
        transaction, so a chunk that is sent again is known, also after a restart.
        """
        db, key = self._db, (job, chunk.ticket)
        where = f"WHERE {_ATTEMPT}"
        row = db.execute(f"SELECT taken FROM rank_output {where} AND rank = ?", (*key, rank))
        (taken,) = row.fetchone() or (0,)
        if (dropped := chunk.offset - taken) < 0 or not chunk.data:
            return
        end, mark = self.size(*key), b"[rank %d] " % rank
        data = mark + mark.join(chunk.data.splitlines(keepends=True))
        unfinished = f"SELECT rank, open_stream FROM rank_output {where} AND open_stream > 0"
        if line := db.execute(unfinished, key).fetchone():
            if line == (rank, chunk.stream) and not dropped:
                data = data.removeprefix(mark)
            else:
                self.add(job, Chunk(chunk.ticket, end, line[1], b"\n"))
                end += 1
                close = f"UPDATE rank_output SET open_stream = 0 {where} AND rank = ?"
                db.execute(close, (*key, line[0]))
        self.add(job, Chunk(chunk.ticket, end + dropped, chunk.stream, data))
        open_stream = 0 if data.endswith(b"\n") else chunk.stream
        db.execute(
            "INSERT OR REPLACE INTO rank_output VALUES (?, ?, ?, ?, ?)",
            (*key, rank, chunk.offset + len(chunk.data), open_stream),
        )

    def read(self, job: str, ticket: int, offset: int, size: int) -> tuple[list[Chunk], bool]:
        """About `size` bytes from a position on, and whether more follow. Raises PayloadError."""
        self.write()
        chunks: list[Chunk] = []
        while page := self._page(job, ticket, offset):
            for chunk in page:
                if size <= 0:
                    return chunks, True
                chunks.append(chunk)
                size -= len(chunk.data) + 64
            ticket, offset = page[-1].ticket, page[-1].offset + len(page[-1].data)
            if size <= PART // 2 < sum(len(chunk.data) for chunk in page):
                return chunks, True  # Reading the next part would bring little of it.
        return chunks, False

    def tail(self, job: str, size: int) -> list[Chunk]:
        """The last `size` bytes of the last attempt that printed any. Raises PayloadError."""
        self.write()
        last = "WHERE job = ? ORDER BY ticket DESC, {} DESC LIMIT 1"
        ends = [f"SELECT ticket, start + length(data) FROM output {last.format('start')}"]
        starts = [f"SELECT max(start) FROM output WHERE {_ATTEMPT} AND start <= ?"]
        if self._has_parts:
            ends.append(f"SELECT ticket, stop FROM output_parts {last.format('stop')}")
            starts.append(f"SELECT max(stop) FROM output_parts WHERE {_ATTEMPT} AND stop <= ?")
        rows = (self._db.execute(query, (job,)).fetchone() for query in ends)
        ticket, end = max(filter(None, rows), default=(0, 0))
        cut = max(end - size, 0)
        start = max(self._db.execute(q, (job, ticket, cut)).fetchone()[0] or 0 for q in starts)
        chunks: list[Chunk] = []
        while start < end and (page := self._page(job, ticket, start)):
            for chunk in page:
                if data := chunk.data[max(cut - chunk.offset, 0) :]:
                    chunks.append(Chunk(ticket, max(chunk.offset, cut), chunk.stream, data))
            start = page[-1].offset + len(page[-1].data)
        return chunks

    def _page(self, job: str, ticket: int, offset: int) -> list[Chunk]:
        """The next part, or the rows before it. A database server sends all that a query finds."""
        query = (
            "SELECT ticket, digest, size, CAST(data AS BLOB) FROM output_parts "
            "WHERE job = ? AND (ticket, stop) > (?, ?) ORDER BY ticket, stop LIMIT 1"
        )
        position = job, ticket, offset
        part = self._db.execute(query, position).fetchone() if self._has_parts else None
        query = (
            "SELECT ticket, start, stream, data FROM output WHERE job = ? "
            "AND (ticket, start) >= (?, ?) AND ticket < ? ORDER BY ticket, start LIMIT ?"
        )
        rows = self._db.execute(query, (*position, part[0] if part else _LAST, _PAGE)).fetchall()
        if rows or not part:
            return [Chunk(*row) for row in rows]
        chunks = _decode(self._payload_refs.files.load(Ref(*part[1:3]), part[3])[0])
        return [chunk for chunk in chunks if (chunk.ticket, chunk.offset) >= (ticket, offset)]

    def wipe(self, job: str) -> int:
        """Delete its rows, and return how many bytes they had. The files are left to the caller."""
        return sum(wipe(self._db, table, "job = ?", job) for table in ("output", "output_parts"))

    def delete(self, job: str, before_ticket: int = _LAST) -> None:
        """Its files go after the commit."""
        where, values = "WHERE job = ? AND ticket < ?", (job, before_ticket)
        if before_ticket == _LAST:
            self._payload_refs.release_all(output_of(job))
        else:
            files = f"SELECT digest, size FROM output_parts {where} AND data IS NULL"
            for row in self._db.execute(files, values).fetchall():
                self._payload_refs.release(output_of(job), Ref(*row))
        for table in ("output", "output_parts", "rank_output"):
            self._db.execute(f"DELETE FROM {table} {where}", values)
