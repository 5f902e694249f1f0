"""A worker's handle on a reader, or on the engine of one model. Only an engine may be shared."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.inference import ALL_TENANTS, TokenCounts
from moorage_protocol.model.views import SuspensionStage
from moorage_protocol.model.work import RETURNED, Ending, Resident, resident_key
from moorage_protocol.wire import messages as m
from moorage_workers.ipc import engine_messages
from moorage_workers.ipc.channel import Channel
from moorage_workers.isolation.entering import FIRST_DESCRIPTOR
from moorage_workers.isolation.spawn import Stream
from moorage_workers.worker.attempt import LocalAttempt, Reason
from moorage_workers.worker.context import ProcessTerms, WorkerContext
from moorage_workers.worker.drivers.ranks import part_of
from moorage_workers.worker.job_processes import JobProcess

_decode = msgspec.msgpack.Decoder(engine_messages.FromRunner).decode
_STUCK_ENGINE_SECONDS, _STUCK_READER_SECONDS = 120.0, 5.0
"""One that has not let a stopped attempt go after this many seconds is killed."""
_LONGEST_LOOK_SECONDS = 1.5
"""After a longer gap between two looks, it was the worker that was held up."""


class EngineProcess:
    def __init__(
        self,
        worker: WorkerContext,
        dispatch: m.Dispatch,
        order: m.Generating | None,
        on_exit: Callable[["EngineProcess"], None],
        held: LocalAttempt | None = None,
    ) -> None:
        """With an `order` it is that order's engine, and otherwise a reader. Raises OSError.

        `held` has the GPUs of an engine that is split over several.
        """
        self._worker, self._on_exit = worker, on_exit
        tenant = ALL_TENANTS if order and order.is_shared else dispatch.work.tenant
        self.is_guest, self.tenants = dispatch.is_guest, {dispatch.work.tenant}
        """`tenants` are those whose prompts it may hold."""
        self.is_spoilt = False
        """It may hold what was erased, so it takes no new turn."""
        self.engine = order.route.engine if order else ""
        self.is_extra = bool(order and order.route.is_extra)
        self.engine_job = order.route.engine_job if order else ""
        self.is_kept = False
        """A turn has asked for it to stay loaded."""
        self.host_memory = order.route.plan.host_memory if order else 0
        name, size = (order.pin.name, order.route.plan.memory) if order else ("", 0)
        self.resident = Resident(tenant, resident_key(name), size)
        self.attempts: dict[int, LocalAttempt] = {}
        self.used = self._began = time.monotonic()
        self.ending = self._ready = False
        self.load_seconds = 0.0
        self.stage: SuspensionStage = "over"
        self._stopped: dict[int, float] = {}
        self._generated = Counter[int]()
        """By ticket."""
        self._prompts: dict[int, engine_messages.Counted] = {}
        self._looked, self._stalled, self._has_hung = self._began, 0.0, False
        """For how long it has had turns since its last progress, whichever turns those were."""
        self._last_words = b""
        self._channel = channel = Channel(worker.children.poller, self._read)
        argv = [
            sys.executable,
            "-P",
            "-m",
            "moorage_workers.inference.server",
            f"{FIRST_DESCRIPTOR}",
        ]
        # It runs no code of the tenant's, and needs the worker's variables to download models.
        terms = ProcessTerms(tenant, order is not None, cpus=order.serving.cpus if order else 0)
        env = worker.environment(None, terms)
        gpus = [worker.gpu] if order and worker.gpu else []
        if held and (rank := held.dispatch.rank):
            env, gpus = part_of(held.dispatch, worker.gpu, 0, env).env, [*filter(None, rank.gpus)]
        with channel.theirs, contextlib.ExitStack() as undo:
            undo.callback(channel.close)
            sandbox = worker.sandboxes.open(tenant, dispatch.is_guest, gpus, with_cache=bool(order))
            self.process = JobProcess(worker.processes, sandbox, lambda: held)
            undo.callback(self.process.close)
            folders, descriptors = worker.children.folders, [channel.theirs.fileno()]
            self.child = self.process.start(
                argv, env, folders, self._output, self._exited, descriptors
            )
            undo.pop_all()
        outside = (
            worker.outside[order.outside, order.pin.format] if order and order.outside else None
        )
        where = worker.folders(sandbox), worker.host, bool(worker.gpu)
        channel.put(engine_messages.Setup(*where, worker.plan.cache_limit, order, outside))

    @property
    def _is_shared(self) -> bool:
        return self.resident.tenant == ALL_TENANTS

    @property
    def resident_bytes(self) -> int:
        return 0 if self.ending or self.stage in ("suspending", "suspended") else self.resident.size

    def give(self, attempt: LocalAttempt) -> None:
        if not self.attempts:
            self.process.sandbox.digests.clear()
        self.process.sandbox.give(attempt.dispatch.files)
        self.attempts[attempt.dispatch.ticket] = attempt
        self.tenants.add(attempt.dispatch.work.tenant)
        if isinstance(order := attempt.dispatch.text, m.Generating):
            self.is_kept |= bool(order.serving.min_replicas or order.serving.adds_replica)
        if self._ready:
            self._start(attempt)

    def stop(self, ticket: int, why: Reason) -> None:
        attempt = self.attempts[ticket]
        if attempt.started is None:
            self._end(ticket, RETURNED)
            if self.engine and not self.attempts:  # Nobody wants the rest of its download.
                self.end(gently=False)
        elif not attempt.stopping:
            attempt.stopping = why
            if self.engine:  # It is over once the device is done with it.
                self._channel.put(engine_messages.Cancel(ticket))
            else:
                self._end(ticket, attempt.cut_short(time.monotonic()))
            self._stopped[ticket] = time.monotonic()

    def end(self, gently: bool) -> None:
        """Gently, an engine first writes out the rest of its prompt cache."""
        self._withdraw()
        self.child.stop(gently)

    def advance(self, now: float) -> None:
        if self.is_spoilt and (self._is_shared or not self.attempts):
            self.end(gently=False)
            self.child.kill()
        patience = _STUCK_ENGINE_SECONDS if self.engine else _STUCK_READER_SECONDS
        if self._stopped and now - min(self._stopped.values()) > patience:
            self.end(gently=False)
            for ticket in [] if self.engine else list(self.attempts):  # Reading changes nothing.
                self._end(ticket, RETURNED)
        if self.engine and self._ready and self.attempts and not self.ending:
            self._stalled += min(now - self._looked, _LONGEST_LOOK_SECONDS)
            if self._stalled > self._worker.plan.engine_patience:
                self._has_hung = True
                self.end(gently=False)
        self._looked = now
        self._channel.flush()

    def _withdraw(self) -> None:
        if self.engine and self._ready and not self.ending:
            self._worker.link.engine(m.EngineState(self.engine, ended=True))
        self.ending = True

    def _start(self, attempt: LocalAttempt) -> None:
        attempt.started = time.monotonic()
        self._channel.put(engine_messages.Start(attempt.dispatch))

    def _end(self, ticket: int, ending: Ending, data: bytes | None = None) -> None:
        self._finish(engine_messages.Done(ticket, ending, data))

    def _finish(self, done: engine_messages.Done) -> None:
        self._stopped.pop(done.ticket, None)
        generated, told = self._generated.pop(done.ticket, 0), self._prompts.pop(done.ticket, None)
        if (attempt := self.attempts.pop(done.ticket, None)) is None:
            return
        self.used = time.monotonic()
        tokens, order = done.ending.tokens, attempt.dispatch.text
        is_refused = done.ending.status in ("invalid", "too_long")
        has_begun = attempt.started and (generated or attempt.stopping or not is_refused)
        if not tokens and has_begun and isinstance(order, m.Generating):
            prompt = (told.prompt, told.cached) if told else (order.prompt_tokens, 0)
            tokens = TokenCounts(*prompt, generated, bool(order.outside))
        if attempt.stopping:
            done = engine_messages.Done(done.ticket, attempt.cut_short(time.monotonic()))
        ending = msgspec.structs.replace(done.ending, tokens=tokens)
        self._worker.link.ended(done.ticket, ending, done.data, 0, done.model, done.prompt)

    def _fail(self, ending: Ending, text: str) -> None:
        for ticket, attempt in list(self.attempts.items()):
            timed = msgspec.structs.replace(ending, micros=attempt.micros(time.monotonic()))
            self._end(ticket, *self._worker.failure(timed, text))

    def _output(self, stream: Stream, data: bytes) -> None:
        self._last_words = (self._last_words + data)[-4000:]

    def _read(self) -> None:
        link = self._worker.link
        for message in self._channel.take(_decode):
            match message:
                case engine_messages.Progress():
                    self._stalled = 0.0
                case engine_messages.Counted(ticket) if ticket in self.attempts:
                    self._prompts[ticket] = message
                case None:
                    self.end(gently=False)
                case engine_messages.Step(tokens):
                    for ticket, token, text in tokens:
                        if attempt := self.attempts.get(ticket):
                            self._generated[ticket] += 1
                            if not attempt.stopping:
                                link.token(ticket, token, text)
                case engine_messages.Done():
                    self._finish(message)
                case engine_messages.Cache(added, removed) if not self.ending:
                    link.engine(m.EngineState(self.engine, added, removed))
                case engine_messages.Failed(ending, text):
                    self.end(gently=False)
                    self._fail(ending, text)
                case engine_messages.Ready() if not self.ending:
                    self._ready, self.load_seconds = True, time.monotonic() - self._began
                    for attempt in self.attempts.values():
                        self._start(attempt)

    def _exited(self) -> None:
        self._read()
        self._withdraw()
        self._channel.close()
        self.process.close()
        if self.is_spoilt and self._is_shared:  # They go on from their tokens, in its successor.
            for ticket in list(self.attempts):
                self._end(ticket, RETURNED)
        child, words = self.child, self._last_words.decode(errors="replace").strip()
        cause = child.cause
        if self._has_hung:
            waited = show_seconds(self._worker.plan.engine_patience)
            words = cause = f"its engine made no progress in {waited}, the engine_patience"
        self._fail(Ending("crashed", 0, None, child.returncode, cause), words or cause)
        self._on_exit(self)
