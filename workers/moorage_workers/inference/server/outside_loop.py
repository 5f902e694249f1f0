"""The process that owns an outside engine, and passes its turns on. Each turn has a thread."""

import http.client
import json
import os
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path

from moorage_protocol import codec
from moorage_protocol.capabilities.engine_offers import GANG_PERCENT
from moorage_protocol.chats import Embeddings, Prepared, Reply
from moorage_protocol.model.inference import BLOCK, Blocks, TokenCounts
from moorage_protocol.model.work import Ending
from moorage_protocol.wire.messages import Dispatch, Generating
from moorage_workers.inference.outside import checkpoints, reading, replies
from moorage_workers.inference.outside.admission import Admission
from moorage_workers.inference.outside.description import describe
from moorage_workers.inference.outside.recipes import recipe_of
from moorage_workers.inference.outside.server_process import Connection, Launch, ServerProcess
from moorage_workers.inference.server.pacing import Pacer
from moorage_workers.inference.server.storing import store_reply
from moorage_workers.inference.server.worker_link import WorkerLink, failure_of
from moorage_workers.ipc import engine_messages as m

_LOADING_SECONDS = 1800
_USUAL_TOKENS = 1024


def _start(setup: m.Setup, order: Generating, outside: m.Outside, threads: int) -> ServerProcess:
    pin, plan, folder = order.pin, order.route.plan, Path(os.fsdecode(setup.folders.scratch))
    found = describe(pin)
    (links := folder / "model").mkdir()
    path = checkpoints.pinned(pin).link(links, with_weights=True)
    (config := links / "generation_config.json").unlink(missing_ok=True)
    config.write_text(json.dumps(found.generation.without_defaults()))
    model = found.model(pin, order.serving)
    tokens = plan.state // next(each.token for each in model.footprints if each.dtype == plan.dtype)
    context, fraction = min(model.context, tokens), round(plan.memory / outside.device_memory, 4)
    fraction = GANG_PERCENT / 100 if (gpus := order.serving.gpus) > 1 else fraction
    sizes = context, tokens
    launch = Launch(pin.format, path, *sizes, setup.gpu, plan.dtype, fraction, threads, gpus)
    server = ServerProcess(recipe_of(outside.settings), launch, folder)
    server.wait_until_healthy(_LOADING_SECONDS)
    checkpoints.pinned(pin)  # Raises if it was replaced while it was being read.
    return server


class _Turn:
    def __init__(
        self, link: WorkerLink, pacer: Pacer, server: ServerProcess, dispatch: Dispatch
    ) -> None:
        assert isinstance(dispatch.text, Generating)
        self._link, self._server, self.order = link, server, dispatch.text
        self.ticket, self.in_chat = dispatch.ticket, bool(dispatch.work.session)
        self._connection, self.is_cancelled = server.connection(), False
        self._streamed, self._pacer = list(self.order.streamed), pacer
        self._has_text = False
        self._repeating, self._has_diverged = "", False
        """What was streamed before this request to the engine, which has yet to repeat it."""

    def cancel(self) -> None:
        self.is_cancelled = True
        self._connection.abort()

    def _connect(self) -> Connection:
        self._connection = self._server.connection()
        if self.is_cancelled:
            self._connection.abort()
        return self._connection

    def embed(self, prepared: Prepared) -> Embeddings:
        return replies.embed(self._server, prepared, self._connect, self._link.beat)

    def generate(self, prepared: Prepared, admission: Admission) -> Reply:
        """It first holds room for a usual reply, and twice as much each time that is too little."""
        order, server = self.order, self._server
        if order.streamed:
            self._link.send(m.Step([(self.ticket, 0, text) for text in order.streamed]))
        expected = order.prompt_tokens * 4 // 3 + (prepared.sampling.max_tokens or _USUAL_TOKENS)
        held = min(expected, server.launch.context) * server.recipe.overfills
        while True:
            self._repeating, cached = "".join(self._streamed), order.serving.prompt_cache
            try:
                with admission.holding(held, lambda: self.is_cancelled), self._connect() as made:
                    return replies.generate(server, made, prepared, self._piece, cached, self._told)
            except replies.Overfull:
                if not 0 < held < admission.tokens:
                    raise
                held *= 2
            finally:
                self._pacer.flush()

    def _told(self, tokens: int, cached: int) -> None:
        self._link.send(m.Counted(self.ticket, tokens, cached))

    def _piece(self, text: str | None) -> None:
        self._link.beat()
        if text is not None and self._repeating:
            old, self._repeating = self._repeating[: len(text)], self._repeating[len(text) :]
            self._has_diverged |= not text.startswith(old)
            text = text[len(old) :] or None
        if text is not None and not self._has_diverged:
            self._streamed.append(text)
            self._pacer.add(self.ticket, text, at_once=bool(text) and not self._has_text)
            self._has_text |= bool(text)


