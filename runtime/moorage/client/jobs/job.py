"""A job, as a Future."""

import contextlib
import html
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from moorage.client.connection.io_thread import ClientConnection
from moorage.client.connection.remote_payloads import RemoteFiles
from moorage.client.jobs import downloads, outcomes, output, suspending
from moorage.client.jobs.cluster_needs import sized
from moorage.client.jobs.future import LightFuture
from moorage.client.jobs.terms import Terms, read_needs, update_of
from moorage_protocol.codec import Pointer
from moorage_protocol.errors import Error
from moorage_protocol.ids import new_id
from moorage_protocol.model.views import Explanation, JobInfo, Submission
from moorage_protocol.payloads.payload_store import PayloadFiles, is_file, split
from moorage_protocol.wire import messages as m

if TYPE_CHECKING:
    from moorage.client.jobs.reproducing import Reproduction
    from moorage.receipts.receipt import Receipt

T = TypeVar("T")
_UNREAD: Any = object()
_UNREAD_FAILURE = Error()
_POLL_SECONDS = 6.0


def _for_event_loop(failure: BaseException) -> BaseException:
    """asyncio cannot put a StopIteration into a future, and would leave that waiting for ever."""
    asyncio = sys.modules.get("asyncio")
    if type(failure) is not StopIteration or not (asyncio and asyncio._get_running_loop()):
        return failure
    wrapped = RuntimeError("the job raised StopIteration")
    wrapped.__cause__ = failure
    return wrapped


