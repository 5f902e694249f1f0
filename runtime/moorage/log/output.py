"""What jobs printed: the start and the end of each attempt's output."""

import sqlite3

from moorage_protocol import limits
from moorage_protocol.views import Chunk


class OutputStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, job: str, chunk: Chunk) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO output VALUES (?, ?, ?, ?, ?)",
            (job, chunk.ticket, chunk.offset, chunk.stream, chunk.data),
        )
        if (tail := chunk.offset - limits.OUTPUT_TAIL) > limits.OUTPUT_HEAD:
            self._db.execute(
                "DELETE FROM output WHERE job = ? AND ticket = ? AND start >= ? AND start < ?",
                (job, chunk.ticket, limits.OUTPUT_HEAD, tail),
            )

    def read(self, job: str, ticket: int, offset: int, size: int) -> tuple[list[Chunk], bool]:
        """About `size` bytes from a position on, and whether more follow."""
        chunks: list[Chunk] = []
        for row in self._db.execute(
            "SELECT ticket, start, stream, data FROM output "
            "WHERE job = ? AND (ticket, start) >= (?, ?) ORDER BY ticket, start",
            (job, ticket, offset),
        ):
            if size <= 0:
                return chunks, True
            chunks.append(Chunk(*row))
            size -= len(row[3]) + 64
        return chunks, False

    def delete(self, job: str, before_ticket: int = 1 << 62) -> None:
        self._db.execute("DELETE FROM output WHERE job = ? AND ticket < ?", (job, before_ticket))
