"""Which jobs wait for which. Those of one job are dealt with a bounded number at a time."""

import heapq
import itertools

from moorage.core.state import large_inputs
from moorage.core.state.records import Job, State
from moorage.core.state.sessions import SessionIndex
from moorage_protocol import limits
from moorage_protocol.model.work import Final


class Dependents:
    def __init__(self, state: State, sessions: SessionIndex) -> None:
        self._state, self._sessions = state, sessions
        self.of: dict[str, dict[str, None]] = {}
        """In the order of their submission."""
        self.due: tuple[Final, list[str], list[str]] = "failed", [], []
        """After `take_next`: how the job ended, and the dependents and calls that are due."""

    def add(self, job: Job) -> None:
        for dependency in job.waiting_for or ():
            self.of.setdefault(dependency, {})[job.work.id] = None

    def finished(self, job: Job) -> None:
        for dependency in job.waiting_for or ():
            self._remove(dependency, job.work.id)
        if dependents := self.of.get(job.work.id):
            large_inputs.note_finished(self._state, job, dependents)
        if job.work.id not in self._state.postponed:
            for dependent in self.of.pop(job.work.id, ()):
                self._stop_waiting(dependent, job.work.id)

    def _remove(self, dependency: str, dependent: str) -> None:
        del self.of[dependency][dependent]
        if not self.of[dependency]:
            del self.of[dependency]

    def _stop_waiting(self, dependent: str, dependency: str) -> None:
        if waiting_for := self._state.jobs[dependent].waiting_for:
            waiting_for.remove(dependency)

    def next_of(self, job_id: str) -> list[str]:
        return [*itertools.islice(self.of.get(job_id, ()), limits.DECISIONS)]

    def take_next(self, job_id: str) -> None:
        dependents, calls = self.next_of(job_id), self._sessions.calls.get(job_id)
        left = calls.all if calls else {}
        first = heapq.nsmallest(limits.DECISIONS, left.values(), key=lambda call: call.seq)
        self.due = self._state.postponed[job_id], dependents, [call.work.id for call in first]
        for dependent in dependents:
            self._remove(job_id, dependent)
            self._stop_waiting(dependent, job_id)
        if job_id not in self.of and len(left) <= limits.DECISIONS:
            del self._state.postponed[job_id]
