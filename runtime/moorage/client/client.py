"""The client: an Executor whose jobs run on a cluster."""

import contextlib
import copy
import html
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, Unpack

import msgspec

from moorage.client.admin import draining, erasing
from moorage.client.admin.keys import Keys
from moorage.client.admin.secrets import Secrets
from moorage.client.chat import chat_options
from moorage.client.chat.chat import Chat, send_turn
from moorage.client.chat.chat_options import ChatOptions, EmbedOptions, GenerateOptions
from moorage.client.chat.messages import Messages
from moorage.client.connection.io_thread import ClientConnection
from moorage.client.display import ActiveJobs, Jobs, Pools, Sessions, Tenants, Workers
from moorage.client.jobs import batches, pickling
from moorage.client.jobs.arrays import JobArray, read_indices
from moorage.client.jobs.cluster_needs import sized
from moorage.client.jobs.job import Job
from moorage.client.jobs.object_ref import ObjectRef
from moorage.client.jobs.options import Given, Options, read_tags, several
from moorage.client.jobs.shutdown import Lifetime
from moorage.client.jobs.submit import Sender
from moorage.client.jobs.terms import read_needs
from moorage.client.jobs.turn import Turn
from moorage.client.kernels.arguments import Specialization
from moorage.client.kernels.compiler import Compiler
from moorage.client.kernels.device_arrays import DeviceArrays
from moorage.client.kernels.kernel import Kernel
from moorage.client.kernels.reading import read_kernel
from moorage.client.sessions.session import Session
from moorage.errors import ClientClosed, UnknownJob
from moorage.settings import read_allowance, read_tenant
from moorage.store.scratch import Items
from moorage_protocol import codec
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.chats import Embeddings
from moorage_protocol.errors import Error, InvalidValue, unknown
from moorage_protocol.format.values import read_count, read_text
from moorage_protocol.ids import key_digest, new_id
from moorage_protocol.kernel_jobs import hold, layouts
from moorage_protocol.model.id_ranges import LENGTH
from moorage_protocol.model.tenants import OTHERS, Allowance
from moorage_protocol.model.views import (
    FINAL_STATES,
    JOB_STATES,
    UNFETCHED,
    Explanation,
    JobInfo,
    Status,
)
from moorage_protocol.model.work import Member, array_tag
from moorage_protocol.nvrtc.source import Folders
from moorage_protocol.wire import messages as m

P = ParamSpec("P")
T = TypeVar("T")
_ALL = 1 << 31
Named = Job[Any] | JobInfo | str


