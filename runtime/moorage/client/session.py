"""An object that lives beside a device, and outlives it."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Self

from moorage.client.job import Job
from moorage.client.sender import Sender
from moorage.errors import SessionClosed
from moorage_protocol import messages as m
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.views import Explanation, JobInfo

_CALL_OPTIONS = ("timeout", "retries", "key", "name", "tags", "after")


class Session:
    """Made by `client.session` or `client.attach`. Leaving its `with` block closes it."""

    def __init__(self, job: Job[None], sender: Sender) -> None:
        self.id, self.name = job.id, job.name
        self._job = job
        self._connection = sender.connection
        self._sender = sender

    def call(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Call a method by its name, or a function with the object as its first argument.

        Calls run one at a time, in the order in which they reach the coordinator.
        """
        return self._sender.send(self._sender.packer.step(self.id, method, args, kwargs))

    def options(self, **given: Any) -> Self:
        """This session, with other options for the calls that are made through it."""
        for option in given.keys() - set(_CALL_OPTIONS):
            raise InvalidValue(f"{option} is not an option of a call: {', '.join(_CALL_OPTIONS)}")
        view = copy.copy(self)
        view._sender = self._sender.changed(given)
        return view

    def info(self) -> JobInfo:
        """Its state and worker now; `.session` has its steps, generation and checkpoint."""
        return self._job.info()

    def explain(self) -> Explanation:
        """Its story: each generation, where it ran and why, and how it ended."""
        return self._job.explain()

    def logs(self) -> str:
        """What its constructor and its replays printed. Each call has its own output."""
        return self._job.logs()

    def park(self) -> None:
        """Checkpoint it and free what it holds, now. It resumes at its next call."""
        asked = None
        while not self._job.done():
            info = self.info()
            assert info.session
            if info.state == "parked":
                return
            if info.session.pinned:
                raise Error(f"session {self.id} cannot be parked: its object cannot be pickled")
            if not info.session.pending_calls and asked != (info.state, info.attempts):
                asked = info.state, info.attempts
                self._connection.tell(m.ParkSession(self.id))
            time.sleep(0.01)
        raise self._end()

    def _end(self) -> BaseException:
        failure = None if self._job.cancelled() else self._job.exception()
        return failure or SessionClosed(f"session {self.id} is closed")

    def close(self) -> None:
        """Let the calls that were made finish, then end it, and wait until its memory is free."""
        if not self._job.done():
            self._connection.tell(m.CloseSession(self.id))
            wait([self._job])

    def cancel(self) -> bool:
        """End it now. Its unfinished calls raise `SessionClosed`."""
        return self._job.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._connection.failure:
            self._connection.tell(m.Cancel((self.id,)))

    def __repr__(self) -> str:
        return f"<Session {self.id} {self.name!r}>"

    def _repr_html_(self) -> str:
        return self._job._repr_html_().replace("Job", "Session", 1)
