"""The arguments of chats and turns, checked when they are given."""

import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from moorage.client.chat.messages import (
    CHOICES,
    read_content,
    read_messages,
    read_schema,
    read_tool_choice,
    read_tools,
)
from moorage.client.jobs.options import several
from moorage_protocol import limits
from moorage_protocol.capabilities import StateResidencyMechanism, WeightResidencyMechanism
from moorage_protocol.capabilities.weight_formats import lowering_name
from moorage_protocol.chats import ANY_SEED, Ask, Message, Opening, Sampling
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.units import parse_bytes
from moorage_protocol.format.values import Reader, read_count, read_flag, read_text
from moorage_protocol.model.inference import NATIVE, Dtype, Serving


class SamplingOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    do_sample: bool | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    schema: Mapping[str, object] | type | None
    tools: Iterable[Mapping[str, object]] | None
    tool_choice: str | Mapping[str, object] | None
    parallel_tool_calls: bool | None
    seed: int | None
    stop: str | Iterable[str] | None
    logprobs: int | bool | None
    activations: str | Iterable[str] | None


class ChatOptions(TypedDict, total=False):
    revision: str | None
    engine: str | None
    template: Mapping[str, object] | None
    dtype: Dtype | None
    quantize: int | str | None
    weights: Literal["resident", "windowed", "disk_streamed"] | None
    weight_budget: int | str | None
    weight_host_budget: int | str | None
    state: Literal["device", "paged"] | None
    state_budget: int | str | None
    state_host_budget: int | str | None
    state_disk_budget: int | str | None
    prompt_cache: bool | None
    min_replicas: int | None
    max_replicas: int | None


class EmbedOptions(TypedDict, total=False):
    revision: str | None
    engine: str | None
    dtype: Dtype | None
    min_replicas: int | None
    max_replicas: int | None


class GenerateOptions(SamplingOptions, ChatOptions, total=False):
    system: str | None


def _one_of(choices: Iterable[str], **aliases: str) -> Reader:
    known = {str(choice): choice for choice in choices}

    def read(value: object, option: str) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if (word := aliases.get(word, word)) not in known:
            raise unknown(option, str(value), known)
        return known[word]

    return read


def _number(accepts: Callable[[float], bool], wanted: str) -> Reader:
    def read(value: Any, option: str) -> float:
        number = float(value) if hasattr(value, "__float__") else math.nan
        if isinstance(value, bool) or not (math.isfinite(number) and accepts(number)):
            raise InvalidValue(f"{option}: {value!r} is not {wanted}")
        return number

    return read


def _at_least_one(value: object, option: str) -> int:
    if not (count := read_count(value, option)):
        raise InvalidValue(f"{option}: give 1 or more")
    return count


def _top_k(value: object, option: str) -> int:
    return 0 if isinstance(value, int) and value == -1 else read_count(value, option)  # As in vLLM.


_penalty = _number(lambda p: -2 <= p <= 2, "a number from -2 to 2")
_bias = _number(lambda b: -100 <= b <= 100, "a number from -100 to 100")


def _logit_bias(value: object, option: str) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping) or len(value) > limits.LOGIT_BIASES:
        raise InvalidValue(f"{option}: map at most {limits.LOGIT_BIASES} token ids to numbers")
    biases = {}
    for token, bias in value.items():
        if not re.fullmatch(r"[0-9]{1,9}", str(token)):
            raise InvalidValue(f"{option}: {token!r:.40} is not a token id")
        biases[int(token)] = _bias(bias, option)
    return tuple(sorted((token, bias) for token, bias in biases.items() if bias))  # type: ignore[misc]


