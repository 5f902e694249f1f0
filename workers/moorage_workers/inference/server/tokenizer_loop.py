"""A reader: pins models, works out their needs and tokenizes prompts. It loads no weights."""

import functools
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from moorage_protocol.chats import Ask, Opening, Prepared, Transcript
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model.inference import NATIVE, Model, Pin, Prompt, Serving
from moorage_protocol.model.work import Ending
from moorage_protocol.wire.messages import Dispatch, Reading
from moorage_workers.inference.errors import Invalid, TextError, TooLong, Unavailable, Unsupported
from moorage_workers.inference.models import download
from moorage_workers.inference.models.layout import Layout
from moorage_workers.inference.models.schemas import check_schema, enforceable
from moorage_workers.inference.models.tokenizer import Tokenizer
from moorage_workers.inference.native.footprint import describe_model
from moorage_workers.inference.native.kv_cache import block_hash
from moorage_workers.inference.native.sequences import check_activations
from moorage_workers.inference.outside import reading, sources
from moorage_workers.inference.server.worker_link import WorkerLink
from moorage_workers.ipc.engine_messages import Done, Ready, Start

_PINNED_FOR = 300
"""For how many seconds a name on the hub keeps its revision, for turns outside chats."""

_encode = msgspec.msgpack.encode


@functools.lru_cache(maxsize=16)
def _checkpoint(pin: Pin) -> tuple[Layout, Tokenizer]:
    layout, folder = download.describe(pin)
    tokenizer = Tokenizer(folder)
    tokenizer.generation.check(drawn=False)
    return layout, tokenizer


@functools.lru_cache(maxsize=64)
def _model(pin: Pin, serving: Serving) -> Model:
    if pin.format:
        return reading.model(pin, serving)
    return describe_model(pin, _checkpoint(pin)[0], serving)


def _why_not_native(error: TextError) -> str:
    """Its first sentence, without the folders, which differ between workers."""
    return re.sub(r"(?<!\S)/\S*/", "", str(error).partition(". ")[0])[:200]


def _check_size(pin: Pin, order: Reading) -> None:
    """Raises `Unsupported` if it is better split over several GPUs by an outside engine."""
    serving, room = order.serving, order.room
    if room and room.several > room.one and not (serving.engine or serving.native_options):
        model = _model(pin, serving)
        dtype = serving.dtype or (model.dtype if model.dtype in room.direct else "f32")
        [needed] = [each for each in model.footprints if each.dtype == dtype]
        if (
            room.one
            < (size := needed.weights + needed.scratch + needed.least_state)
            <= room.several
        ):
            raise Unsupported(f"it takes {show_bytes(size)}, which is more than one GPU has.")


def _pin(name: str, revision: str, order: Reading) -> Pin:
    serving, formats = order.serving, order.formats
    if serving.engine not in ("", NATIVE):
        return reading.pin(name, revision, serving.embeds, f"{serving.engine} was asked for")
    try:
        if serving.embeds:
            raise Unsupported("the native engine makes no embeddings.")
        if (name.endswith(".gguf") and not os.path.isdir(name)) or re.match("[^/].*:", name):
            raise Unsupported("the native engine reads no GGUF.")
        _checkpoint(pin := download.pin(name, revision))
        _check_size(pin, order)
    except (Unsupported, Unavailable) as error:
        # Without the hub, only an outside engine's notes may say what the model is.
        is_other = isinstance(error, Unsupported) or sources.is_noted(name, revision)
        if serving.engine == NATIVE or not is_other:
            raise
        try:
            pin = reading.pin(name, revision, serving.embeds, _why_not_native(error).rstrip("."))
        except Unsupported:
            raise error from None
        if pin.format not in formats:
            raise Unsupported(
                f"{error} No worker has an outside engine for {pin.format}."
            ) from None
        if own := serving.native_options:
            raise Unsupported(f"{error} An outside engine may serve it without {own[0]}.") from None
    return pin


@functools.lru_cache(maxsize=64)
def _recent_pin(name: str, revision: str, order: Reading, period: int) -> Pin:
    return _pin(name, revision, order)


