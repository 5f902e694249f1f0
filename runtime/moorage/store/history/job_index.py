"""The whole index of finished jobs: its sealed parts, and then the live one."""

import heapq
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from moorage.store.backend import Rows, StoreConnection
from moorage.store.errors import DamagedIndex, MissingSegment
from moorage.store.history import segments
from moorage.store.history.segment_file import SegmentReader, check_present
from moorage.store.history.segments import Contents, History, Segment
from moorage.store.sqlite.database import has_table
from moorage.store.tables.finished_jobs import FinishedJobs, Listed
from moorage.store.tables.finished_records import FinishedJob, FinishedRange
from moorage_protocol.model.id_ranges import STEM, span
from moorage_protocol.model.work import KEYED

_OPEN = 8
_SUBMITTED = operator.attrgetter("submitted")


def contents_of(db: StoreConnection) -> Contents:
    """Of a segment's file."""
    both = (
        "SELECT job, job AS greatest, submitted, 1 AS jobs FROM finished UNION ALL "
        f"SELECT job, substr(job, 1, {STEM}) || '~', submitted, jobs FROM finished_ranges"
    )
    query = (
        "SELECT sum(jobs), min(CASE WHEN job < ?1 THEN job END), "
        "max(CASE WHEN job < ?1 THEN greatest END), max(job >= ?1), min(submitted), "
        f"max(submitted + jobs - 1) FROM ({both})"
    )
    jobs, least, greatest, has_keyed, first, last = db.execute(query, (KEYED,)).fetchone()
    ids = least or "", greatest or ""
    return Contents(jobs or 0, ids, bool(has_keyed), (first or 0, last or 0))


def rows_of(db: StoreConnection, folder: History | None, table: str, columns: str) -> Iterator[Any]:
    """Of one of the index's tables, in order. `db` must hold its view."""
    query = f"SELECT {columns} FROM {table} WHERE seq > ? ORDER BY seq"

    def parts(sealed: int = 0) -> Iterator[Rows]:
        for segment in segments.listed(db, "jobs"):
            yield SegmentReader(folder, segment).execute(query, (sealed,))
            sealed = segment.stop
        if has_table(db, table):
            yield db.execute(query, (sealed,))

    return itertools.chain.from_iterable(parts())


class JobIndex:
    """Looking into a segment that is not there raises `MissingSegment`."""

    def __init__(self, db: StoreConnection, folder: History | None) -> None:
        self._db, self._folder = db, folder
        self.live = FinishedJobs(db)
        """It has every job that has not expired, and for a while those that were just sealed."""
        self._sealed: list[Segment] = []
        self._open: dict[str, FinishedJobs] = {}
        self._greatest = ""
        for segment in segments.listed(db, "jobs"):
            self.note_sealed(segment)

    def note_sealed(self, segment: Segment) -> None:
        self._sealed.append(segment)
        self._greatest = max(self._greatest, segment.contents.ids[1])

    @property
    def sealed_through(self) -> int:
        return self._sealed[-1].stop if self._sealed else 0

    def clear(self) -> None:
        self.live.clear()
        segments.forget_jobs(self._db)
        self._sealed, self._open, self._greatest = [], {}, ""

    def _part(self, segment: Segment) -> FinishedJobs:
        part = self._open.pop(segment.name, None)
        self._open[segment.name] = part or FinishedJobs(SegmentReader(self._folder, segment))
        if len(self._open) > _OPEN:
            del self._open[next(iter(self._open))]
        return self._open[segment.name]

    def _with_ids(self, least: str, greatest: str) -> Iterator[FinishedJobs]:
        if least <= self._greatest or greatest >= KEYED:
            found = (
                each for each in reversed(self._sealed) if each.contents.may_have(least, greatest)
            )
            yield from map(self._part, found)

    def _with_events(self, after: int, before: int) -> list[Segment]:
        return [each for each in self._sealed if each.stop > after and each.start < before]

    def check_present(self) -> None:
        check_present(self._db, self._folder, "jobs")

    def check_segments(self) -> None:
        """That the list says what they hold."""
        for segment in self._sealed:
            if contents_of(SegmentReader(self._folder, segment)) != segment.contents:
                raise DamagedIndex(f"the list of segments is wrong about {segment.name}")

    def count(self, through: int = 1 << 62) -> int:
        """`through` is not within what is sealed."""
        if not self._sealed:
            return self.live.count(through)
        live = self.live.count_after(self.sealed_through) - self.live.count_after(through)
        return sum(each.contents.jobs for each in self._sealed) + live

    def get(self, job: str) -> FinishedJob | None:
        if (found := self.live.get(job)) or self._greatest < job < KEYED:
            return found
        return next(filter(None, (part.get(job) for part in self._with_ids(job, job))), None)

    def get_if_there(self, job: str) -> FinishedJob | None:
        """For what can be done without it."""
        try:
            return self.get(job)
        except MissingSegment:
            return None

    def has_any(self, first: str, count: int) -> bool:
        """Whether a job may have finished that has one of this range's ids."""
        sealed = () if self._greatest < first < KEYED else self._sealed
        is_old = any(each.contents.may_have(*span(first, count)) for each in sealed)
        return is_old or self.live.has_any(first, count)

    def ids_like(self, part: str, limit: int) -> list[str]:
        """Ids that start with `part`, or if none does, unsealed ones that end with it."""
        parts = itertools.chain([self.live], self._with_ids(part, f"{part}~"))
        found: dict[str, None] = {}
        while len(found) < limit and (jobs := next(parts, None)):
            found |= dict.fromkeys(jobs.ids_starting(part, limit))
        return [*found][:limit] or self.live.ids_ending(part, limit)

    def newest(self, before: int, limit: int) -> Iterator[Listed]:
        """The jobs that were submitted before an event, the last first."""

        def when_reached(segment: Segment) -> Iterator[Listed]:
            yield Listed(min(segment.contents.submitted[1], before) + 1, "", "", "", "", b"")
            yield from self._part(segment).newest(before, limit)

        due = (s for s in self._sealed if s.contents.jobs and s.contents.submitted[0] < before)
        every = heapq.merge(
            self.live.newest(before, limit), *map(when_reached, due), key=_SUBMITTED, reverse=True
        )
        once = itertools.groupby((row for row in every if row.id), _SUBMITTED)
        return itertools.islice((next(same) for _, same in once), limit)

    def between(self, after: int, before: int, limit: int) -> list[FinishedJob]:
        """The first jobs that finished between two events."""
        found: list[FinishedJob] = []
        for segment in self._with_events(after, before):
            found += self._part(segment).between(after, before, limit - len(found))
            if len(found) >= limit:
                return found
        return found + self.live.between(
            max(after, self.sealed_through), before, limit - len(found)
        )

    def latest(self, after: int, before: int, limit: int) -> list[FinishedJob]:
        """The jobs that finished last between two events, the last first."""
        found = self.live.latest(max(after, self.sealed_through), before, limit)
        for segment in reversed(self._with_events(after, before)):
            if len(found) < limit:
                found += self._part(segment).latest(after, before, limit - len(found))
        return found

    def entries(self, after: int, through: int) -> Iterator[FinishedJob | FinishedRange]:
        """In the order of their finishes, with ranges whole. The first may begin earlier."""
        for segment in self._with_events(after, through + 1):
            yield from self._part(segment).entries(after, through)
        yield from self.live.entries(max(after, self.sealed_through), through)