def _seed(value: Any, option: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidValue(f"{option}: {value!r} is not a whole number")
    return operator.index(value) % (1 << 63)


def _stop(value: object, option: str) -> tuple[str, ...]:
    strings = tuple(read_content(item, option) for item in several(value))
    if len(strings) > limits.STOP_STRINGS or not all(0 < len(item) <= 1024 for item in strings):
        raise InvalidValue(
            f"{option}: give at most {limits.STOP_STRINGS} strings of 1 to 1024 characters"
        )
    return strings


def _logprobs(value: object, option: str) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    if (count := read_count(value, option)) > limits.LOGPROBS:
        raise InvalidValue(f"{option}: at most {limits.LOGPROBS} alternatives are reported")
    return count


def _activations(value: object, option: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(read_text(name, option) for name in several(value)))


def _quantize(value: object, option: str) -> str:
    name = f"affine{value}" if str(value).isdecimal() else str(value)
    try:
        executable = lowering_name(f"f32:{name}").partition(":")[2]
    except ValueError as error:
        raise InvalidValue(f"{option}: {error}") from None
    return "" if executable == "dense" else executable


def template(value: object, option: str) -> object:
    try:
        variables = json.loads(json.dumps(dict(value)), parse_int=_small)  # type: ignore[call-overload]
        json.dumps(variables, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{option}: expected a mapping of JSON values ({error})") from None
    return variables


def _small(digits: str) -> int:
    if abs(number := int(digits)) >= 1 << 63:
        raise ValueError(f"{digits[:30]} is too large")
    return number


_SAMPLING: dict[str, Reader] = {
    "max_tokens": _at_least_one,
    "temperature": _number(lambda t: t >= 0, "a number of 0 or more"),
    "top_p": _number(lambda p: 0 < p <= 1, "a number above 0 and at most 1"),
    "do_sample": read_flag,
    "top_k": _top_k,
    "min_p": _number(lambda p: 0 <= p <= 1, "a number from 0 to 1"),
    "repetition_penalty": _number(lambda p: 1e-3 <= p <= 1e3, "a number from 0.001 to 1000"),
    "presence_penalty": _penalty,
    "frequency_penalty": _penalty,
    "logit_bias": _logit_bias,
    "schema": read_schema,
    "tools": read_tools,
    "tool_choice": read_tool_choice,
    "parallel_tool_calls": read_flag,
    "seed": _seed,
    "stop": _stop,
    "logprobs": _logprobs,
    "activations": _activations,
}
_OPENING: dict[str, Reader] = {"revision": read_text, "template": template}
_SERVING: dict[str, Reader] = {
    "dtype": _one_of(get_args(Dtype), float32="f32", float16="f16", bfloat16="bf16"),
    "engine": lambda value, option: read_text(value, option).lower(),
    "quantize": _quantize,
    "weights": _one_of(WeightResidencyMechanism),
    "state": _one_of(StateResidencyMechanism),
    "prompt_cache": read_flag,
    "min_replicas": read_count,
    "max_replicas": _at_least_one,
    **{name: parse_bytes for name in Serving.__struct_fields__ if name.endswith("_budget")},
}


def _read(given: Mapping[str, object], *tables: dict[str, Reader]) -> list[dict[str, Any]]:
    known = [option for table in tables for option in table]
    for option in given.keys() - known:
        if option in _SAMPLING:
            raise InvalidValue(f"{option} belongs to a turn: chat.say(..., {option}=...)")
        if option in _SERVING or option in _OPENING:
            raise InvalidValue(f"{option} belongs to the chat: client.chat(..., {option}=...)")
        raise unknown("option", option, known)
    return [
        {name: read(given[name], name) for name, read in t.items() if given.get(name) is not None}
        for t in tables
    ]


def _serving(values: dict[str, Any]) -> Serving:
    if values.get("state") == "paged":
        values.setdefault("state_host_budget", limits.GIB)
    elif spills := values.keys() & {"state_host_budget", "state_disk_budget"}:
        raise InvalidValue(f'{min(spills)} needs state="paged"')
    if "weight_host_budget" in values and values.get("weights", "resident") == "resident":
        raise InvalidValue('weight_host_budget needs weights="windowed" or "disk_streamed"')
    serving = Serving(**values)
    if 0 < serving.max_replicas < (serving.min_replicas or 0):
        raise InvalidValue(f"min_replicas: it is more than max_replicas, {serving.max_replicas}")
    if serving.engine not in ("", NATIVE) and (own := serving.native_options):
        raise InvalidValue(f"{own[0]} is an option of the native engine, not of {serving.engine}")
    return serving


def _sampling(values: dict[str, Any]) -> Sampling:
    if "temperature" in values and values.get("do_sample") is (values["temperature"] == 0):
        raise InvalidValue("do_sample: it contradicts temperature, where 0 is greedy. Give one.")
    names, choice = (
        [tool.name for tool in values.get("tools", ())],
        values.get("tool_choice", "auto"),
    )
    if choice not in (known := [*(CHOICES if names else CHOICES[:2]), *names]):
        raise InvalidValue(
            f"tool_choice: {choice!r} needs such tools. Give one of {', '.join(known)}."
        )
    if not names:
        values = {
            k: v for k, v in values.items() if k not in ("tool_choice", "parallel_tool_calls")
        }
    return Sampling(**{"seed": ANY_SEED, **values})


def _model(model: object) -> str:
    """A folder or a GGUF file, as its absolute path; or else a name on the hub."""
    name = read_content(os.fspath(model) if isinstance(model, os.PathLike) else model, "model")
    if not name.isprintable() or not 0 < len(name) < 2048:
        raise InvalidValue(f"model: {name[:100]!r} is neither a name on the hub nor a folder")
    on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*(:[\w./-]+)?)?", name, re.ASCII)
    is_here = os.path.isdir(name) or (name.lower().endswith(".gguf") and ":" not in name)
    return (
        name
        if on_hub and isinstance(model, str) and not is_here
        else os.path.abspath(os.path.expanduser(name))
    )


def _opening(model: object, system: object, said: tuple[Message, ...], **more: Any) -> Opening:
    first = () if system is None else (Message("system", read_content(system, "system")),)
    return Opening(_model(model), messages=first + said, **more)


def chat(
    model: object, system: object, messages: object, given: Mapping[str, object]
) -> tuple[Opening, Serving]:
    opening, serving = _read(given, _OPENING, _SERVING)
    return _opening(model, system, read_messages(messages, "messages"), **opening), _serving(
        serving
    )


def turn(message: object, given: Mapping[str, object]) -> Ask:
    (sampling,) = _read(given, _SAMPLING)
    said = [{"role": "user", "content": message}] if isinstance(message, str) else message
    if not (messages := read_messages(said, "message")):
        raise InvalidValue("message: there is nothing to say")
    return Ask(_sampling(sampling), messages)


def generation(model: object, prompt: object, given: Mapping[str, object]) -> tuple[Ask, Serving]:
    sampling, opening, serving, rest = _read(
        given, _SAMPLING, _OPENING, _SERVING, {"system": read_content}
    )
    items: Sequence[Any] = [prompt] if isinstance(prompt, Mapping | bytes) else several(prompt)
    what: dict[str, Any]
    if isinstance(prompt, str):
        what = {"text": read_content(prompt, "prompt")}
    elif set(map(type, items)) == {int}:  # Reading each would delay a long prompt by milliseconds.
        for extreme in (min, max):
            read_count(extreme(items), "prompt")
        what = {"tokens": tuple(items)}
    elif items and all(hasattr(item, "__index__") for item in items):
        what = {"tokens": tuple(read_count(item, "prompt") for item in items)}
    elif items:
        what = {"messages": read_messages(items, "prompt")}
    else:
        raise InvalidValue("prompt: it is empty")
    templated = {*rest, *opening, *["tools"] * bool(sampling.get("tools"))} - {"revision"}
    if "messages" not in what and templated:
        raise InvalidValue(
            f"{min(templated)} needs the chat template, so give the prompt as messages: "
            '[{"role": "user", "content": ...}]'
        )
    begun = _opening(model, rest.get("system"), (), **opening)
    return Ask(_sampling(sampling), opening=begun, **what), _serving(serving)


def embedding(model: object, texts: object, given: Mapping[str, object]) -> tuple[Ask, Serving]:
    for option in given.keys() - EmbedOptions.__annotations__.keys():
        raise unknown("option", option, EmbedOptions.__annotations__)
    opening, serving = _read(given, _OPENING, _SERVING)
    items = tuple(read_content(text, "texts") for text in several(texts))
    if not 0 < len(items) <= limits.EMBEDDED_TEXTS:
        raise InvalidValue(f"texts: give 1 to {limits.EMBEDDED_TEXTS} at a time, not {len(items)}")
    if "" in items:
        raise InvalidValue(f"texts: the one at index {items.index('')} is empty")
    if serving.get("engine") == NATIVE:
        raise InvalidValue("engine: the native engine makes no embeddings")
    ask = Ask(Sampling(0), opening=_opening(model, None, (), **opening), embed=items)
    return ask, _serving(serving | {"embeds": True})
