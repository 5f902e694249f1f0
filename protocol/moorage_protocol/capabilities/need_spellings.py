"""Needs as users of Slurm, Ray and PyTorch write them, turned into the fields of `Needs`."""

import math
import re
from collections.abc import Iterator, Sequence

from moorage_protocol.capabilities.card_names import choices, is_card, split_count
from moorage_protocol.errors import InvalidValue

Given = tuple[str, object]
OTHER_NAMES = {
    other: need
    for need, others in {
        "compute_capability": "cc",
        "labels": "label",
        "packages": "package",
        "memory": "gpu_memory gpu_mem vram",
        "host_memory": "mem ram",
        "cpus": "cpu num_cpus cpus_per_task",
        "gpu": "num_gpus",
        "gpu_model": "accelerator_type gpu_type",
        "bf16": "bfloat16",
        "f16": "fp16 float16",
        "f64": "fp64 float64",
        "tensor_ops": "tensor_cores",
    }.items()
    for other in others.split()
}
NO_ORDER = "cards have no order. List them, as in a100|h100, or give cc>=8.0."
_ABOUT_GPUS = {"gpu", "gpus", "gres", "gpu_model", "gpu_models", "gpu_share", "memory"}


def _number(value: object) -> float | None:
    text = str(value).strip()
    return float(text) if re.fullmatch(r"\d{1,10}(\.\d*)?|\.\d+", text, re.ASCII) else None


def as_pair(item: str) -> str:
    """Slurm's accounting writes `gres/gpu:a100=2`, and Ray's resources `accelerator_type:A100`."""
    item = re.sub(r"(?i)^gres/gpu=", "gpu=", item)
    item = re.sub(r"(?i)^gres/gpu:([^<>=!~]+)=", r"gpu_model=\1:", item)
    item = re.sub(r"(?i)^gres/(?=gpu:[\w:-]+$)", "gres=", item)
    return re.sub(r"(?i)^accelerator_type:([\w -]+)(=[\d.]+)?$", r"gpu_model=\1", item)


def bare_word(word: str) -> Given | None:
    """What a word means that is no need's name, and has no value."""
    text = word.lower()
    if text == "cpu":
        return "gpu", False
    if re.fullmatch(r"sm_?\d+", text):
        return "compute_capability", word
    if text.startswith("gpu:"):
        return "gres", word
    if (card := split_count(word)[0]).lower() in ("gpu", "gpus"):
        return "gpu", split_count(word)[1]
    return ("gpu_model", word) if all(map(is_card, choices(card))) else None


def _amount(count: float, need: str, value: object) -> Iterator[Given]:
    if count > 1 and not count.is_integer():
        raise InvalidValue(f"{need}: {value!r} is neither a part of one GPU nor a whole number")
    yield "gpu", count > 0
    if count > 1:
        yield "gpus", int(count)
    elif not count.is_integer():
        yield "gpu_share", count


def _cards(need: str, value: object) -> Iterator[Given]:
    """A model's name is needed only where `value` could be something else."""
    if not isinstance(value, str):
        yield "gpu_model", value
        return
    card, count = split_count(value)
    if need != "gpu_model" and not count and not all(map(is_card, choices(card))):
        raise InvalidValue(f"{need}: {value!r} is no number of GPUs and no card, such as h100:2")
    if re.search(r"(?i)\s(or|and)\s+(newer|later|better|higher|above|up)\s*$|\+$", card):
        raise InvalidValue(f"{need}: {value!r}: {NO_ORDER}")
    if ":" in card and count:
        raise InvalidValue(f"{need}: give one count for all the cards, as in a100|h100:2")
    yield from (("gpu_model", each) for each in choices(card))
    amounts = _amount(float(count or 1), need, value)
    yield from (pair for pair in amounts if pair != ("gpu", True))


def _gpus(need: str, value: object) -> Iterator[Given]:
    if (count := _number(value)) is not None:
        if need == "gpu" and is_card(str(value)):
            raise InvalidValue(
                f"gpu: {value!r} may be a card or a number. Give gpu_model={value} or gpus={value}."
            )
        is_gang = need == "gpus" and count >= 1 and count.is_integer()
        yield from [(need, int(count))] if is_gang else _amount(count, need, value)
    elif need == "gpu" and re.fullmatch(r"(?i)\s*(true|false|yes|no|on|off)\s*", str(value)):
        yield need, value
    else:
        yield from _cards(need, value) if isinstance(value, str) else [(need, value)]


def _gres(value: object) -> Iterator[Given]:
    """Slurm counts these for each node."""
    if not (found := re.fullmatch(r"(?is)\s*gpu(?::(.+))?\s*", str(value))):
        raise InvalidValue(f"gres: {value!r} is not like gpu:2 or gpu:a100:2. Use a label for it.")
    wanted = found[1] or "1"
    pairs = list(_cards("gpu_model", wanted) if _number(wanted) is None else _gpus("gpu", wanted))
    return iter(pairs + [("same_host", True)] * ("gpus" in dict(pairs)))


def _cpus(value: object) -> object:
    """CPUs are given out whole, so a part of one is rounded up. Kubernetes writes it as 500m."""
    text = str(value).strip()
    count = _number(text.removesuffix("m"))
    return value if count is None else math.ceil(count / (1000 if text.endswith("m") else 1))


def _fields(need: str, value: object) -> Iterator[Given]:
    match need:
        case "gpu" | "gpus":
            yield from _gpus(need, value)
        case "gres":
            yield from _gres(value)
        case "gpu_model":
            for each in value if isinstance(value, list | tuple | set) else [value]:
                yield from _cards(need, each)
        case "cpus":
            yield need, _cpus(value)
        case _:
            yield need, value


def _check_one_count(named: Sequence[Given]) -> None:
    """Slurm and `--simulate` would add the counts up."""
    values = [
        each
        for need, value in named
        if need in ("gpu", "gpus", "gres", "gpu_model")
        for each in (value if isinstance(value, list | tuple | set) else [value])
    ]
    cards = [split_count(str(each).removeprefix("gpu:")) for each in values]
    cards = [(card, count) for card, count in cards if any(map(is_card, choices(card)))]
    if len({card.lower() for card, _ in cards}) > 1 and any(count for _, count in cards):
        raise InvalidValue(
            "several cards with counts may mean all of them, or a choice. For a choice, give one "
            "count, as in a100|h100:2. Add mixed_models to let a gang have both."
        )


def respelled(given: Sequence[Given]) -> Iterator[Given]:
    """A need may come twice. Several models become one choice."""
    named = [(OTHER_NAMES.get(need, need), value) for need, value in given]
    if "num_cpus" in dict(given) and _ABOUT_GPUS.isdisjoint(dict(named)):
        raise InvalidValue(
            "num_cpus: Ray would give that job no GPU, and Moorage a whole one. "
            "Add num_gpus=0 or num_gpus=1."
        )
    _check_one_count(named)
    models: dict[str, object] = {}
    for need, value in (pair for each in named for pair in _fields(*each)):
        if need != "gpu_model":
            yield need, value
        elif value != "":
            models.setdefault(str(value).lower(), value)
    if len(models) > 1:
        yield "gpu_models", list(models.values())
    else:
        yield from (("gpu_model", model) for model in models.values())
