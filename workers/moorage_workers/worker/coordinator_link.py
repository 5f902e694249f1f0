"""A worker's side of the protocol, without I/O: what it holds, and what it still has to report."""

from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from moorage_protocol import limits
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.events import Offer
from moorage_protocol.model.inference import Model, Prompt
from moorage_protocol.model.views import ITEMS, Stream
from moorage_protocol.model.work import Ending, Hold, Ref
from moorage_protocol.record import digest_of
from moorage_protocol.wire import messages as m
from moorage_protocol.wire.connection import PeerConnection
from moorage_workers.ipc.masking import MaskedStream
from moorage_workers.worker.attempt import LocalAttempt
from moorage_workers.worker.ended_ranges import gather
from moorage_workers.worker.machine import Order, Series, WorkerMachine
from moorage_workers.worker.output.buffer import OutputBuffer
from moorage_workers.worker.output.rank_lines import RankLines
from moorage_workers.worker.paged_inputs import PagedOrders

_OUTPUT_IN_FLIGHT = 2 * limits.MIB
_CHUNK_COST = _LAST_ERRORS = 4 * limits.KIB


Notice = m.Ended | m.Opened | m.Saved | m.Pinned


def _files_in(message: Notice) -> list[Ref]:
    if isinstance(message, m.Pinned):
        return []
    stored = message.stored or m.Stored()
    if isinstance(message, m.Ended):
        checkpoint, result = message.ending.checkpoint, message.ending.payload
        named = [None if stored.data else checkpoint, None if message.data else result]
        named.append(message.ending.outputs)
    else:
        named = [None if stored.data else message.checkpoint]
    return [*stored.new_packs, *filter(None, named)]


def _named(attempt: LocalAttempt) -> tuple[str, int, int]:
    return attempt.dispatch.work.id, attempt.dispatch.ticket, attempt.order


