"""Bringing files into the cache: for attempts, and when those have theirs, for queued jobs."""

import functools
import logging
import weakref
from collections.abc import Callable

import trio

from moorage_protocol.errors import Error
from moorage_protocol.model.work import Ref
from moorage_protocol.transport.transfer_client import Check
from moorage_protocol.wire import messages as m
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.transfer.cache import PayloadCache
from moorage_workers.worker.transfer.transport import TcpTransport

log = logging.getLogger("moorage")

_AT_ONCE = 4


class Unwanted(Error):
    pass


class Fetcher:
    def __init__(self, worker: WorkerContext, transport: TcpTransport, cache: PayloadCache) -> None:
        self._worker, self._transport, self._cache = worker, transport, cache
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()
        self._threads = trio.CapacityLimiter(_AT_ONCE)
        self._for_attempts = 0
        self._queued: dict[tuple[str, Ref], m.QueuedInputs] = {}
        """What it was told to prefetch, by job and file, in order."""
        self._names: dict[tuple[str, Ref], str] = {}
        self._tried: set[tuple[str, Ref]] = set()
        self.wanted: set[str] = set()
        """The digests of those."""
        self.under_way: set[Ref] = set()
        self.is_needed: Callable[[Ref, str], bool] = lambda *_: False
        """Whether an attempt of this tenant waits for the file. Any thread may ask."""
        self._is_prefetching = False

    async def _bring(self, job: str, tenant: str, ref: Ref, check: Check, is_early: bool) -> None:
        cache, files = self._cache, self._worker.files
        async with self._locks.setdefault(ref.digest, trio.Lock()):
            if cache.serves(ref, tenant):
                return
            check()
            if not is_early:
                cache.make_room(0 if ref.digest in cache else ref.size, self.wanted)
            elif not cache.make_spare_room(ref.size, self.wanted):
                return
            if not cache.take_from_sibling(ref, tenant):
                cache.arriving += ref.size
                self.under_way.add(ref)
                cache.hold([ref])
                try:
                    get = functools.partial(self._transport.fetch, job, ref, files, check)
                    await trio.to_thread.run_sync(get, limiter=self._threads)
                finally:
                    cache.arriving -= ref.size
                    self.under_way.remove(ref)
                    cache.release([ref])
            cache.add(ref, tenant)

    async def fetch(self, job: str, tenant: str, refs: list[Ref], check: Check) -> None:
        """For an attempt, which holds these files. Raises at the first that cannot be had."""
        self._for_attempts += 1
        try:
            for ref in refs:
                await self._bring(job, tenant, ref, check, is_early=False)
        finally:
            self._for_attempts -= 1
            self._go_on()

    def prefetch(self, order: m.Prefetch) -> None:
        self._queued = {(each.job, ref): each for each in order.jobs for ref in each.files}
        self._names = {
            (each.job, ref): name
            for each in order.jobs
            for ref, name in zip(each.files, each.names, strict=True)
        }
        self._tried.clear()  # What had no room may have it now.
        self.wanted = {ref.digest for _, ref in self._queued}
        self._go_on()

    def _go_on(self) -> None:
        if not self._is_prefetching and len(self._tried) < len(self._queued):
            self._is_prefetching = True
            self._worker.children.nursery.start_soon(self._prefetch_all)

    async def _prefetch_all(self) -> None:
        """One file at a time, and none while an attempt waits, which needs the network more."""
        while untried := [key for key in self._queued if key not in self._tried]:
            for key in untried:
                if self._for_attempts:
                    self._is_prefetching = False
                    return
                if queued := self._queued.get(key):
                    self._tried.add(key)
                    await self._prefetch_one(queued, key[1])
        self._is_prefetching = False

    async def _prefetch_one(self, queued: m.QueuedInputs, ref: Ref) -> None:
        job, tenant, name = queued.job, queued.tenant, self._names[queued.job, ref]

        def check() -> None:
            if (job, ref) not in self._queued and not self.is_needed(ref, tenant):
                raise Unwanted

        try:
            await self._bring(job, tenant, ref, check, is_early=True)
        except Error as error:  # If the job comes here, its attempt tries again.
            log.debug("job %s: nothing was prefetched: %s", job, error)
        if self._cache.serves(ref, tenant):
            if name and ref != queued.input and (job, ref) in self._queued:
                self._cache.keep(ref)
            self._cache.name(ref, name)
            self._worker.link.cached(self._cache.latest())
        self._worker.children.poller.wake()
