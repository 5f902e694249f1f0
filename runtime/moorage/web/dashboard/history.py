"""The attempts that ended last, kept here so that a refresh asks only for new ones."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator

import trio
from msgspec.structs import replace

from moorage.store.errors import MissingSegment
from moorage_protocol.errors import PayloadError
from moorage_protocol.model.views import HistorySlice, Running, Span, SuspensionMark
from moorage_protocol.wire import messages as m

_SLICES = 10
"""How many one page reads in each direction. Its refreshes read on."""
_MOST = 100_000


def _on_device(span: Span, marks: set[SuspensionMark]) -> Iterator[Span]:
    """The stretches between its suspensions."""
    start: int | None = span.start
    ordered = sorted(marks, key=lambda mark: (mark.time, not mark.is_suspended))
    for mark in ordered:
        if mark.is_suspended and start is not None:
            yield replace(span, start=start, end=mark.time, status="suspended")
        start = None if mark.is_suspended else mark.time
    if start is not None:
        yield replace(span, start=start)


class History:
    def __init__(self) -> None:
        self._lock = trio.Lock()
        self._start_over("")

    def _start_over(self, log: str) -> None:
        self._log, self._newest, self._before, self._count = log, 0, 0, 0
        self._marks: dict[int, set[SuspensionMark]] = {}
        self.by_worker: dict[str, list[Span]] = {}
        self.horizon = 0
        """Attempts that ended up to this time may be missing."""

    @property
    def is_full(self) -> bool:
        return self._count >= _MOST

    def _keep(self, found: HistorySlice) -> None:
        self._count += len(found.spans) + len(found.marks)
        for span in found.spans:
            self.by_worker.setdefault(span.worker, []).append(span)
        for mark in found.marks:
            self._marks.setdefault(mark.ticket, set()).add(mark)

    def _reach(self, found: HistorySlice) -> None:
        self._before, self.horizon = found.before, found.time if found.before else 0

    async def read_back_to(
        self,
        since: int,
        log: str,
        find: Callable[[m.Survey, type[HistorySlice]], Awaitable[HistorySlice]],
    ) -> None:
        async with self._lock:
            if log != self._log or self._count > 1.5 * _MOST:
                self._start_over(log)
            fresh = [await find(m.SurveyHistory(self._newest), HistorySlice)]
            while self._newest and fresh[-1].before and len(fresh) < _SLICES:
                question = m.SurveyHistory(self._newest, fresh[-1].before)
                fresh.append(await find(question, HistorySlice))
            if fresh[0].newest < self._newest:  # A backup has been restored.
                self._start_over(log)
                fresh = [await find(m.SurveyHistory(), HistorySlice)]
            if fresh[-1].before:  # There would be a gap between the new and the old.
                self._start_over(log)
                self._reach(fresh[-1])
            self._newest = fresh[0].newest
            for found in fresh:
                self._keep(found)
            # The time of a segment that is gone stays shaded.
            with contextlib.suppress(MissingSegment, PayloadError):
                for _ in range(_SLICES):
                    if not self._before or self.horizon < since or self.is_full:
                        break
                    found = await find(m.SurveyHistory(0, self._before), HistorySlice)
                    self._keep(found)
                    self._reach(found)

    def on(self, worker: str, since: int, running: Running) -> list[Span]:
        """What has held its device after that time."""
        spans = [span for span in self.by_worker.get(worker, ()) if (span.end or 0) > since]
        ended = {span.ticket for span in spans}  # Another page may have read on meanwhile.
        spans += (s for s in running.spans if s.worker == worker and s.ticket not in ended)
        suspended = {mark.ticket for mark in running.marks}
        found: list[Span] = []
        for span in spans:
            if span.ticket in self._marks or span.ticket in suspended:
                marks = {mark for mark in running.marks if mark.ticket == span.ticket}
                parts = _on_device(span, marks.union(self._marks.get(span.ticket, ())))
                found += (part for part in parts if part.end is None or part.end > since)
            else:
                found.append(span)
        return found
