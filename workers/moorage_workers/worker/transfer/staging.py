"""For a worker with a payload folder of its own: orders wait for their files, and reports too."""

import contextlib
import functools
import logging
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import trio
from msgspec.structs import replace

from moorage_protocol import limits
from moorage_protocol.errors import Error
from moorage_protocol.model import input_names
from moorage_protocol.model.work import RETURNED, Ref, Work
from moorage_protocol.payloads.payload_store import is_file
from moorage_protocol.wire import messages as m
from moorage_workers.worker.attempt import only_holds
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.coordinator_link import Notice
from moorage_workers.worker.machine import Order, Series
from moorage_workers.worker.transfer.cache import (
    KEEP_SECONDS,
    PayloadCache,
    default_limit,
    drop_orphans,
)
from moorage_workers.worker.transfer.fetching import Fetcher, Unwanted
from moorage_workers.worker.transfer.transport import TcpTransport

log = logging.getLogger("moorage")

_AT_ONCE = 4
_KEEP_CODE = _KEEP_UNCLAIMED = KEEP_SECONDS


@dataclass(eq=False)
class _Fetch:
    dispatch: m.Dispatch
    unwanted: threading.Event = field(default_factory=threading.Event)
    is_over: bool = False
    problem: str = ""


def _files_of(dispatch: m.Dispatch) -> list[Ref]:
    """The order leaves out what the store has lost. The worker itself would open its input and
    code regardless, and must not come upon another tenant's copy.
    """
    work, files = dispatch.work, [*dispatch.files]
    if not dispatch.problem:
        own = work.input if is_file(work.input) and not dispatch.text else None, work.snapshot
        files += [ref for ref in own if ref and ref not in files]
    return files


def _starts(waiting: Order | _Fetch, ticket: int) -> bool:
    order = waiting.dispatch if isinstance(waiting, _Fetch) else waiting
    return isinstance(order, m.Dispatch) and order.ticket == ticket


def _abandon(waiting: Order | _Fetch) -> Order:
    if not isinstance(waiting, _Fetch):
        return waiting
    waiting.unwanted.set()
    return waiting.dispatch