class CoordinatorLink:
    def __init__(
        self,
        offer: Offer,
        report: Report,
        output_limit: int = limits.OUTPUT,
        spill: Path | None = None,
        uses_folder: bool = False,
    ) -> None:
        """`spill` is the folder for output that the coordinator does not take soon enough."""
        self._output_limit, self._spill, self._uses_folder = output_limit, spill, uses_folder
        self._offer = offer
        self._report = report
        self._memory = m.Memory(offer.available)
        self._leaving = False
        self.connection: PeerConnection[m.ToWorker] = PeerConnection(
            msgspec.msgpack.Decoder(list[m.ToWorker]), self._hello
        )
        self._paged = PagedOrders(self.connection.send)
        self.machine = WorkerMachine()
        """Every ending passes through here, so this is where the machine learns of it."""
        self.held: dict[int, str] = {}
        """The job of each attempt whose ending the coordinator has not acknowledged."""
        self.on_ended: Callable[[Hold, Ending, bytes | None], bool] = lambda *_: False
        """If this is true, the ending waits for `release_endings`."""
        self.on_erasure: Callable[[m.Purge | m.Discard], None] = lambda _: None
        self.on_relay: Callable[[m.Relay], None] = lambda _: None
        self.transport_key = ""
        self.being_collected: dict[int, LocalAttempt] = {}
        self.unlogged_credentials: set[int] = set()
        self._masked: dict[int, dict[Stream, MaskedStream]] = {}
        self._withheld: set[int] = set()
        self._last_errors: dict[int, bytes] = {}
        self.upload: Callable[[Notice, list[Ref]], None] | None = None
        """Is given the files that an attempt's report names, which waits for `uploaded`."""
        self._uploads: Counter[int] = Counter()
        self._lines: dict[int, RankLines] = {}
        self._buffers: dict[int, OutputBuffer] = {}
        self._unsent: dict[int, OutputBuffer] = {}
        self._sequences: dict[int, deque[Notice]] = {}
        self._background: list[m.Saved] = []
        self._output_in_flight = 0
        self._engines: dict[str, set[int]] = {}
        self._cached: dict[str, int] | None = None
        self._replies: dict[int, tuple[list[int], list[str]]] = {}

    def _hello(self, log: str) -> m.WorkerHello:
        self._paged.clear()
        offer = msgspec.structs.replace(
            self._offer, report=digest_of(self._report), available=self._memory.available
        )
        return m.WorkerHello(log, offer, self._report, tuple(self.held), self._uses_folder)

    def receive(self, frame: bytes) -> list[Order | Series | m.Preload | m.Prefetch]:
        messages, acknowledged = self.connection.receive(frame)
        for sent in acknowledged:
            if isinstance(sent, m.Ended):
                del self.held[sent.ticket]
            elif isinstance(sent, m.EndedRange):
                for ticket in range(sent.ticket, sent.ticket + len(sent.micros)):
                    del self.held[ticket]
            elif isinstance(sent, m.Credential):
                self.unlogged_credentials.discard(sent.ticket)
            elif isinstance(sent, m.Output):
                self._output_in_flight -= len(sent.chunk.data) + _CHUNK_COST
        orders: list[Order | Series | m.Preload | m.Prefetch] = []
        for message in self._paged.complete(messages):
            if isinstance(message, m.DispatchRange):
                if new := [each for each in message.each() if each.ticket not in self.held]:
                    self.held.update({each.ticket: each.work.id for each in new})
                    orders.append(Series(new))
            elif not isinstance(message, m.Dispatch):
                if isinstance(message, m.Welcome):
                    self.transport_key = message.transport_key
                    self._catch_up()
                    if self._cached is not None:  # Its orders have ended with the connection.
                        orders.append(m.Prefetch())
                elif isinstance(message, m.Purge | m.Discard):
                    self.on_erasure(message)
                elif isinstance(message, m.Relay):
                    self.on_relay(message)
                elif not isinstance(message, m.Inputs):
                    orders.append(message)
            elif message.ticket not in self.held:
                self.held[message.ticket] = message.work.id
                if (gang := message.work.gang) and gang.size > 1 and not gang.one_process:
                    self._lines[message.ticket] = RankLines()
                orders.append(message)
        return orders

    def _catch_up(self) -> None:
        """The coordinator assumes nothing of a worker that joins or rejoins."""
        send = self.connection.send
        for engine, blocks in self._engines.items():
            send(m.EngineState(engine, tuple(sorted(blocks))))
        send(self._memory)
        if self._cached is not None:
            send(m.Cached(tuple(self._cached.items())))
        for ticket, (tokens, texts) in self._replies.items():
            send(m.Tokens(self.held[ticket], ticket, 0, tuple(tokens), tuple(texts)))
        if self._leaving:
            send(m.Leaving())

    def change_report(self, report: Report) -> None:
        self._report = report
        self.connection.reconnect()

    def memory(self, memory: m.Memory) -> None:
        if memory != self._memory:
            self._memory = memory
            if self.connection.is_open:
                self.connection.send(memory)

    def cached(self, sizes: dict[str, int]) -> None:
        """The large inputs that its own folder has now."""
        before, self._cached = self._cached, sizes
        if before is not None and sizes != before:  # Also offline, to follow what is sent again.
            added = tuple((name, size) for name, size in sizes.items() if before.get(name) != size)
            self.connection.send(m.Cached(added, tuple(n for n in before if n not in sizes)))

    def engine(self, change: m.EngineState) -> None:
        if change.ended:
            self._engines.pop(change.engine, None)
        else:
            blocks = self._engines.setdefault(change.engine, set())
            blocks.difference_update(change.removed)
            blocks.update(change.added)
        self.connection.send(change)

    def token(self, ticket: int, token: int, text: str) -> None:
        tokens, texts = self._replies.setdefault(ticket, ([], []))
        if self.connection.is_open:
            self.connection.send(
                m.Tokens(self.held[ticket], ticket, len(tokens), (token,), (text,))
            )
        tokens.append(token)
        texts.append(text)

    def listening(self, ticket: int, port: int) -> None:
        self.connection.send(m.Listening(self.held[ticket], ticket, port))

    def suspended(self, attempt: LocalAttempt, size: int) -> None:
        self.machine.suspended(attempt)
        self.connection.send(m.Suspended(*_named(attempt), size))

    def not_suspended(self, attempt: LocalAttempt, now: float, size: int, problem: str) -> None:
        self.machine.runs_on(attempt, now)
        self.connection.send(m.NotSuspended(*_named(attempt), size, problem[:200]))

    def resumed(self, attempt: LocalAttempt, now: float) -> None:
        self.machine.runs_on(attempt, now)
        self.connection.send(m.Resumed(*_named(attempt)))

    def used(self, attempt: LocalAttempt) -> None:
        self.connection.send(m.Used(*_named(attempt)))

    def unsound(self, problem: str) -> None:
        self.connection.send(m.Unsound(problem))

    def credential(self, message: m.Credential) -> None:
        self.unlogged_credentials.add(message.ticket)
        self.connection.send(message)

    def output(
        self, ticket: int, stream: Stream, data: bytes, secrets: tuple[bytes, ...] = ()
    ) -> None:
        if secrets and stream != ITEMS:
            streams = self._masked.setdefault(ticket, {})
            data = streams.setdefault(stream, MaskedStream(secrets)).write(data)
        if stream == 2:
            self._last_errors[ticket] = (self._last_errors.get(ticket, b"") + data)[-_LAST_ERRORS:]
        lines = self._lines.get(ticket)
        for piece in lines.write(stream, data) if lines else [(stream, data)]:
            self._buffer(ticket, *piece)

    def last_errors(self, ticket: int) -> bytes:
        return self._last_errors.get(ticket, b"")

    def _buffer(self, ticket: int, stream: Stream, data: bytes) -> None:
        if ticket not in self._buffers:
            self._buffers[ticket] = OutputBuffer(ticket, self._output_limit, self._spill)
        (buffer := self._buffers[ticket]).write(stream, data)
        if buffer:
            self._unsent[ticket] = buffer

    @property
    def has_output(self) -> bool:
        """Whether some is still to be sent."""
        return bool(self._unsent)

    def collecting(self, ticket: int) -> None:
        """Its processes have ended, and `ended` follows once its outputs are stored."""
        if attempt := self.machine.ended(ticket):
            self.being_collected[ticket] = attempt

    def ended(
        self,
        ticket: int,
        ending: Ending,
        data: bytes | None = None,
        sequence: int = 0,
        model: Model | None = None,
        prompt: Prompt | None = None,
        stored: m.Stored | None = None,
        sketch: bytes | None = None,
    ) -> None:
        """A call's `sequence` is its session's ticket."""
        for stream, masked in self._masked.pop(ticket, {}).items() if self._masked else ():
            self.output(ticket, stream, masked.rest())
        if self._lines and (lines := self._lines.pop(ticket, None)):
            for piece in lines.rest():
                self._buffer(ticket, *piece)
        said = self._last_errors.pop(ticket, None)
        attempt = self.machine.ended(ticket) or self.being_collected.pop(ticket, None)
        if attempt and self.on_ended(
            attempt.dispatch.hold, ending, data if ending.payload else said
        ):
            self._withheld.add(ticket)
        if (buffer := self._buffers.pop(ticket, None)) is not None:
            buffer.is_complete = True
            if buffer:
                self._unsent[ticket] = buffer
        self._replies.pop(ticket, None)
        found = model, prompt, stored, sketch
        self.tell(m.Ended(self.held[ticket], ticket, ending, data, *found), sequence)

    def tell(self, message: Notice, sequence: int = 0) -> None:
        """After the attempt's output, so that whoever sees an outcome can read all of that, and
        after what is already in its sequence, so that a session's steps are reported in order.
        """
        sequence = sequence or message.ticket
        if self.upload and (files := _files_in(message)):
            self._uploads[message.ticket] += 1
            self.upload(message, files)
        if type(message) is m.Saved and message.ticket in self._uploads:
            self._background.append(message)  # Later steps need not wait for it.
        elif self._must_wait(message.ticket) or sequence in self._sequences:
            self._sequences.setdefault(sequence, deque()).append(message)
        else:
            self.connection.send(message)

    def _must_wait(self, ticket: int) -> bool:
        return ticket in self._unsent or ticket in self._uploads or ticket in self._withheld

    def release_endings(self, problem: str) -> None:
        """With a `problem` of the device, they count as lost, and so are tried elsewhere."""
        for waiting in self._sequences.values() if problem else ():
            for index, message in enumerate(list(waiting)):
                if isinstance(message, m.Ended) and message.ticket in self._withheld:
                    was, detail = message.ending, f"its device failed: {problem}"
                    ending = Ending("lost", was.micros, was.payload, detail=detail)
                    waiting[index] = m.Ended(message.job, message.ticket, ending, message.data)
        self._withheld.clear()

    def disown(self, ticket: int, refs: list[Ref]) -> None:
        """These were not sent, so no report may name them: the store may have another job's."""
        self._background = [saved for saved in self._background if _files_in(saved) != refs]
        for waiting in self._sequences.values():
            for index, message in enumerate(list(waiting)):
                if message.ticket != ticket or _files_in(message) != refs:
                    continue
                if isinstance(message, m.Ended):
                    detail = "a file that it wrote could not be sent; see the worker's log"
                    ending = Ending("crashed", message.ending.micros, detail=detail)
                    waiting[index] = m.Ended(message.job, ticket, ending)
                elif isinstance(message, m.Opened):
                    waiting[index] = msgspec.structs.replace(message, checkpoint=None)

    def uploaded(self, ticket: int) -> None:
        self._uploads -= Counter([ticket])
        if ticket not in self._uploads:
            for saved in [each for each in self._background if each.ticket == ticket]:
                self._background.remove(saved)
                self._sequences.setdefault(ticket, deque()).append(saved)

    def is_background_checkpoint(self, refs: list[Ref]) -> bool:
        return any(_files_in(saved) == refs for saved in self._background)

    def leave(self, done: bool) -> None:
        self._leaving = True
        self.connection.send(m.Leaving(done))

    def flush(self, now: float) -> list[bytes]:
        for ticket, lines in self._lines.items():
            for piece in lines.overdue(now):
                self._buffer(ticket, *piece)
        while self._unsent and self._output_in_flight < _OUTPUT_IN_FLIGHT:
            ticket = next(iter(self._unsent))
            if not (buffer := self._unsent.pop(ticket)):
                continue
            chunk = buffer.take()
            self._output_in_flight += len(chunk.data) + _CHUNK_COST
            self.connection.send(m.Output(self.held[ticket], chunk))
            if buffer:
                self._unsent[ticket] = buffer  # To the back, so that attempts take turns.
        for sequence, waiting in list(self._sequences.items()):
            while waiting and not self._must_wait(waiting[0].ticket):
                self.connection.send(waiting.popleft())
            if not waiting:
                del self._sequences[sequence]
        if self.connection.will_send_several:
            self.connection.rewrite(gather)
        return self.connection.flush(now)
