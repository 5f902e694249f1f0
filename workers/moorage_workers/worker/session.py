"""One generation of a session on its worker: a runner of its own, and its calls in order."""

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

import msgspec

from moorage_protocol import messages as m
from moorage_protocol.launch import decode_launch
from moorage_protocol.limits import LAST_CHECKPOINT
from moorage_protocol.wording import ending_text
from moorage_protocol.work import RETURNED, STEPS, Ending
from moorage_workers.worker.attempt import Attempt, Reason, Site
from moorage_workers.worker.runner import Runner

_ROLLED_BACK = Ending("stopped", detail="to roll a call back")


class Session:
    def __init__(
        self, site: Site, holder: Attempt, budget: int, on_end: Callable[[Attempt], None]
    ) -> None:
        """Raises OSError if it cannot start."""
        self._site, self._holder, self._budget, self._on_end = site, holder, budget, on_end
        self._ticket, self._job = holder.dispatch.ticket, holder.dispatch.work.id
        launch = decode_launch(holder.launch)
        # Sets of text must iterate alike in every generation, or a replay would differ.
        seed = b"PYTHONHASHSEED", b"%d" % zlib.crc32(self._job.encode())
        launch = msgspec.structs.replace(launch, env=(seed, *launch.env))
        self.runner = Runner(site, holder, launch, self._ended, self._exited)
        self._final: tuple[Ending, bytes | None] | None = None
        self._unstarted: list[Attempt] = []
        """Calls that this generation will not take. They go back after its own ending."""
        self._opened = self._parking = self._leaving = False
        self._cut_at = math.inf
        self._began = time.monotonic()
        self.runner.give(replace(holder, action="open"), budget)

    def has(self, ticket: int) -> bool:
        return any(attempt.dispatch.ticket == ticket for attempt in self.runner.attempts)

    def call(self, attempt: Attempt) -> None:
        if self.runner.ending or (self._parking and attempt.action == "call"):
            self._unstarted.append(attempt)
        else:
            self.runner.give(attempt, self._budget)

    def park(self) -> None:
        if not self._parking:
            self.call(replace(self._holder, action="park"))
            self._parking = True

    def leave(self) -> None:
        """The worker is shutting down. A running call gets the grace period, then it is parked."""
        self._leaving, self._parking = True, False
        self._unstarted[:0] = self.runner.take_back()
        self.runner.read_results()
        if not self._opened:
            self._end(Ending("lost", detail="it shut down") if self.runner.attempts else RETURNED)
        self._cut_at = time.monotonic() + self._site.children.grace
        self.park()

    def stop(self, ticket: int, why: Reason) -> None:
        """Stop the whole generation, or one call. Stopping a running call takes the runner too."""
        runner = self.runner
        unstarted = runner.take_back()
        runner.read_results()
        running = runner.attempts[0] if runner.attempts else None
        if ticket == self._ticket or (running and running.dispatch.ticket == ticket):
            if running:
                running.stopping = running.stopping or why
            self._end(Ending("stopped") if ticket == self._ticket else _ROLLED_BACK)
        for attempt in unstarted:
            if runner.ending:
                self._unstarted.append(attempt)
            elif attempt.dispatch.ticket == ticket:
                self._site.uplink.ended(ticket, RETURNED, lane=self._ticket)
            else:
                runner.give(attempt, self._budget)

    def advance(self, now: float) -> float:
        """Returns when to be called again at the latest."""
        self.runner.flush()
        if not self.runner.attempts or self.runner.ending:
            return math.inf
        if (running := self.runner.attempts[0]).action != "call":
            if now > self._cut_at + LAST_CHECKPOINT:
                self._end(Ending("lost", detail="it shut down before the checkpoint was written"))
            return math.inf
        deadline = running.deadline or math.inf
        due = math.inf if running.stopping else min(deadline, self._cut_at)
        if due > now:
            return due
        self.stop(running.dispatch.ticket, "timed_out" if deadline <= now else "lost")
        return now

    def _end(self, ending: Ending, data: bytes | None = None) -> None:
        self._final = self._final or (ending, data)
        self.runner.end(gently=True)

    def _ended(self, attempt: Attempt, ending: Ending, data: bytes | None) -> None:
        uplink, status = self._site.uplink, ending.status
        if attempt.action == "call":
            uplink.ended(attempt.dispatch.ticket, ending, data, lane=self._ticket)
            if status not in (*STEPS, "unstartable"):
                detail = f"to roll a call back, which {ending_text(ending)}"[:256]
                self._end(Ending("stopped", detail=detail))
        elif attempt.action == "open" and status == "succeeded":
            self._opened = True
            uplink.tell(m.Opened(self._job, self._ticket, ending.micros, ending.checkpoint))
        elif attempt.action == "park" and status == "returned":
            self._parking = self._leaving
            if self._leaving:
                self._end(Ending("lost", detail="it shut down, and the object cannot be pickled"))
            else:
                uplink.tell(m.Pinned(self._job, self._ticket))
                waiting, self._unstarted = self._unstarted, []
                for call in waiting:
                    self.call(call)
        else:
            self._end(ending, data)

    def _exited(self, runner: Runner, unstarted: list[Attempt]) -> None:
        child, uplink = runner.child, self._site.uplink
        ending, data = self._final or (
            Ending("crashed", 0, None, child.returncode, child.cause),
            None,
        )
        micros = int((time.monotonic() - self._began) * 1e6)
        uplink.ended(self._ticket, msgspec.structs.replace(ending, micros=micros), data)
        for attempt in (*unstarted, *self._unstarted):
            if attempt.action == "call":
                uplink.ended(attempt.dispatch.ticket, RETURNED, lane=self._ticket)
        self._on_end(self._holder)