class _Server:
    def __init__(self, link: WorkerLink, server: ServerProcess, has_cache: bool) -> None:
        self._link, self._server, self._has_cache = link, server, has_cache
        self._turns: dict[int, _Turn] = {}
        self._admission, self._pacer = Admission(server.launch.tokens), Pacer(link.send)
        self._blocks, self._lock = OrderedDict[int, None](), threading.Lock()
        """What its cache is believed to hold."""

    def run(self) -> None:
        link = self._link
        link.send(m.Cache((), ()))
        while isinstance(message := link.inbox.get(), m.Start | m.Cancel):
            if isinstance(message, m.Start):
                turn = _Turn(link, self._pacer, self._server, message.dispatch)
                self._turns[turn.ticket] = turn
                threading.Thread(target=self._conclude, args=(turn,), daemon=True).start()
            elif cancelled := self._turns.get(message.ticket):
                cancelled.cancel()
                self._admission.wake()

    def _conclude(self, turn: _Turn) -> None:
        self._link.conclude(turn.ticket, time.monotonic(), lambda: self._answer(turn))
        del self._turns[turn.ticket]

    def _answer(self, turn: _Turn) -> m.Done:
        order, server = turn.order, self._server
        prepared = self._link.load(order.prepared, order.data, Prepared)
        try:
            result = (
                turn.embed(prepared) if prepared.embed else turn.generate(prepared, self._admission)
            )
        except (OSError, http.client.HTTPException, replies.EngineFault, ValueError) as error:
            if not (turn.is_cancelled or self._is_well()):
                _end(server, "is no longer well")
            raise replies.EngineFault(f"{server.recipe.name} failed on it: {error}") from None
        if isinstance(result, Embeddings):
            ref, data = self._link.files.store(codec.dumps(result))
            ending = Ending("succeeded", payload=ref, tokens=TokenCounts(result.prompt_tokens))
            return m.Done(turn.ticket, ending, data)
        if order.serving.prompt_cache and self._has_cache:
            self._note(reading.blocks_of(prepared, order.salt, server.launch.context))
        chat = prepared.transcript if turn.in_chat else None
        return store_reply(self._link.files, turn.ticket, result, chat)

    def _is_well(self) -> bool:
        """A server may take a moment to find that a process of its own has died."""
        time.sleep(0.5)
        return self._server.is_healthy() or self._server.is_healthy()

    def _note(self, blocks: Blocks) -> None:
        with self._lock:
            known = self._blocks
            added = {block for block in blocks if block not in known}
            for block in reversed(blocks):  # A prompt's start is of use for longest.
                known[block] = None
                known.move_to_end(block)
            excess = len(known) - self._server.launch.tokens // BLOCK
            removed = {known.popitem(last=False)[0] for _ in range(excess)}
            if added or removed:
                self._link.send(m.Cache(tuple(added - removed), tuple(removed - added)))


def _end(server: ServerProcess, why: str) -> None:
    """All of its turns are then tried again, in a new one."""
    print(f"{server.recipe.name} {why}:\n{server.last_words}", file=sys.stderr, flush=True)
    os._exit(1)


def _end_with(server: ServerProcess) -> None:
    _end(server, f"ended with status {server.process.wait()}")


def serve(link: WorkerLink, setup: m.Setup, order: Generating, threads: int) -> None:
    """The engine's processes end with this one, as all in a sandbox do."""
    assert setup.outside
    try:
        server = _start(setup, order, setup.outside, threads)
    except Exception as error:
        status, text = failure_of(error)
        link.send(m.Failed(Ending(status), f"{order.pin.name} cannot be loaded: {text}"))
        return
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    link.send(m.Ready())
    _Server(link, server, setup.outside.has_cache).run()