class Client(Executor):
    """Made by `moorage.connect` or `moorage.local`. Any thread may use it."""

    def __init__(self, connection: ClientConnection, lifetime: Lifetime, tenant: str) -> None:
        self._connection = connection
        self._lifetime = lifetime
        self._is_view = False
        self.tenant = tenant
        self._sender = Sender(connection, lifetime, tenant, Options())
        self._compiler = Compiler(self._sender)

    @property
    def dir(self) -> Path:
        """The cluster's state directory; or over TCP, the one for this host's caches."""
        return self._connection.home.path

    def options(self, **given: Unpack[Given]) -> Self:
        """This client, with other options for the jobs that are submitted through it."""
        view = copy.copy(self)
        view._is_view = True
        view._sender = self._sender.changed(given)
        return view

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Run `fn(*args, **kwargs)` on a worker. Returns at once; see `Job.accepted`."""
        return self._sender.send(self._sender.packer.call(fn, args, kwargs))

    def run(self, command: Sequence[str | os.PathLike[str]]) -> Job[int]:
        """Run a program, without a shell. A status other than 0 raises `CommandFailed`."""
        return self._sender.send(self._sender.packer.command(command))

    def run_array(
        self, command: Sequence[str | os.PathLike[str]], indices: str | Iterable[int]
    ) -> JobArray:
        """Run a program once for each index, which it finds in `MOORAGE_ARRAY_INDEX`.

        `indices` are numbers, or text such as "0-99%8", where at most 8 run at once.
        """
        numbers, throttle = read_indices(indices)
        key = self._sender.options.key
        array = key_digest(self.tenant, key)[:LENGTH] if key else new_id()
        members = (Member(array, index, throttle) for index in numbers)
        return JobArray(
            array, map(self._sender.send, self._sender.packer.commands(command, members))
        )

    def array(self, array_id: str) -> JobArray:
        """An array from any client, by its whole id."""
        return JobArray(array_id, map(self.job, self._members(array_id)))

    def _members(self, array_id: str) -> list[JobInfo]:
        """Of each index, the latest job."""
        array_id = read_text(array_id, "array id").lower()
        infos = [i for i in reversed(self.jobs(tags=[array_tag(array_id)])) if i.array == array_id]
        latest = {info.index: info for info in infos if info.tenant == infos[0].tenant}
        if not latest:
            raise UnknownJob(f"there is no job or array {array_id!r}")
        return sorted(latest.values(), key=lambda info: info.index or 0)

    def session(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Session:
        """Build `cls(*args, **kwargs)` in a runner of its own, where it stays for later calls.

        Returns at once. If it cannot be built, its calls raise the reason.
        """
        submit = self._sender.packer.call(cls, args, kwargs, kind="session")
        return Session(self._sender.send(submit), self._for_steps())

    def kernel(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        specialize: Specialization | None = None,
        headers: Mapping[str, str] | None = None,
        defines: Mapping[str, object] | None = None,
        options: Iterable[str] = (),
        include_dirs: Folders = (),
        keep_initial: Iterable[str] = (),
    ) -> Kernel:
        """A `__global__` function in CUDA C++ text, or in a `Path`. Its needs are scanned."""
        read = read_kernel(
            source,
            name,
            headers=headers,
            defines=defines,
            options=options,
            include_dirs=include_dirs,
        )
        return Kernel(self._sender, self._compiler, read, specialize, keep_initial)

    def arrays(self, session: str | None = None, /, **arrays: Any) -> DeviceArrays:
        """A session that keeps these arrays on a GPU, for launches to take as `session[name]`.

        Given the name or the id of such a session instead, it attaches to that.
        """
        if session is not None:
            if arrays or not isinstance(session, str):
                raise InvalidValue("give arrays by name, as in arrays(x=...), or only a session")
            found = self.attach(session)
            if not isinstance(found, Session):
                raise InvalidValue(f"{session} is a chat, and holds no arrays")
            return DeviceArrays(found._job, self._for_steps(), found.call(layouts).result())
        arrays, options = DeviceArrays.checked(arrays), self._sender.options
        needs = options.needs.replace(gpu=True, cuda=True)
        sender = self._sender.changed({"needs": needs, "name": options.name or "arrays"})
        job = sender.send(sender.packer.call(hold, (arrays,), {}, kind="session"))
        return DeviceArrays(job, self._for_steps(), arrays)

    def chat(
        self,
        model: str | os.PathLike[str],
        *,
        system: str | None = None,
        messages: Messages = (),
        **given: Unpack[ChatOptions],
    ) -> Chat:
        """A conversation with a model on the hub or in a folder, which `messages` may begin.

        Returns at once. If the model cannot be served, its turns raise the reason.
        """
        opening, serving = chat_options.chat(model, system, messages, given)
        submit = self._sender.packer.text(opening, opening.model, serving, "")
        return Chat(self._sender.send(submit), self._for_steps())

    def generate(
        self,
        model: str | os.PathLike[str],
        prompt: str | Iterable[int] | Messages,
        **given: Unpack[GenerateOptions],
    ) -> Turn:
        """Continue text or token ids as they are, or answer messages through the chat template."""
        ask, serving = chat_options.generation(model, prompt, given)
        assert ask.opening
        return send_turn(self._sender, ask, ask.opening.model, serving, "")

    def embed(
        self,
        model: str | os.PathLike[str],
        texts: str | Iterable[str],
        **given: Unpack[EmbedOptions],
    ) -> Job[Embeddings]:
        """A vector for each text, from an outside engine. A text that is too long is refused."""
        ask, serving = chat_options.embedding(model, texts, given)
        assert ask.opening
        return self._sender.send(self._sender.packer.text(ask, ask.opening.model, serving, ""))

    def attach(self, session: str | JobInfo) -> Session | Any:
        """A `Session` or `Chat` from any client: by its name, or its id, or an end of that."""
        info = session if isinstance(session, JobInfo) else self._sender.info(session, True)
        if info.kind == "chat":
            return Chat(self._sender.follow(info), self._for_steps())
        if not info.session:
            raise InvalidValue(f"{info.id} is a {info.kind}, not a session")
        return Session(self._sender.follow(info), self._for_steps())

    def _for_steps(self) -> Sender:
        options = self._sender.options
        return self._sender.using(Options(timeout=options.timeout, retries=options.retries))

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
        packer, key = self._sender.packer, self._sender.options.key
        name, code = pickling.describe(fn)
        label = name, pickling.code_digest(code.encode(), str(chunksize).encode())
        batches.check_sizes(chunksize, buffersize)
        if key:  # Each call is a job, so that any later `map` can find it.
            chunksize, buffersize = 1, buffersize and buffersize * chunksize
        items = Items() if key else None
        pinned, total = None, batches.count_of(iterables)
        each, calls = (
            batches.in_chunks(fn, iterables)
            if chunksize > 1
            else (fn, zip(*iterables, strict=False))
        )

        def submit(chunk: batches.Chunk) -> Job[Any]:
            nonlocal pinned
            pinned = pinned or packer.pin(fn, chunk)
            if chunksize > 1:
                message = packer.call(codec.call_each, (each, chunk), {}, label, pinned=pinned)
            else:
                item = items.name(self._connection.fingerprints.of(chunk[0])) if items else ""
                message = packer.call(fn, chunk[0], {}, pinned=pinned, item=item)
            return self._sender.send(message)

        title = (self._sender.options.name or name) if progress else None
        # Keyed jobs go on: a later run is meant to find their results.
        cancel = (lambda _: None) if key else self._request_cancel
        return batches.start(submit, cancel, calls, total, timeout, chunksize, buffersize, title)

    def put(self, value: object) -> ObjectRef:
        """Store `value` once, for any number of jobs to take as an argument."""
        files = self._connection.files
        files.touch(ref := files.store_file(codec.dumps(value)))
        if not self._connection.endpoint.key:
            files.note_senders(ref, self.tenant, self._connection.user)
        return ObjectRef(ref)

    def job(self, job_id: str | JobInfo) -> Job[Any]:
        """A job from any client and any time: by its id, or a unique start or end of that.

        An unfinished job can also be found by a name that no other one has.
        """
        info = job_id if isinstance(job_id, JobInfo) else self._sender.info(job_id)
        return self._sender.follow(info)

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
        most = _ALL if limit is None else read_count(limit, "limit")
        return Jobs(islice(self._matching(name, tags, state, user, most), most))

    def _matching(
        self,
        name: str | None,
        tags: Iterable[str] | None,
        state: str | Iterable[str] | None,
        user: str | None,
        page: int | None,
    ) -> Iterator[JobInfo]:
        """`page` is about how many will be wanted."""
        states = read_tags(state or (), "state")
        for word in set(states).difference(known := (*JOB_STATES, *FINAL_STATES, UNFETCHED)):
            raise unknown("state", word, known)
        filters = read_text(name or "", "name"), read_tags(tags or ()), states
        return self._list(m.GetJobs(*filters, read_text(user or "", "user"), (page or _ALL) + 1))

    def sessions(self, *, ended: bool = False) -> Sessions:
        """The open sessions, the newest first; with `ended`, all that there have been."""
        states = () if ended else JOB_STATES
        return Sessions(self._list(m.GetJobs(states=states, limit=_ALL, sessions=True)))

    def _list(self, question: m.GetJobs) -> Iterator[JobInfo]:
        while True:
            answer = self._connection.ask(question)
            yield from answer.jobs
            if not answer.before:
                return
            limit = min(2 * question.limit, _ALL)
            question = msgspec.structs.replace(question, limit=limit, before=answer.before)

    def drain(self, where: str, *, wait: bool = False, undo: bool = False) -> Workers:
        """Give a worker, or a host's workers, no new work, and move their sessions and services.

        Returns those workers once the sessions have left; with `wait`, once all jobs have.
        """
        return draining.drain(self._connection, self.workers, self.sessions, where, wait, undo)

    def cancel(self, jobs: Named | Iterable[Named]) -> list[Job[Any]]:
        """Cancel many jobs at once, and wait for their outcomes. Returns those now cancelled."""
        followed = [job if isinstance(job, Job) else self.job(job) for job in several(jobs)]
        self._request_cancel(followed)
        for job in followed:
            self._connection.wait_until(job.done)
        return [job for job in followed if job.cancelled()]

    def erase(
        self,
        jobs: Named | Iterable[Named] = (),
        *,
        tenant: str | None = None,
        user: str | None = None,
        wait: bool = True,
    ) -> m.Erasure:
        """Erase the inputs, results and output of finished jobs, a tenant or a user, for good.

        Returns once the bytes are gone; without `wait`, once the request is in the log.
        """
        found = (self._sender.info(job) if isinstance(job, str) else job for job in several(jobs))
        ids = list(dict.fromkeys(job.id for job in found))
        tenant = "" if tenant is None else read_tenant(tenant)
        return erasing.erase(self._connection, ids, tenant, read_text(user or "", "user"), wait)

    def _request_cancel(self, jobs: list[Job[Any]], spare_started: bool = False) -> None:
        # The last go first, so that none of them starts in the place of an earlier one.
        if unfinished := sorted((job.id for job in jobs if not job.done()), reverse=True):
            with contextlib.suppress(ClientClosed):
                self._connection.post(self._connection.protocol.cancel, unfinished, spare_started)

    def explain(self, needs: Needs | str | None = None) -> Explanation:
        """A dry run: which workers could run a job with these needs, and why others could not."""
        wanted = self._sender.options.needs if needs is None else read_needs(needs)
        wanted = sized(wanted, self._connection)
        explanation = self._connection.ask(m.GetExplanation(needs=wanted)).explanation
        assert explanation
        return explanation

    def workers(self, *, absent: bool = False) -> Workers:
        """With `absent`, also those that have been away for longer than their lease."""
        return Workers(self._connection.ask(m.GetWorkers(absent)).workers)

    def retire(self, which: str) -> Workers:
        """Stop waiting for the absent workers with this name, host or model of device.

        Work that no other worker could run is refused.
        """
        return draining.retire(
            self._connection, self.workers(absent=True), read_text(which, "which")
        )

    def pools(self) -> Pools:
        """Where the cluster gets further workers, with the nodes that each pool has now."""
        return Pools(self._connection.ask(m.GetPools()).pools)

    def tenants(self) -> Tenants:
        """Each one's weight and quotas, and what it holds."""
        return Tenants(self._connection.ask(m.GetTenants()).tenants)

    def set_tenant(self, name: str, /, **terms: object) -> Tenants:
        """Change a tenant's `weight`, or its quotas.

        Those are `gpus`, `memory`, `queued`, `priority`, `max_time` and `storage`. The terms of
        suspension are `time_slice` and `suspend_idle`. None lifts one. Without terms, the tenant
        has those of "*", as all others do.
        """
        tenant, known = read_tenant(name), {t.name: t.allowance for t in self.tenants()}
        before = known.get(tenant) or known.get(OTHERS) or Allowance()
        after = read_allowance(terms, tenant, before) if terms else None
        self._connection.tell(m.SetAllowance(tenant, after))
        return self.tenants()

    @property
    def keys(self) -> Keys:
        """Who may connect over TCP. For an admin, or the state directory's owner."""
        return Keys(self._connection)

    @property
    def secrets(self) -> Secrets:
        """Those of this client's tenant."""
        return Secrets(self._connection, self.tenant)

    def top(self) -> ActiveJobs:
        """What each running attempt uses. Those that hold a GPU come first, the idlest on top."""
        rows = self._connection.ask(m.GetActivity()).active
        return ActiveJobs(sorted(rows, key=lambda r: (not r.holds_gpu, -r.activity.idle_seconds)))

    def status(self) -> Status:
        status = self._connection.ask(m.GetStatus()).status
        assert status
        return status

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any Executor: no new jobs, and the client closes once its jobs have finished.

        `cancel_futures` cancels those that have not started.
        """
        lifetime = self._lifetime
        lifetime.accepting = False

        def cancel_waiting() -> list[Job[Any]]:
            self._request_cancel(jobs := lifetime.unfinished(), spare_started=True)
            return jobs

        def close(jobs: list[Job[Any]]) -> None:
            # A job that seemed to have started may yet be handed back by its worker.
            while jobs and not self._connection.failure:
                self._connection.wait_until(jobs[0].done, 0.2)
                jobs = cancel_waiting()
            lifetime.close(results=True)

        jobs = cancel_waiting() if cancel_futures else []
        close(jobs) if wait else threading.Thread(target=close, args=(jobs,), daemon=True).start()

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
        where = ", ".join(self._connection.endpoint.addresses) or self.dir
        return f"<Client of {where}{' (closed)' if self._connection.failure else ''}>"

    def _repr_html_(self) -> str:
        table = ""
        with contextlib.suppress(Error, TimeoutError):
            table = Workers(self._connection.ask(m.GetWorkers(), timeout=1).workers)._repr_html_()
        return f"<b>{html.escape(repr(self)[1:-1])}</b>{table}"
