"""The SDK for trio and asyncio programs. Whatever waits or touches the disk is a coroutine.

    async with moorage.aio.local() as client:
        job = await client.submit(pow, 2, 10)
        print(await job.result())

Cancelling a task that waits for a job leaves the job running; `job.cancel()` stops it.
"""

import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

import sniffio

from moorage.client import client as blocking_client
from moorage.client import connecting
from moorage.client.chat import chat as blocking_chat
from moorage.client.chat.chat_options import SamplingOptions
from moorage.client.chat.messages import Messages
from moorage.client.jobs import job as blocking_job
from moorage.client.jobs import launch as blocking_launch
from moorage.client.jobs import turn as blocking_turn
from moorage.client.jobs.options import Given, several
from moorage.client.kernels import device_arrays
from moorage.client.kernels import kernel as blocking_kernel
from moorage.client.sessions import session as blocking_session
from moorage.client.sessions.base import Handle
from moorage_protocol.chats import Embeddings, Reply
from moorage_protocol.codec import Pointer
from moorage_protocol.model.views import Explanation, JobInfo, PoolInfo, TenantInfo, WorkerInfo
from moorage_protocol.nvrtc.results import Scan
from moorage_protocol.wire.messages import Erasure

_P = ParamSpec("_P")
T = TypeVar("T")
H = TypeVar("H", bound=Handle)
_END: Any = object()