class TransferStaging:
    def __init__(
        self,
        worker: WorkerContext,
        transport: TcpTransport,
        deliver: Callable[[Order | Series], None],
    ) -> None:
        self._worker, self._transport, self._deliver = worker, transport, deliver
        self._sequences: dict[int, deque[Order | _Fetch]] = {}
        """Orders that wait, by ticket. A session's calls are in its sequence, in order."""
        self._works: dict[int, Work] = {}
        """This and the next are by ticket, until the coordinator has the attempt's ending."""
        self._named: dict[int, list[Ref]] = {}
        self._code: dict[Ref, set[Path]] = {}
        """Where the snapshots are unpacked that have been used since the last tidying."""
        plan, files = worker.plan, worker.files
        limit = plan.input_cache_limit or default_limit(files.folder, plan.on_host)
        self._cache = PayloadCache(files, limit)
        self._fetcher = Fetcher(worker, transport, self._cache)
        self._fetcher.is_needed = self._is_needed
        self._fetches: set[_Fetch] = set()
        self._sending = trio.CapacityLimiter(_AT_ONCE)
        self._closed = threading.Event()
        self._code_at = 0.0
        self.uploads = 0
        worker.link.upload = self._upload
        worker.link.cached({})

    def prefetch(self, order: m.Prefetch) -> None:
        self._let_go()
        self._fetcher.prefetch(order)

    def _is_needed(self, ref: Ref, tenant: str) -> bool:
        waiting = (each.dispatch for each in [*self._fetches] if not each.unwanted.is_set())
        is_named = any(each.work.tenant == tenant and ref in each.files for each in waiting)
        return is_named and not self._closed.is_set()

    def take(self, order: Order | Series) -> None:
        if isinstance(order, Series):
            self._take_series(order)
            return
        if isinstance(order, m.Dispatch):
            self._take_dispatch(order)
            return
        sequence = next((key for key in self._sequences if self._holds(key, order.ticket)), None)
        if sequence is not None and isinstance(order, m.Stop) and sequence == order.ticket:
            self._hand_back(sequence)
        elif sequence is not None and isinstance(order, m.Stop):
            self._withdraw(sequence, order.ticket)
        elif not isinstance(order, m.Stop) and order.ticket in self._sequences:
            self._sequences[order.ticket].append(order)
        else:
            self._deliver(order)
            if order.ticket in self._sequences:  # Its session has stopped.
                self._hand_back(order.ticket)

    def _holds(self, sequence: int, ticket: int) -> bool:
        return any(_starts(each, ticket) for each in self._sequences[sequence])

    def _withdraw(self, sequence: int, ticket: int) -> None:
        """In the sequence, the order to stop a call could wait for a later fetch meanwhile."""
        waiting = self._sequences[sequence]
        waiting.remove(call := next(each for each in waiting if _starts(each, ticket)))
        _abandon(call)
        self._worker.link.ended(ticket, RETURNED, sequence=sequence)
        self._release(sequence)

    def _take_series(self, series: Series) -> None:
        last = series.dispatches[-1]
        if last.within in self._sequences or self._lacking(last):
            for dispatch in series.dispatches:
                self._take_dispatch(dispatch)
        else:
            self._works.update({each.ticket: each.work for each in series.dispatches})
            self._note_files(last)
            self._deliver(series)

    def _lacking(self, dispatch: m.Dispatch) -> list[Ref]:
        tenant = dispatch.work.tenant
        return [ref for ref in _files_of(dispatch) if not self._cache.serves(ref, tenant)]

    def _hold(self, ticket: int, refs: list[Ref]) -> None:
        self._named.setdefault(ticket, []).extend(refs)
        self._cache.hold(refs)

    def _note_files(self, dispatch: m.Dispatch) -> None:
        if files := _files_of(dispatch):
            work = dispatch.work
            self._hold(dispatch.ticket, files)
            if work.snapshot:
                folder = self._worker.sandboxes.home_of(work.tenant).code
                self._code.setdefault(work.snapshot, set()).add(folder)
            for ref in files:
                is_state = dispatch.restore and ref != work.snapshot and ref not in work.uses
                if not (is_state or ref == work.input):
                    self._cache.keep(ref)

    def _report_inputs(self, dispatch: m.Dispatch) -> None:
        """Its own input is left out: that goes with the attempt."""
        work = dispatch.work
        large = [ref for ref in dispatch.files if ref.size >= limits.LARGE_INPUT]
        if large := [ref for ref in large if ref != work.input and ref != work.snapshot]:
            results = ((each.job, each.result) for each in dispatch.dependencies if each.result)
            names = input_names.by_digest(work, results, dispatch.inputs)
            for ref in large:
                if self._cache.serves(ref, work.tenant):
                    self._cache.name(ref, names.get(ref.digest, ""))
            self._worker.link.cached(self._cache.latest())

    def _take_dispatch(self, dispatch: m.Dispatch) -> None:
        sequence = dispatch.within or dispatch.ticket
        self._works[dispatch.ticket] = dispatch.work
        if only_holds(dispatch):
            self._deliver(dispatch)
            return
        self._note_files(dispatch)
        if lacking := self._lacking(dispatch):
            self._let_go()
            self._sequences.setdefault(sequence, deque()).append(fetch := _Fetch(dispatch))
            self._fetches.add(fetch)
            self._worker.children.nursery.start_soon(self._fetch, sequence, fetch, lacking)
            return
        self._report_inputs(dispatch)
        if sequence in self._sequences:
            self._sequences[sequence].append(dispatch)
        else:
            self._deliver(dispatch)

    async def _fetch(self, sequence: int, fetch: _Fetch, refs: list[Ref]) -> None:
        def check() -> None:
            if fetch.unwanted.is_set() or self._closed.is_set():
                raise Unwanted

        dispatch = fetch.dispatch
        try:
            await self._fetcher.fetch(dispatch.work.id, dispatch.work.tenant, refs, check)
        except Error as error:
            fetch.problem = str(error)
        fetch.is_over = True
        self._fetches.remove(fetch)
        self._report_inputs(dispatch)
        self._release(sequence)
        self._worker.children.poller.wake()

    def _with_own_files(self, order: Order) -> Order:
        """For one whose files have not all arrived. The folder may have them for another tenant."""
        if not isinstance(order, m.Dispatch):
            return order
        lacking = self._lacking(order)
        return replace(order, files=tuple(ref for ref in order.files if ref not in lacking))

    def _release(self, sequence: int) -> None:
        waiting = self._sequences.get(sequence, deque())
        while waiting and not (isinstance(first := waiting[0], _Fetch) and not first.is_over):
            waiting.popleft()
            if not isinstance(first, _Fetch):
                self._deliver(first)
            elif first.problem and not first.dispatch.within:
                self._worker.link.ended(sequence, *self._worker.unstartable(first.problem))
            elif first.problem:  # A call fails in its turn, when its runner is refused the file.
                log.warning("job %s: %s", first.dispatch.work.id, first.problem)
                self._deliver(self._with_own_files(first.dispatch))
            else:
                self._deliver(first.dispatch)
        if not waiting:
            self._sequences.pop(sequence, None)

    def _hand_back(self, sequence: int) -> None:
        """Calls go to their session, which is ending, and which returns them after it has.

        Any sooner, and the coordinator would stop the session and discard its checkpoint.
        """
        for order in map(_abandon, self._sequences.pop(sequence)):
            if isinstance(order, m.Dispatch) and not order.within:
                self._worker.link.ended(order.ticket, RETURNED)
            else:
                self._deliver(self._with_own_files(order))

    def hand_back_all(self) -> None:
        self._fetcher.prefetch(m.Prefetch())
        for sequence in list(self._sequences):
            self._hand_back(sequence)

    def _upload(self, notice: Notice, refs: list[Ref]) -> None:
        ticket, cache = notice.ticket, self._cache
        # A job can put anything into its runner's report.
        self._hold(ticket, valid := [ref for ref in refs if ref.digest.isalnum()])
        if work := self._works.get(ticket):
            for ref in valid:
                if ref.digest not in cache and self._worker.files.has(ref):
                    cache.add(ref, work.tenant)
            if isinstance(notice, m.Ended) and not work.traits.is_inference:
                self._keep_results(work, notice)
        self.uploads += 1
        self._worker.children.nursery.start_soon(self._send, ticket, refs)

    def _keep_results(self, work: Work, ended: m.Ended) -> None:
        """They are reported before the ending, which may let its dependents start."""
        ending, tenant = ended.ending, work.tenant
        result = ending.payload if ending.status == "succeeded" and not ended.data else None
        for ref, name in (
            (result, input_names.of_result(tenant, work.id)),
            (ending.outputs, input_names.of_outputs(tenant, work.id)),
        ):
            if ref and self._cache.serves(ref, tenant):
                self._cache.keep(ref)
                self._cache.name(ref, name)
        self._worker.link.cached(self._cache.latest())

    async def _send(self, ticket: int, refs: list[Ref]) -> None:
        def check() -> None:
            if self._closed.is_set():
                raise Unwanted

        is_background = self._worker.link.is_background_checkpoint(refs)
        try:
            for ref in refs:
                send = functools.partial(self._transport.send, ref, self._worker.files, check)
                await trio.to_thread.run_sync(send, limiter=self._sending)
        except Unwanted:
            return
        except Error as error:
            log.warning("cannot send a payload: %s", error)
            self._worker.link.disown(ticket, refs)
        if is_background:  # A session makes many, and its runner waits for these to go.
            named = self._named.get(ticket, [])
            self._cache.release(sent := [ref for ref in named if ref in refs])
            named[:] = [ref for ref in named if ref not in refs]
            for ref in sent:
                if not self._cache.is_held(ref):
                    with contextlib.suppress(OSError):
                        self._cache.delete(ref.digest)
        self.uploads -= 1
        self._worker.link.uploaded(ticket)
        self._worker.children.poller.wake()

    def _let_go(self) -> None:
        """Of the files of attempts that are over."""
        held = self._worker.link.held
        for ticket in [ticket for ticket in self._named if ticket not in held]:
            self._cache.release(self._named.pop(ticket))

    def tidy(self) -> None:
        """Delete the files that are no longer needed, or have no room."""
        link, now = self._worker.link, time.time()
        for ref, folders in self._code.items():  # Their times of change show their last use.
            for folder in folders:
                with contextlib.suppress(OSError):
                    os.utime(folder / ref.digest)
        self._let_go()
        self._works = {ticket: work for ticket, work in self._works.items() if ticket in link.held}
        self._code = {ref: own for ref, own in self._code.items() if self._cache.is_held(ref)}
        self._cache.trim(self._fetcher.wanted)
        link.cached(self._cache.latest())
        is_busy = link.held or self._fetcher.under_way
        with contextlib.suppress(OSError):
            self._cache.drop_unclaimed(now - _KEEP_UNCLAIMED if is_busy else now)
        if now >= self._code_at:
            self._code_at = now + _KEEP_CODE / 24
            with contextlib.suppress(OSError):
                drop_orphans(self._worker.state, self._worker.files.folder)
            for folder in (f for top in self._worker.state.code_folders() for f in top.glob("*")):
                with contextlib.suppress(OSError):
                    if now - folder.stat().st_mtime > _KEEP_CODE:
                        shutil.rmtree(folder)

    def purge(self) -> bool:
        """Delete all that no attempt needs. False while such a file still arrives. Raises OSError.

        All tenants' files go, since a job may have read the result of another tenant's.
        """
        self.prefetch(m.Prefetch())
        needed = {ref for refs in self._named.values() for ref in refs}
        if self._fetcher.under_way - needed:
            return False
        self._cache.purge()
        drop_orphans(self._worker.state, self._worker.files.folder)
        self.tidy()
        return True

    def close(self) -> None:
        self._closed.set()
        self._fetcher.prefetch(m.Prefetch())
