"""Which large inputs the workers have in their caches, and which they are told to fetch."""

from bisect import bisect_left, insort

from moorage.core.state.buckets import Queue
from moorage.core.state.records import Inconsistent, Job, Prefetch, State
from moorage.core.state.worker_index import Entry, Load
from moorage_protocol import limits
from moorage_protocol.model.events import CacheChanged

PASSES = 2
"""For each order that it has, a worker may pass an older job so often."""


class Caches:
    def __init__(self, state: State, queue: Queue) -> None:
        self._state, self._queue = state, queue
        self.holders: dict[str, list[str]] = {}
        """By the name of an input: the workers that have it, sorted."""
        self.fetching: dict[str, list[Job]] = {}
        """By worker: the queued jobs that it fetches for, the oldest order first."""
        self.open: dict[str, list[Entry]] = {}
        """By class: those that may be told to fetch for more jobs, with the fewest first."""
        self._listed: dict[str, tuple[str, Entry]] = {}
        self.due: set[str] = set()
        """The workers that may have become able to fetch for another job since the fact."""
        self.changed: set[str] = set()
        """Those among them whose orders have changed."""
        for job, prefetch in state.prefetches.items():
            self.fetching.setdefault(prefetch.worker, []).append(state.jobs[job])
        for name, worker in state.workers.items():
            if worker.cached is not None:
                for each in worker.cached:
                    insort(self.holders.setdefault(each, []), name)
                self._list(name)

    def _list(self, name: str) -> None:
        if listed := self._listed.pop(name, None):
            entries = self.open[listed[0]]
            del entries[bisect_left(entries, listed[1])]
            if not entries:
                del self.open[listed[0]]
        worker, count = self._state.workers[name], len(self.fetching.get(name, ()))
        if worker.cached is not None and worker.takes_work and count < limits.PREFETCHES:
            self._listed[name] = worker.offer.report, (count, name)
            insort(self.open.setdefault(worker.offer.report, []), (count, name))

    def _drop_holder(self, input_name: str, name: str) -> None:
        holders = self.holders[input_name]
        del holders[bisect_left(holders, name)]
        if not holders:
            del self.holders[input_name]

    def change(self, event: CacheChanged) -> None:
        """What a worker reports beyond the limit is left out."""
        worker = self._state.workers[event.worker]
        if worker.cached is None:
            worker.cached = {}
            self._list(event.worker)
            self.due.add(event.worker)
        for each in event.removed:
            if worker.cached.pop(each, None) is not None:
                self._drop_holder(each, event.worker)
        for each, size in event.added:
            if each not in worker.cached:
                if len(worker.cached) >= limits.CACHED_NAMES:
                    continue
                insort(self.holders.setdefault(each, []), event.worker)
            worker.cached[each] = size

    def review(self, load: Load) -> None:
        """After a change to a worker that has a cache."""
        if load.worker.phase != "present":
            self.forget(load.name)
            return
        if not load.worker.takes_work:
            self._withdraw(load.name)
        self._list(load.name)
        self.due.add(load.name)

    def forget(self, name: str) -> None:
        """A worker that comes back reports its cache anew, and has dropped its orders."""
        worker = self._state.workers[name]
        for each in worker.cached or ():
            self._drop_holder(each, name)
        worker.cached = None
        self._withdraw(name)
        self._list(name)

    def _withdraw(self, name: str) -> None:
        for job in list(self.fetching.get(name, ())):
            self.end_order(job)
            self._queue.list_for_prefetch(job)

    def order(self, job: Job, name: str) -> None:
        state = self._state
        is_waiting = job.phase == "queued" and job.has_large_inputs
        if not is_waiting or job.work.id in state.prefetches or name not in self._listed:
            raise Inconsistent(f"{name} cannot be told to fetch for job {job.work.id}")
        self._queue.unlist_for_prefetch(job, self._queue.buckets[job.seq])
        state.prefetches[job.work.id] = Prefetch(name, state.seq)
        self.fetching.setdefault(name, []).append(job)
        self._orders_changed(name)

    def end_order(self, job: Job) -> None:
        if prefetch := self._state.prefetches.pop(job.work.id, None):
            name = prefetch.worker
            if others := [other for other in self.fetching.pop(name) if other is not job]:
                self.fetching[name] = others
            self._orders_changed(name)

    def _orders_changed(self, name: str) -> None:
        self._list(name)
        self.due.add(name)
        self.changed.add(name)
