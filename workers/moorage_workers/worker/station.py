"""Carries out the coordinator's orders on one device: what starts when, and in which runner."""

import math
import os
from collections import deque

import msgspec

from moorage_protocol import payloads
from moorage_protocol.errors import Error
from moorage_protocol.launch import decode_launch
from moorage_protocol.messages import Dispatch
from moorage_protocol.work import RETURNED, Ending, Resident
from moorage_workers.worker import snapshots
from moorage_workers.worker.attempt import Attempt, Reason, Site
from moorage_workers.worker.command import Command
from moorage_workers.worker.runner import Runner, key_of
from moorage_workers.worker.session import Session

PATIENCE = 0.1
"""An attempt that was queued ahead is handed back if it has not started after this long."""
_WARM_FOR = 30.0
"""Of the idle runners that hold nothing resident, only the latest outlasts this many seconds."""
_MOST_SPARE = 3
_UNSTARTABLE = (OSError, Error, ValueError, msgspec.MsgspecError)


def _problem(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error)


class Station:
    def __init__(self, site: Site, available: int) -> None:
        self._site = site
        self.available = available
        self.runners: list[Runner] = []
        self._waiting: deque[Attempt] = deque()
        self._active: dict[int, tuple[Attempt, Runner | Command | Session]] = {}
        self._sessions: dict[int, Session] = {}
        self._holds = {"whole": 0, "share": 0, "host": 0}
        self._closing = False
        self._spawn(None, with_device=True)

    @property
    def holds_device(self) -> bool:
        return bool(self._holds["whole"] or self._holds["share"])

    @property
    def is_empty(self) -> bool:
        return not (self._active or self._waiting or self.runners)

    def residents(self) -> tuple[Resident, ...]:
        found = (
            Resident(runner.key[0], key, size if runner.with_device else 0)
            for runner in self.runners
            for key, size in runner.residents
            if runner.key
        )
        return tuple(sorted(found, key=msgspec.structs.astuple))

    def start(self, dispatch: Dispatch) -> None:
        site, work = self._site, dispatch.work
        if session := self._sessions.get(dispatch.within):
            session.call(Attempt(dispatch, b"", b"", action="call"))
            return
        if self._closing or dispatch.within:
            site.uplink.ended(dispatch.ticket, RETURNED, lane=dispatch.within)
            return
        try:
            launch = bytes(payloads.split(dispatch.data or site.files.map(work.input))[0])
            code = work.snapshot and snapshots.unpacked(site.files, site.home.code, work.snapshot)
        except _UNSTARTABLE as error:
            site.uplink.ended(dispatch.ticket, *site.unstartable(_problem(error)))
        else:
            self._waiting.append(Attempt(dispatch, launch, os.fsencode(code) if code else b""))

    def stop(self, ticket: int, why: Reason = "stopped") -> None:
        for own, session in self._sessions.items():
            if ticket == own or session.has(ticket):
                session.stop(ticket, why)
                return
        if isinstance(runner := self._active.get(ticket, (None, None))[1], Runner):
            self._recall(runner.take_back())
            runner.read_results()
        if ticket in self._active:
            attempt, place = self._active[ticket]
            attempt.stopping = attempt.stopping or why
            if isinstance(place, Runner):
                place.end(gently=True)
            elif isinstance(place, Command):
                place.child.stop()
        elif waiting := [a for a in self._waiting if a.dispatch.ticket == ticket]:
            self._waiting.remove(waiting[0])
            self._site.uplink.ended(ticket, RETURNED)

    def park(self, ticket: int) -> None:
        if session := self._sessions.get(ticket):
            session.park()
        else:
            self.stop(ticket)  # If it is still waiting here, it goes back.

    def close(self) -> None:
        """Hand back what has not started, park the sessions, and stop the rest."""
        self._closing = True
        for ticket in [*self._active, *(attempt.dispatch.ticket for attempt in self._waiting)]:
            if session := self._sessions.get(ticket):
                session.leave()
            else:
                self.stop(ticket, "lost")
        for runner in self.runners:
            runner.end(gently=False)

    def retire_all(self) -> None:
        """Let no present runner take another job, as when the installed packages have changed."""
        for runner in self.runners:
            runner.key = ("", b"", b"", False)
            if not runner.attempts:
                runner.end(gently=False)

    def advance(self, now: float) -> float:
        """Start and stop what is due. Returns when to be called again at the latest."""
        due = math.inf
        late = [
            r for r in self.runners if len(r.attempts) > 1 and self._is_late(r.attempts[1], now)
        ]
        for runner in late:
            self._recall(runner.take_back())
        self._start_waiting(now)
        for runner in self.runners:
            runner.flush()
            if len(runner.attempts) > 1:
                due = min(due, max(runner.attempts[1].arrived + PATIENCE, now + PATIENCE / 10))
        for session in self._sessions.values():
            due = min(due, session.advance(now))
        if self._waiting:
            due = min(due, now + PATIENCE / 2)
        running = [runner.attempts[0] for runner in self.runners if runner.attempts]
        if len(self._active) > sum(len(runner.attempts) for runner in self.runners):
            running += (a for a, place in self._active.values() if isinstance(place, Command))
        for attempt in running:
            if (deadline := attempt.deadline) and deadline <= now:
                self.stop(attempt.dispatch.ticket, "timed_out")
            elif deadline:
                due = min(due, deadline)
        return due

    def tidy(self, now: float) -> None:
        """End the runners that nobody has wanted for a while."""
        for runner in self._spare()[:-1]:
            if now - runner.used > _WARM_FOR:
                runner.end(gently=False)

    def _spare(self) -> list[Runner]:
        return [runner for runner in self._idle() if not runner.residents]

    def _idle(self) -> list[Runner]:
        """The least recently used first."""
        idle = (runner for runner in self.runners if not runner.attempts and not runner.ending)
        return sorted(idle, key=lambda runner: runner.used)

    @staticmethod
    def _is_late(attempt: Attempt, now: float) -> bool:
        return attempt.dispatch.ahead and now - attempt.arrived > PATIENCE

    def _recall(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._ended(attempt)
        self._waiting.extendleft(reversed(attempts))

    def _ended(self, attempt: Attempt) -> None:
        del self._active[attempt.dispatch.ticket]
        self._sessions.pop(attempt.dispatch.ticket, None)
        self._holds[attempt.dispatch.hold] -= 1

    def _report(self, attempt: Attempt, ending: Ending, data: bytes | None) -> None:
        self._site.uplink.ended(attempt.dispatch.ticket, ending, data)
        self._ended(attempt)

    def _exited(self, runner: Runner, unstarted: list[Attempt]) -> None:
        self.runners.remove(runner)
        self._recall(unstarted)

    def _start_waiting(self, now: float) -> None:
        blocked = False
        for _ in range(len(self._waiting)):
            attempt = self._waiting.popleft()
            dispatch = attempt.dispatch
            if self._closing or (self._is_late(attempt, now) and (blocked or self.holds_device)):
                self._site.uplink.ended(dispatch.ticket, RETURNED)
                continue
            try:
                place = None if blocked and dispatch.hold != "host" else self._try_start(attempt)
            except _UNSTARTABLE as error:
                self._site.uplink.ended(dispatch.ticket, *self._site.unstartable(_problem(error)))
                continue
            if place:
                self._active[dispatch.ticket] = attempt, place
                self._holds[dispatch.hold] += 1
            else:
                blocked = True
                self._waiting.append(attempt)

    def _try_start(self, attempt: Attempt) -> Runner | Command | Session | None:
        hold, work, key = attempt.dispatch.hold, attempt.dispatch.work, key_of(attempt)
        if hold != "host" and (self._holds["whole"] or (hold == "whole" and self._holds["share"])):
            busy = next((r for r in self.runners if r.attempts and r.with_device), None)
            in_line = attempt.dispatch.ahead and busy and len(busy.attempts) == self._holds["whole"]
            if not (in_line and busy and busy.key == key and not busy.ending):
                return None
            busy.give(attempt, self._budget(attempt, busy))
            return busy
        runner = None
        if work.kind == "function":
            idle = [runner for runner in self._idle() if runner.key == key]
            warm = [runner for runner in idle if work.resident in dict(runner.residents)]
            runner = (warm or idle)[-1] if idle else None
        if hold != "host" and not self._make_room(attempt, runner):
            return None
        if work.kind == "command":
            return Command(self._site, attempt, self._ended)
        if work.kind == "session":
            session = Session(self._site, attempt, self._budget(attempt, None), self._ended)
            self._sessions[attempt.dispatch.ticket] = session
            return session
        runner = runner or self._spawn(attempt, hold != "host")
        runner.key = key
        runner.give(attempt, self._budget(attempt, runner))
        return runner

    def _spawn(self, attempt: Attempt | None, with_device: bool) -> Runner:
        launch = decode_launch(attempt.launch) if attempt else None
        if launch and with_device and not launch.env and not launch.python:
            for runner in self._idle():
                if runner.key is None:
                    return runner
        for runner in self._spare()[:-_MOST_SPARE]:
            runner.end(gently=False)
        runner = Runner(self._site, launch, with_device, self._report, self._exited)
        self.runners.append(runner)
        return runner

    def _others(self, own: Runner | None) -> int:
        return sum(r.resident_bytes for r in self.runners if r is not own and r.with_device)

    def _declared(self, attempt: Attempt) -> int:
        memory = attempt.dispatch.work.memory
        return memory + sum(other.dispatch.work.memory for other, _ in self._active.values())

    def _budget(self, attempt: Attempt, runner: Runner | None) -> int:
        """For a runner's resident objects. A job that declares no memory keeps a quarter."""
        working = (
            self._declared(attempt) if attempt.dispatch.hold == "share" else self.available // 4
        )
        return max(self.available - working - self._others(runner), 0)

    def _make_room(self, attempt: Attempt, own: Runner | None) -> bool:
        """End idle runners whose objects are in the way. True once their memory is free."""
        whole = attempt.dispatch.hold == "whole"
        room = self.available // 8 if whole else self.available - self._declared(attempt)
        for runner in self._idle():
            if runner is not own and runner.resident_bytes and self._others(own) > room:
                runner.end(gently=False)
        return not any(r.ending and r.with_device and not r.attempts for r in self.runners)
