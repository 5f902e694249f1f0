"""An engine's process: loads one model, and generates for all of its turns together."""

import functools
import gc
import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from moorage_protocol.chats import Prepared, Sampling
from moorage_protocol.errors import Error
from moorage_protocol.model.work import Ending
from moorage_protocol.wire.messages import Dispatch, Generating
from moorage_workers.inference.errors import TextError
from moorage_workers.inference.models import download
from moorage_workers.inference.models.safetensors import read_layout
from moorage_workers.inference.models.schemas import Schemas
from moorage_workers.inference.models.tokenizer import Tokenizer
from moorage_workers.inference.models.tool_calls import ToolMatcher
from moorage_workers.inference.native.engine import Engine, NonFinite, make_backend
from moorage_workers.inference.native.kv_cache import block_hash
from moorage_workers.inference.native.kv_cache.disk_cache import BlockStore
from moorage_workers.inference.native.sizes import block_bytes
from moorage_workers.inference.requests import Token
from moorage_workers.inference.server.reply_builder import Matcher, ReplyBuilder
from moorage_workers.inference.server.worker_link import WorkerLink, failure_of
from moorage_workers.ipc import engine_messages as m


class _Server:
    def __init__(self, link: WorkerLink, setup: m.Setup, order: Generating, threads: int) -> None:
        self._link, self._gpu = link, setup.gpu
        pin, plan = order.pin, order.route.plan
        folder = download.fetch(pin)
        layout, self._tokenizer = read_layout(folder), Tokenizer(folder)
        self._schemas = Schemas(self._tokenizer, layout.architecture.vocabulary)
        self._setup, self._order = setup, order
        self._block_bytes = block_bytes(layout.architecture, plan.dtype)
        self._caches: dict[tuple[str, bytes], tuple[bytes, BlockStore]] = {}
        spill = Path(os.fsdecode(setup.folders.spill))
        backend = make_backend(setup.gpu, plan.dtype, threads)
        self._engine = Engine(layout, order.serving, backend, plan.state, b"", None, spill)
        download.fetch(pin)  # Raises if the checkpoint was replaced while it was being read.
        self._replies: dict[int, ReplyBuilder] = {}
        # Storing a reply syncs a file, for which the other turns need not wait.
        self._storing = ThreadPoolExecutor(1)
        # Nor for a schema to compile. Its turn's order is then put in the inbox again.
        self._compiling = ThreadPoolExecutor(1)
        self._matchers: dict[int, Future[Matcher] | None] = {}
        """None stands for a turn that was cancelled meanwhile."""

    def run(self) -> None:
        engine, tokens = self._engine, list[Token]()
        self._report_cache(always=True)
        while self._take_orders(wait=not engine.busy and not tokens):
            if self._gpu:  # It computes the next step while this one's tokens are sent.
                engine.submit()
            self._publish(tokens)
            try:
                tokens = engine.step()
            except NonFinite as error:
                tokens = []
                for ticket in error.requests:
                    self._refuse(ticket, error)
        engine.close()

    def _take_orders(self, wait: bool) -> bool:
        """Between steps, so the device is done with a turn that is cancelled. False: end."""
        inbox = self._link.inbox
        if wait:
            self._report_cache()
        while wait or not inbox.empty():
            wait = False
            match inbox.get():
                case m.Start(dispatch):
                    self._start(dispatch)
                case m.Cancel(ticket):
                    self._engine.cancel(ticket)
                    if compiling := self._matchers.get(ticket):
                        self._matchers[ticket] = None
                        compiling.cancel()
                    if compiling or self._replies.pop(ticket, None):
                        self._link.send(m.Done(ticket, Ending("stopped")))
                case _:
                    return False
        return True

    def _start(self, dispatch: Dispatch) -> None:
        order, ticket = dispatch.text, dispatch.ticket
        assert isinstance(order, Generating)
        compiled = None
        if ticket in self._matchers and not (compiled := self._matchers.pop(ticket)):
            return
        try:
            prepared = self._link.load(order.prepared, order.data, Prepared)
            sampling, in_chat = prepared.sampling, bool(dispatch.work.session)
            matcher = compiled.result() if compiled else None
            if sampling.schema and not (sampling.tools or matcher):
                matcher = self._schemas.known(sampling.schema)
            if (sampling.schema or sampling.tools) and not matcher:
                begun = self._matchers[ticket] = self._compiling.submit(self._matcher, sampling)
                begun.add_done_callback(lambda _: self._link.inbox.put(m.Start(dispatch)))
                return
            reply = ReplyBuilder(ticket, prepared, self._tokenizer, in_chat, matcher)
            self._engine.add(reply.request(order), self._cache(dispatch.work.tenant, order.salt))
        except Error as error:
            self._refuse(ticket, error)
        else:
            self._replies[ticket] = reply

    def _cache(self, tenant: str, salt: bytes) -> tuple[bytes, BlockStore]:
        """A tenant's root and store."""
        if (tenant, salt) not in self._caches:
            setup, order = self._setup, self._order
            root = block_hash.root_of(salt, order.pin, order.serving)
            identity = {
                "tenant": tenant,
                "model": order.pin.fingerprint,
                "format": order.serving.quantize or "dense",
                "dtype": order.route.plan.dtype,
                "backend": "cuda" if setup.gpu else "numpy",
                "root": root.hex(),
            }
            folder = Path(os.fsdecode(setup.folders.cache))
            store = BlockStore(folder, identity, self._block_bytes, setup.cache_limit)
            self._caches[tenant, salt] = root, store
        return self._caches[tenant, salt]

    def _matcher(self, sampling: Sampling) -> Matcher:
        if sampling.tools:
            return ToolMatcher(sampling, self._schemas, self._tokenizer)
        return self._schemas.matcher(sampling.schema)

    def _refuse(self, ticket: int, error: Exception) -> None:
        reply = self._replies.pop(ticket, None)
        failed = functools.partial(self._link.failed, ticket, error)
        self._link.conclude(ticket, reply.began if reply else time.monotonic(), failed)

    def _publish(self, tokens: list[Token]) -> None:
        link, pieces, over = self._link, [], []
        for token in tokens:
            if reply := self._replies.get(token.request):
                pieces.append((reply.ticket, token.token, reply.push(token)))
                if reply.is_over:
                    self._engine.finish(reply.ticket)
                    over.append(self._replies.pop(reply.ticket))
        if pieces:
            link.send(m.Step(pieces))
        link.beat()
        if over:  # First, so that a chat's next turn is routed knowing of these blocks.
            self._report_cache()
        for reply in over:
            store = functools.partial(reply.store, link.files)
            self._storing.submit(link.conclude, reply.ticket, reply.began, store)

    def _report_cache(self, always: bool = False) -> None:
        changes = self._engine.cache_changes()
        added, removed = (tuple(sorted(map(block_hash.short, keys))) for keys in changes)
        if added or removed or always:
            self._link.send(m.Cache(added, removed))


def serve(link: WorkerLink, setup: m.Setup, order: Generating, threads: int) -> None:
    try:
        server = _Server(link, setup, order, threads)
    except Exception as error:
        status, text = failure_of(error)
        link.send(m.Failed(Ending(status), f"{order.pin.name} cannot be loaded: {text}"))
        return
    signal.signal(signal.SIGTERM, lambda *_: link.inbox.put(None))
    gc.freeze()
    link.send(m.Ready())
    try:
        server.run()
    except TextError as error:
        link.send(m.Failed(Ending(error.status), str(error)))