class Job(LightFuture[T], Pointer):
    """Passed as an argument to another job, it stands for its result."""

    _was_found = False
    """Its key named a job that was there already."""
    _was_fetched = False
    _polled_from = _polled_at = -math.inf
    _accepted: bool | None = None
    _finished: m.Finished | None = None
    _data = b""
    """In place of a message, the result of a job that has succeeded in a range."""
    _value: T = _UNREAD
    _failure: BaseException | None = None

    def __init__(self, connection: ClientConnection, id: str, name: str, awaited: bool) -> None:
        """A shutdown waits for an `awaited` job: not for a service, nor for another's job."""
        super().__init__(connection.guard)
        self.id = id
        self.name = name
        self._connection = connection
        self._awaited = awaited
        self._reading = threading.Lock()

    def target(self) -> str:
        return self.id

    @property
    def _is_waited_for(self) -> bool:
        """Or has been polled for a while, and still is."""
        if self._made and (self._waiters or self._made._waiters):  # type: ignore[attr-defined]
            return True
        is_recent = time.monotonic() - self._polled_at < _POLL_SECONDS
        return is_recent and self._polled_at - self._polled_from > _POLL_SECONDS

    def _note_polled(self) -> None:
        if self._connection.endpoint.is_a_jobs:
            if (now := time.monotonic()) - self._polled_at > _POLL_SECONDS:
                self._polled_from = now
            self._polled_at = now

    def done(self) -> bool:
        self._note_polled()
        return super().done()

    def _note_accepted(self) -> None:
        self._accepted = True

    def _note_same(self, job: str) -> None:
        self.id, self._accepted, self._was_found = job, True, True

    def _note_succeeded(self, result: bytes) -> None:
        self._data, self._accepted = result, True
        self._succeed()

    def _succeed(self) -> None:
        self.set_result(_UNREAD)
        if self._made and any(getattr(w, "stop_on_exception", False) for w in self._waiters):
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                self._connection.readers.submit(self._wake_if_unreadable)

    def _note_finished(self, finished: m.Finished) -> None:
        # Nothing is unpickled on the connection's thread, or for a result that nobody asks for.
        self._finished = finished
        state = finished.outcome.state if finished.outcome else "refused"
        self._accepted = self._accepted or state != "refused"
        if state == "cancelled":
            super().cancel()
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        elif state == "succeeded" and not finished.problem:
            self._succeed()
        else:
            self.set_exception(_UNREAD_FAILURE)

    def _wake_if_unreadable(self) -> None:
        """For `wait(return_when=FIRST_EXCEPTION)`, which was told that the job has a result."""
        if self.exception() is not None:
            with self._condition:
                for waiter in self._waiters:
                    if getattr(waiter, "stop_on_exception", False):
                        waiter.event.set()

    def _note_abandoned(self, why: Exception) -> None:
        self.set_exception(type(why)(*why.args))

    def accepted(self, timeout: float | None = None) -> bool:
        """Wait until the job is in the log, where it outlives this process. False if refused."""
        connection = self._connection
        if not connection.wait_until(lambda: self._accepted is not None, timeout):
            raise TimeoutError(f"job {self.id} was not accepted within {timeout} s")
        if self._accepted is None:
            raise connection.failure or Error
        return self._accepted

    @property
    def _has_file(self) -> bool:
        """Whether it has finished with a result or an error that is too large for a message."""
        outcome = self._finished and self._finished.outcome
        ref = outcome.ending.payload if outcome and outcome.ending else None
        return ref is not None and is_file(ref)

    def _source(self, timeout: float | None) -> tuple[PayloadFiles, AbstractContextManager[object]]:
        """Where to read its outcome, and what keeps other threads from doing so too."""
        files = self._connection.files
        if timeout is not None and isinstance(files, RemoteFiles):
            # Another thread's fetch may wait for ever, so this one does not wait for that.
            return files.within(timeout), contextlib.nullcontext()
        return files, self._reading

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """What `result` raises, which may be that its value cannot be unpickled here."""
        files, turn = self._source(timeout)
        if (failure := super().exception(timeout)) not in (None, _UNREAD_FAILURE):
            return failure
        if self._value is _UNREAD and self._failure is None:
            with turn:
                self._read(files, succeeded=failure is None)
        return _for_event_loop(self._failure) if self._failure is not None else None

    def _parts(self) -> list[memoryview]:
        """Of the result or the error that it has finished with. Nothing is unpickled."""
        if not self._finished:
            return split(bytearray(self._data))
        return outcomes.parts_of(self._finished, self._connection.files)

    def _read(self, files: PayloadFiles, succeeded: bool) -> None:
        if self._value is not _UNREAD or self._failure is not None:
            return
        value, failure = _UNREAD, None
        try:
            if not (message := self._finished):
                value = outcomes.unpickled(self.id, split(bytearray(self._data)))
            elif succeeded:
                value = outcomes.value_of(message, files)
            else:
                failure = outcomes.failure_of(message, files)
                self._note_fetched()
        except Error as error:
            failure = error
        if self._value is _UNREAD and self._failure is None:  # Or another thread was quicker.
            self._value, self._failure = value, failure

    def result(self, timeout: float | None = None) -> T:
        """The function's value, or 0 for a command. `timeout` limits the wait, not the job."""
        if self._data:  # It has succeeded in a range, so there is nothing to wait for or fetch.
            with self._reading:
                self._read(self._connection.files, succeeded=True)
        if self._value is _UNREAD and (failure := self.exception(timeout)) is not None:
            raise failure
        self._note_fetched()
        return self._value

    def _note_fetched(self) -> None:
        if not self._was_fetched:
            self._was_fetched, outcome = True, self._finished and self._finished.outcome
            if not (outcome and outcome.ending and outcome.ending.outputs):  # Those come later.
                self._connection.protocol.fetched.append(self.id)

    def _get_snapshot(self) -> tuple[bool, bool, T | None, BaseException | None]:
        """From Python 3.15, asyncio takes a Future's outcome this way."""
        if not (done := self.done()) or self.cancelled():
            return done, done, None, None
        failure = self.exception()
        return True, False, self.result() if failure is None else None, failure

    def cancel(self) -> bool:
        """Stop the job, also if it is running, and wait for its outcome: True if "cancelled"."""
        if not self.done():
            self._connection.post(self._connection.protocol.cancel, [self.id])
            self._connection.wait_until(self.done)
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self.info().state in ("running", "suspended")

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Callbacks run one at a time, on a thread from which they may use the client."""

        def call() -> None:
            try:
                fn(self)
            except Exception:
                logging.getLogger("moorage").exception("a callback of job %s raised", self.id)

        def defer(_: object) -> None:
            try:
                self._connection.callbacks.submit(call)
            except RuntimeError:  # The client or the interpreter is shutting down.
                call()

        super().add_done_callback(fn if self.done() else defer)

    def info(self) -> JobInfo:
        """Its state, worker, address and usage now."""
        self._note_polled()
        return self._connection.ask(m.GetJob(self.id)).jobs[0]

    def explain(self) -> Explanation:
        """Why it waits, where it ran, or why it cannot run. Print it."""
        explanation = self._connection.ask(m.GetExplanation(self.id)).explanation
        assert explanation
        return explanation

    @overload
    def logs(self, follow: Literal[False] = False) -> str: ...
    @overload
    def logs(self, follow: Literal[True]) -> Iterator[str]: ...
    def logs(self, follow: bool = False) -> str | Iterator[str]:
        """Its stdout and stderr so far; or with `follow`, piece by piece until it ends."""
        pieces = (text for _, text in output.decoded(self._output(follow)))
        return pieces if follow else "".join(pieces)

    def stream(self) -> Iterator[Any]:
        """What its generator yields, as it comes. Then this raises what `result` would."""
        count = 0
        for data in self._output(follow=True).items() if self.accepted() else ():
            count += 1
            yield outcomes.unpickled(self.id, [memoryview(data)])
        if not isinstance(items := self.result(), list):
            raise Error(f"job {self.id} did not run a generator, so take its result()")
        yield from items[count:]

    def _submission(self) -> Submission:
        self.accepted()
        found = self._connection.ask(m.GetSubmission(self.id)).submission
        assert found
        return found

    def download(self, dir: str | os.PathLike[str] = ".", *, overwrite: bool = False) -> list[Path]:
        """Wait for its end, whatever that is, and put the files of its `outputs` into `dir`."""
        futures.wait([self])
        folder = Path(dir).expanduser()
        return downloads.download(self._connection, self._submission(), folder, overwrite)

    def update(self, **terms: Unpack[Terms]) -> JobInfo:
        """Change a waiting job's `priority`, `needs`, `start_at`, `timeout`, `retries` or `hold`.

        A job that runs takes only the last three. `timeout=None` lifts its limit.
        """
        self.accepted()
        return self._connection.ask(update_of(self.id, terms, self._connection)).jobs[0]

    def suspend(self) -> JobInfo:
        """Freeze a job that runs, and wait until its GPU is free. It stays so until `resume`."""
        self.accepted()
        return suspending.suspend(self._connection, self.id)

    def resume(self) -> JobInfo:
        """Let a suspended job go on, as soon as its GPU has room. This does not wait for that."""
        self.accepted()
        return self._connection.ask(m.SetSuspended(self.id, False)).jobs[0]

    def rerun(self, *, needs: object = None) -> "Job[T]":
        """Submit a finished job again, with the same code, arguments and options.

        Each of `needs` replaces its own need of that name.
        """
        return self._again(needs, check=False)

    def reproduce(self, *, needs: object = None) -> "Reproduction":
        """Run it again without touching its files, wait, and say what is equal and what differs.

        It runs on the same model of device, unless `needs` asks for another.
        """
        from moorage.client.jobs.reproducing import compare

        futures.wait([self])
        return compare(self, self._again(needs, check=True))

    def _again(self, needs: object, check: bool) -> "Job[T]":
        job: Job[T] = Job(self._connection, new_id(), self.name, awaited=False)
        wanted = None if needs is None else sized(read_needs(needs), self._connection)
        asked = m.Rerun(self.id, job.id, check, wanted)
        self._connection.post(self._connection.protocol.rerun, asked, job)
        if not job.accepted():
            job.result()
        return job

    def receipt(self, *, steps: bool = False) -> "Receipt":
        """Wait for its end, and get a proof of it that anyone can check with the cluster's key.

        With `steps`, it covers the jobs that led to this one too.
        """
        from moorage.receipts import asking

        futures.wait([self])
        return asking.receipt(self._connection.ask, self.id, steps)

    def _output(self, follow: bool) -> output.OutputReader:
        connection = self._connection
        return output.OutputReader(
            connection.ask,
            self.id,
            follow,
            lambda seconds: connection.wait_until(self.done, seconds),
            lambda job: connection.protocol.fetched.append(job),
        )

    def _state_text(self) -> str:
        if self._finished:
            return self._finished.outcome.state if self._finished.outcome else "not taken"
        return "succeeded" if self._data else "unfinished"

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} {self._state_text()}>"

    def _repr_html_(self) -> str:
        state = self._state_text()
        # Showing a job must not hang a notebook while the coordinator is down.
        with contextlib.suppress(Error, TimeoutError):
            info = self._connection.ask(m.GetJob(self.id), timeout=1).jobs[0]
            state = info.state + (f" on {info.worker}" if info.worker else "")
            state += " (simulated)" if info.simulated else ""
            state += f" at {info.address}" if info.address else ""
        name, state = html.escape(self.name), html.escape(state)
        return f"<b>Job</b> <code>{html.escape(self.id)}</code> {name}: {state}"