def _open(opening: Opening, order: Reading, fresh: bool) -> Transcript:
    name, revision = opening.model, opening.revision
    if fresh or os.path.isabs(name):
        pin = _pin(name, revision, order)
    else:
        pin = _recent_pin(name, revision, order, int(time.monotonic() / _PINNED_FOR))
    return Transcript(pin, int(time.time()), opening.messages, opening.template)


def _tokens(ask: Ask, transcript: Transcript, tokenizer: Tokenizer) -> list[int]:
    if ask.tokens is not None:
        return list(ask.tokens)
    if ask.text is not None:
        return tokenizer.encode(ask.text)
    tools = () if ask.sampling.tool_choice == "none" else ask.sampling.tools
    return tokenizer.render(transcript.messages, transcript.opened, transcript.template, tools)


def _prepare(
    ask: Ask, transcript: Transcript, serving: Serving, salt: bytes
) -> tuple[Prepared, Prompt]:
    layout, tokenizer = _checkpoint(transcript.pin)
    architecture, name = layout.architecture, transcript.pin.name
    check_activations(architecture, ask.sampling.activations)
    if ask.sampling.schema:
        check_schema(ask.sampling.schema)
    transcript = replace(transcript, messages=transcript.messages + ask.messages)
    if not (tokens := _tokens(ask, transcript, tokenizer)):
        raise Invalid("the prompt has no tokens. Give some text.")
    if max(tokens) >= architecture.vocabulary:
        raise Invalid(f"token {max(tokens)} is not among the {architecture.vocabulary} of {name}")
    if (last := max(dict(ask.sampling.logit_bias), default=0)) >= architecture.vocabulary:
        raise Invalid(
            f"logit_bias: token {last} is not among the {architecture.vocabulary} of {name}"
        )
    if (room := architecture.context - len(tokens)) <= 0:
        raise TooLong(
            f"the prompt has {len(tokens)} tokens, and the context of {name} holds "
            f"{architecture.context}, the reply included. Shorten it, or open a new chat."
        )
    sampling = tokenizer.generation.settle(ask.sampling, len(tokens))
    most, tools = min(sampling.max_tokens or room, room), sampling.callable_tools
    sampling = replace(sampling, max_tokens=most, tools=tools and enforceable(tools))
    # The last token is always computed, for its logits.
    root = block_hash.root_of(salt, transcript.pin, serving)
    keys = block_hash.keys_of(root, tokens[:-1]) if serving.prompt_cache else []
    prompt = Prompt(len(tokens), most, tuple(map(block_hash.short, keys)))
    return Prepared(transcript, tuple(tokens), sampling), prompt


def _read(link: WorkerLink, dispatch: Dispatch) -> Done:
    work, order = dispatch.work, dispatch.text
    assert isinstance(order, Reading)
    ask = None if work.kind == "chat" else link.load(work.input, dispatch.data, Ask)
    if order.transcript:
        transcript = link.load(order.transcript, None, Transcript)
    elif opening := (ask.opening if ask else link.load(work.input, dispatch.data, Opening)):
        transcript = _open(opening, order, fresh=ask is None)
    else:
        raise Invalid("the turn names neither a chat nor a model")
    model = _model(transcript.pin, order.serving)
    if ask is None:
        saved = link.files.store_file([_encode(transcript)])
        return Done(dispatch.ticket, Ending("succeeded", checkpoint=saved), model=model)
    prepare = reading.prepare if transcript.pin.format else _prepare
    prepared, prompt = prepare(ask, transcript, order.serving, order.salt)
    ref, data = link.files.store([_encode(prepared)])
    return Done(dispatch.ticket, Ending("succeeded", payload=ref), data, model, prompt)


def serve(link: WorkerLink) -> None:
    # A thread for each model, so that one's slow download holds up no other's turns.
    thread_for = functools.lru_cache(maxsize=256)(lambda model: ThreadPoolExecutor(1))
    link.send(Ready())
    while isinstance(message := link.inbox.get(), Start):
        dispatch = message.dispatch
        read = functools.partial(_read, link, dispatch)
        thread = thread_for(dispatch.work.resident)
        thread.submit(link.conclude, dispatch.ticket, time.monotonic(), read)