async def _in_thread(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    bound = functools.partial(call, *args, **kwargs)
    if sniffio.current_async_library() == "trio":
        import trio

        return await trio.to_thread.run_sync(bound, abandon_on_cancel=True)
    import asyncio

    return await asyncio.to_thread(bound)


def _threaded(
    method: Callable[Concatenate[Any, _P], T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, T]]:
    """A method of `self.blocking`, as a coroutine with the same signature."""

    @functools.wraps(method, assigned=("__name__", "__qualname__"))
    async def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> T:
        bound: Callable[_P, T] = getattr(self.blocking, method.__name__)
        return await _in_thread(bound, *args, **kwargs)

    return call


async def _completion(future: Future[Any], timeout: float | None) -> None:
    """Wait without taking a thread, so that any number of tasks can."""

    def on_done(schedule: Callable[[Callable[[], None]], object], wake: Callable[[], None]) -> None:
        def call(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The event loop has ended.
                schedule(wake)

        Future.add_done_callback(future, call)

    if sniffio.current_async_library() == "trio":
        import trio

        done = trio.Event()
        on_done(trio.lowlevel.current_trio_token().run_sync_soon, done.set)
        with trio.move_on_after(float("inf") if timeout is None else max(timeout, 0)):
            await done.wait()
    else:
        import asyncio

        event = asyncio.Event()
        on_done(asyncio.get_running_loop().call_soon_threadsafe, event.set)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(event.wait(), timeout)
    if not future.done():
        raise TimeoutError


def _left(timeout: float | None, began: float) -> float | None:
    return timeout and timeout - (time.monotonic() - began)


async def _iterate(items: Iterator[T]) -> AsyncIterator[T]:
    while (item := await _in_thread(next, items, _END)) is not _END:
        yield item


class Job(Pointer, Generic[T]):
    """See `moorage.Job`, which `blocking` is."""

    def __init__(self, job: blocking_job.Job[T]) -> None:
        self.blocking, self.id, self.name = job, job.id, job.name
        self.done, self.cancelled = job.done, job.cancelled

    def target(self) -> str:
        return self.id

    async def result(self, timeout: float | None = None) -> T:
        # Not raised in a thread: asyncio rewrites some exceptions on their way out of one.
        if (failure := await self.exception(timeout)) is not None:
            raise failure
        return self.blocking.result()

    async def exception(self, timeout: float | None = None) -> BaseException | None:
        began = time.monotonic()
        await _completion(self.blocking, timeout)
        if not self.cancelled():  # Unpickling may take long.
            return await _in_thread(self.blocking.exception, _left(timeout, began))
        return self.blocking.exception()

    async def logs(self) -> str:
        return await _in_thread(lambda: self.blocking.logs())

    def follow(self) -> AsyncIterator[str]:
        """Its output, piece by piece, until it ends."""
        return _iterate(self.blocking.logs(follow=True))

    def __repr__(self) -> str:
        return repr(self.blocking)

    def stream(self) -> AsyncIterator[Any]:
        return _iterate(self.blocking.stream())

    async def rerun(self, *, needs: object = None) -> "Job[T]":
        return Job(await _in_thread(self.blocking.rerun, needs=needs))

    download = _threaded(blocking_job.Job.download)
    reproduce = _threaded(blocking_job.Job.reproduce)
    receipt = _threaded(blocking_job.Job.receipt)
    update = _threaded(blocking_job.Job.update)
    suspend = _threaded(blocking_job.Job.suspend)
    resume = _threaded(blocking_job.Job.resume)
    accepted = _threaded(blocking_job.Job.accepted)
    cancel = _threaded(blocking_job.Job.cancel)
    info = _threaded(blocking_job.Job.info)
    explain = _threaded(blocking_job.Job.explain)


class Turn(Job[Reply]):
    """See `moorage.Turn`, which `blocking` is."""

    blocking: blocking_turn.Turn

    def stream(self) -> AsyncIterator[str]:
        return _iterate(self.blocking.stream())


class _Handle(Generic[H]):
    def __init__(self, session: H) -> None:
        self.blocking, self.id, self.name = session, session.id, session.name

    def options(self, **given: Any) -> Self:
        return type(self)(self.blocking.options(**given))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
        else:
            self.blocking.__exit__(kind)

    info = _threaded(Handle.info)
    explain = _threaded(Handle.explain)
    close = _threaded(Handle.close)
    cancel = _threaded(Handle.cancel)


class Session(_Handle[blocking_session.Session]):
    """See `moorage.Session`, which `blocking` is. Use it with `async with`."""

    async def call(
        self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Job[Any]:
        return Job(await _in_thread(self.blocking.call, method, *args, **kwargs))

    logs = _threaded(blocking_session.Session.logs)
    resume = _threaded(blocking_session.Session.resume)
    park = _threaded(blocking_session.Session.park)


class Chat(_Handle[blocking_chat.Chat]):
    """See `moorage.Chat`, which `blocking` is. Use it with `async with`."""

    async def say(self, message: str | Messages, /, **given: Unpack[SamplingOptions]) -> Turn:
        return Turn(await _in_thread(self.blocking.say, message, **given))

    model = _threaded(blocking_chat.Chat.model)
    messages = _threaded(blocking_chat.Chat.messages)


class Launch(Job[tuple[Any, ...]]):
    """See `moorage.Launch`, which `blocking` is."""

    blocking: blocking_launch.Launch

    async def device_time(self) -> float:
        await self.exception()
        return self.blocking.device_time()

    async def origin(self) -> str:
        await self.exception()
        return self.blocking.origin()


class Kernel:
    """See `moorage.Kernel`, which `blocking` is."""

    def __init__(self, kernel: blocking_kernel.Kernel) -> None:
        self.blocking, self.name = kernel, kernel.name

    def options(self, **given: Unpack[Given]) -> "Kernel":
        return Kernel(self.blocking.options(**given))

    async def launch(self, *args: Any, **how: Any) -> Launch:
        return Launch(await _in_thread(self.blocking.launch, *args, **how))

    async def explain(self, *args: Any, **how: Any) -> Explanation:
        return await _in_thread(self.blocking.explain, *args, **how)

    async def scan(self, *args: Any, **how: Any) -> Scan:
        return await _in_thread(self.blocking.scan, *args, **how)


class DeviceArrays(Session):
    """See `moorage.DeviceArrays`, which `blocking` is."""

    blocking: device_arrays.DeviceArrays

    def __getitem__(self, name: str) -> device_arrays.DeviceArray:
        return self.blocking[name]

    async def put(self, **arrays: Any) -> Job[None]:
        return Job(await _in_thread(self.blocking.put, **arrays))

    async def get(self, name: str) -> Job[Any]:
        return Job(await _in_thread(self.blocking.get, name))


_Jobs = Job[Any] | JobInfo | str | Iterable[Job[Any] | JobInfo | str]


def _wrapped(job: blocking_job.Job[Any]) -> Job[Any]:
    if isinstance(job, blocking_launch.Launch):
        return Launch(job)
    return Turn(job) if isinstance(job, blocking_turn.Turn) else Job(job)


def _unwrapped(jobs: _Jobs) -> list[Any]:
    return [job.blocking if isinstance(job, Job) else job for job in several(jobs)]


class JobArray(list[Job[Any]]):
    """See `moorage.JobArray`."""

    def __init__(self, id: str, jobs: Iterable[blocking_job.Job[Any]]) -> None:
        super().__init__(map(Job, jobs))
        self.id = id


class Client:
    """See `moorage.Client`, which `blocking` is."""

    def __init__(self, client: blocking_client.Client) -> None:
        self.blocking, self.dir = client, client.dir

    def options(self, **given: Unpack[Given]) -> "Client":
        return Client(self.blocking.options(**given))

    async def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Job[T]:
        return Job(await _in_thread(self.blocking.submit, fn, *args, **kwargs))

    async def run(self, command: Sequence[str | os.PathLike[str]]) -> Job[int]:
        return Job(await _in_thread(self.blocking.run, command))

    async def run_array(
        self, command: Sequence[str | os.PathLike[str]], indices: str | Iterable[int]
    ) -> JobArray:
        array = await _in_thread(self.blocking.run_array, command, indices)
        return JobArray(array.id, array)

    async def array(self, array_id: str) -> JobArray:
        return JobArray(array_id, await _in_thread(self.blocking.array, array_id))

    async def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], **how: Any
    ) -> AsyncIterator[T]:
        async for value in _iterate(await _in_thread(self.blocking.map, fn, *iterables, **how)):
            yield value

    async def session(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Session:
        return Session(await _in_thread(self.blocking.session, cls, *args, **kwargs))

    async def kernel(self, source: str | os.PathLike[str], name: str, **how: Any) -> Kernel:
        return Kernel(await _in_thread(self.blocking.kernel, source, name, **how))

    async def arrays(self, session: str | None = None, /, **arrays: Any) -> DeviceArrays:
        return DeviceArrays(await _in_thread(self.blocking.arrays, session, **arrays))

    async def chat(self, model: str | os.PathLike[str], **given: Any) -> Chat:
        return Chat(await _in_thread(self.blocking.chat, model, **given))

    async def generate(
        self, model: str | os.PathLike[str], prompt: str | Iterable[int] | Messages, **given: Any
    ) -> Turn:
        return Turn(await _in_thread(self.blocking.generate, model, prompt, **given))

    async def embed(
        self, model: str | os.PathLike[str], texts: str | Iterable[str], **given: Any
    ) -> Job[Embeddings]:
        return Job(await _in_thread(self.blocking.embed, model, texts, **given))

    async def attach(self, session: str | JobInfo) -> Session | Any:
        found = await _in_thread(self.blocking.attach, session)
        return Chat(found) if isinstance(found, blocking_chat.Chat) else Session(found)

    async def sessions(self, *, ended: bool = False) -> list[JobInfo]:
        return await _in_thread(self.blocking.sessions, ended=ended)

    async def drain(
        self, where: str, *, wait: bool = False, undo: bool = False
    ) -> list[WorkerInfo]:
        return await _in_thread(self.blocking.drain, where, wait=wait, undo=undo)

    async def job(self, job_id: str) -> Job[Any]:
        return _wrapped(await _in_thread(self.blocking.job, job_id))

    async def jobs(self, **filters: Any) -> list[JobInfo]:
        return await _in_thread(self.blocking.jobs, **filters)

    async def cancel(self, jobs: _Jobs) -> list[Job[Any]]:
        return [Job(job) for job in await _in_thread(self.blocking.cancel, _unwrapped(jobs))]

    async def erase(
        self,
        jobs: _Jobs = (),
        *,
        tenant: str | None = None,
        user: str | None = None,
        wait: bool = True,
    ) -> Erasure:
        named = _unwrapped(jobs)
        return await _in_thread(self.blocking.erase, named, tenant=tenant, user=user, wait=wait)

    async def workers(self, *, absent: bool = False) -> list[WorkerInfo]:
        return await _in_thread(self.blocking.workers, absent=absent)

    async def retire(self, which: str) -> list[WorkerInfo]:
        return await _in_thread(self.blocking.retire, which)

    async def pools(self) -> list[PoolInfo]:
        return await _in_thread(self.blocking.pools)

    async def tenants(self) -> list[TenantInfo]:
        return await _in_thread(self.blocking.tenants)

    async def set_tenant(self, name: str, /, **terms: object) -> list[TenantInfo]:
        return await _in_thread(self.blocking.set_tenant, name, **terms)

    put = _threaded(blocking_client.Client.put)
    explain = _threaded(blocking_client.Client.explain)
    status = _threaded(blocking_client.Client.status)
    top = _threaded(blocking_client.Client.top)


def _abandon(starting: Future[blocking_client.Client]) -> None:
    if starting.exception() is None:
        starting.result().__exit__(BaseException)


@contextlib.asynccontextmanager
async def _opened(start: Callable[[], blocking_client.Client]) -> AsyncIterator[Client]:
    pool = ThreadPoolExecutor(1)
    starting = pool.submit(start)
    pool.shutdown(wait=False)
    try:
        await _completion(starting, None)
        client = starting.result()
        try:
            yield Client(client)
        except Exception as error:
            await _in_thread(client.__exit__, type(error))
            raise
        await _in_thread(client.close)
    finally:
        # After a cancellation nothing more can be awaited, and the start may still be under way.
        starting.add_done_callback(_abandon)


def connect(*args: Any, **kwargs: Any) -> contextlib.AbstractAsyncContextManager[Client]:
    """As `moorage.connect`, for `async with`."""
    return _opened(functools.partial(connecting.connect, *args, **kwargs))


def local(*args: Any, **kwargs: Any) -> contextlib.AbstractAsyncContextManager[Client]:
    """As `moorage.local`, for `async with`."""
    return _opened(functools.partial(connecting.local, *args, **kwargs))
