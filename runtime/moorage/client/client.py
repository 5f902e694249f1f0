"""The client: an Executor whose jobs run on a cluster."""

import contextlib
import copy
import html
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from moorage.client import batches, functions
from moorage.client.connection import Connection
from moorage.client.display import Jobs, Workers
from moorage.client.job import Job
from moorage.client.lifetime import Lifetime
from moorage.client.objects import ObjectRef
from moorage.client.options import Given, Options, read_needs, read_tags, several
from moorage.client.submission import Packer
from moorage.errors import ClientClosed
from moorage_protocol import codec, ids
from moorage_protocol import messages as m
from moorage_protocol.capabilities.needs import Needs, read_count, read_text
from moorage_protocol.errors import Error, unknown
from moorage_protocol.views import (
    FINAL_STATES,
    JOB_STATES,
    Explanation,
    JobInfo,
    Status,
)

P = ParamSpec("P")
T = TypeVar("T")
Named = Job[Any] | JobInfo | str


class Client(Executor):
    """Made by `moorage.connect` or `moorage.local`. Any thread may use it."""

    def __init__(self, connection: Connection, lifetime: Lifetime, tenant: str) -> None:
        self._connection = connection
        self._lifetime = lifetime
        self._is_view = False
        self.tenant = tenant
        self._set_options(Options())

    def _set_options(self, options: Options) -> None:
        self._options = options
        self._packer = Packer(self._connection.files, self.tenant, self._connection.user, options)

    @property
    def dir(self) -> Path:
        """The cluster's state directory."""
        return self._connection.home.path

    def options(self, **given: Unpack[Given]) -> Self:
        """This client, with other options for the jobs that are submitted through it."""
        view = copy.copy(self)
        view._is_view = True
        options = self._options.changed(given)
        if any(len(job) != ids.LENGTH for job in options.after):
            whole = [job if len(job) == ids.LENGTH else self._info(job).id for job in options.after]
            options = options.changed({"after": whole})
        view._set_options(options)
        return view

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Run `fn(*args, **kwargs)` on a worker. Returns at once; see `Job.accepted`."""
        return self._send(self._packer.call(fn, args, kwargs), self._packer.function_needs[0])

    def run(self, command: Sequence[str | os.PathLike[str]]) -> Job[int]:
        """Run a program, without a shell. A status other than 0 raises `CommandFailed`."""
        return self._send(self._packer.command(command), self._packer.command_needs[0])

    def _send(self, submit: m.Submit, needs: Needs) -> Job[Any]:
        if not self._lifetime.accepting:
            raise ClientClosed("cannot submit after the client was shut down")
        job = self._new_job(submit.work.id, submit.work.name, awaited=not submit.work.service)
        self._connection.post(self._connection.exchange.submit, submit, needs, job)
        return job

    def _new_job(self, job_id: str, name: str, awaited: bool) -> Job[Any]:
        job: Job[Any] = Job(self._connection, job_id, name, awaited)
        if self._lifetime.jobs is not None:
            self._lifetime.jobs.add(job)
        return job

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """Results in order. Each job makes `chunksize` calls; at most `buffersize` jobs are out.

        Without `buffersize`, all are submitted at once. Closing the iterator cancels the rest.
        """
        packer, key = self._packer, self._options.key
        name, code = functions.describe(fn)
        label = name, functions.code_digest(code.encode(), str(chunksize).encode())

        def submit(index: int, chunk: batches.Chunk) -> Job[Any]:
            item_key = key and f"{key}/{chunksize}/{index}"
            if chunksize > 1:
                message = packer.call(codec.call_each, (fn, chunk), {}, label, item_key)
            else:
                message = packer.call(fn, chunk[0], {}, None, item_key)
            return self._send(message, packer.function_needs[0])

        title = (self._options.name or name) if progress else None
        # Keyed jobs go on: a later run is meant to find their results.
        cancel = (lambda _: None) if key else self._request_cancel
        return batches.start(submit, cancel, iterables, timeout, chunksize, buffersize, title)

    def put(self, value: object) -> ObjectRef:
        """Store `value` once, for any number of jobs to take as an argument."""
        return ObjectRef(self._connection.files.store_file(codec.dumps(value)))

    def _info(self, job_id: str) -> JobInfo:
        return self._connection.ask(m.GetJob(read_text(job_id, "job id"))).jobs[0]

    def _follow(self, info: JobInfo) -> Job[Any]:
        job = self._new_job(info.id, info.name, awaited=False)
        job._accepted = info.state != "refused"
        self._connection.post(self._connection.exchange.watch, job)
        return job

    def job(self, job_id: str | JobInfo) -> Job[Any]:
        """A job from any client and any time: by its id, or a unique start or end of that.

        An unfinished job can also be found by a name that no other one has.
        """
        return self._follow(job_id if isinstance(job_id, JobInfo) else self._info(job_id))

    def jobs(
        self,
        *,
        name: str | None = None,
        tags: Iterable[str] | None = None,
        state: str | Iterable[str] | None = None,
        user: str | None = None,
        limit: int | None = None,
    ) -> Jobs:
        """The jobs that match every filter and have all of `tags`, the newest first."""
        states = read_tags(state or (), "state")
        for word in set(states).difference(JOB_STATES, FINAL_STATES):
            raise unknown("state", word, (*JOB_STATES, *FINAL_STATES))
        filters = read_text(name or "", "name"), read_tags(tags or ()), states
        user = read_text(user or "", "user")
        most = 1 << 31 if limit is None else read_count(limit, "limit")
        found = Jobs()
        before = 0
        while len(found) < most:
            answer = self._connection.ask(m.GetJobs(*filters, user, most - len(found), before))
            found += answer.jobs
            if not (before := answer.before):
                break
        return found

    def cancel(self, jobs: Named | Iterable[Named]) -> list[Job[Any]]:
        """Cancel many jobs at once, and wait for their outcomes. Returns those now cancelled."""
        followed = [job if isinstance(job, Job) else self.job(job) for job in several(jobs)]
        self._request_cancel(followed)
        for job in followed:
            self._connection.wait_until(job.done)
        return [job for job in followed if job.cancelled()]

    def _request_cancel(self, jobs: list[Job[Any]]) -> None:
        # The last go first, so that none of them starts in the place of an earlier one.
        if unfinished := sorted((job.id for job in jobs if not job.done()), reverse=True):
            with contextlib.suppress(ClientClosed):
                self._connection.post(self._connection.exchange.cancel, unfinished)

    def explain(self, needs: Needs | str | None = None) -> Explanation:
        """A dry run: which workers could run a job with these needs, and why others could not."""
        wanted = self._options.needs if needs is None else read_needs(needs)
        explanation = self._connection.ask(m.GetExplanation(needs=wanted)).explanation
        assert explanation
        return explanation

    def workers(self) -> Workers:
        return Workers(self._connection.ask(m.GetWorkers()).workers)

    def status(self) -> Status:
        status = self._connection.ask(m.GetStatus()).status
        assert status
        return status

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any Executor: no new jobs, and the client closes once its jobs have finished."""
        lifetime = self._lifetime
        lifetime.accepting = False
        if cancel_futures:
            self._request_cancel(lifetime.unfinished())
        if wait:
            lifetime.close(results=True)
        else:
            threading.Thread(target=lifetime.close, kwargs={"results": True}, daemon=True).start()

    def close(self) -> None:
        """Wait until this client's jobs are accepted; or if it owns the cluster, finished."""
        self._lifetime.close(results=self._lifetime.owns_cluster)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_view:
            return
        if kind is None:
            self.close()
        else:
            self._lifetime.close(results=False, acceptance=issubclass(kind, Exception))

    def __repr__(self) -> str:
        return f"<Client of {self.dir}{' (closed)' if self._connection.failure else ''}>"

    def _repr_html_(self) -> str:
        table = ""
        with contextlib.suppress(Error, TimeoutError):
            table = Workers(self._connection.ask(m.GetWorkers(), timeout=1).workers)._repr_html_()
        return f"<b>{html.escape(repr(self)[1:-1])}</b>{table}"
