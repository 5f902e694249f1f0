"""Holding jobs' stored output to the digests in the log. It may be gone, but not altered."""

import hashlib
from collections.abc import Callable, Container

from moorage.audit.findings import Unproven
from moorage.log.chain import Damage
from moorage.log.connection import Connection
from moorage.log.database import has_table
from moorage.log.output import digest_of_parts
from moorage_protocol.events import OutputRecorded

_FIRST_FORMAT = 3
"""Earlier ones have no digests of output."""


class StoredOutput:
    def __init__(self, db: Connection, digest_of_file: Callable[[str], str | None]) -> None:
        self._db, self._digest_of_file = db, digest_of_file
        self._has_parts = has_table(db, "output_parts")
        self._hashed_from: int | None = None
        self.attempts = 0
        """How many have stored output that matches its event."""

    def batch(self, first: int, format: int) -> None:
        if self._hashed_from is None and format >= _FIRST_FORMAT:
            self._hashed_from = first

    def recorded(self, event: OutputRecorded, seq: int) -> None:
        attempt, where = (event.job, event.ticket), "WHERE job = ? AND ticket = ?"
        query = f"SELECT digest, stop, CAST(data AS BLOB) FROM output_parts {where} ORDER BY stop"
        digests, end = [], 0
        for digest, stop, data in self._db.execute(query, attempt) if self._has_parts else ():
            actual = self._digest_of_file(digest) if data is None else _digest(data)
            digests.append(digest if actual in (None, digest) else "")
            end = stop
        has_rows = self._db.execute(f"SELECT 1 FROM output {where} LIMIT 1", attempt).fetchone()
        if has_rows or (digests and (digest_of_parts(digests), end) != (event.digest, event.size)):
            problem = f"the stored output of job {event.job} does not match its digest"
            raise Damage(seq, problem, "payload")
        self.attempts += bool(digests)

    def end(self, through: int, running: Container[int]) -> None:
        """`running` has the tickets of the attempts whose output has no digest yet."""
        if self._hashed_from is None:
            return
        rows = "SELECT DISTINCT job, ticket FROM output WHERE ticket BETWEEN ? AND ?"
        for job, ticket in self._db.execute(rows, (self._hashed_from, through)):
            if ticket not in running:
                raise Unproven(f"job {job} has stored output that no event names", "payload")
        parts = "SELECT DISTINCT job, ticket FROM output_parts WHERE ticket <= ?"
        stored = self._db.execute(parts, (through,)) if self._has_parts else ()
        if sum(ticket not in running for _, ticket in stored) != self.attempts:
            raise Unproven("output is stored that no event names", "payload")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
