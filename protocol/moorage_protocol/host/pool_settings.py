"""The [pools] table of the settings."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from moorage_protocol.capabilities.device_profile import DeviceProfile
from moorage_protocol.capabilities.engine_features import (
    BackendMechanismCapabilities,
)
from moorage_protocol.capabilities.gpu_catalog import GPU_NAMES, card_named, simulated_device
from moorage_protocol.capabilities.weight_formats import (
    WeightLoweringCapability,
    WeightLoweringKind,
)
from moorage_protocol.capabilities.worker_report import Device, Report
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.units import parse_bytes, show_bytes
from moorage_protocol.format.values import read_count, read_labels, read_text
from moorage_protocol.limits import MIB
from moorage_protocol.model.pools import LABEL, Pool
from moorage_protocol.record import Record

MOST_NODES, MOST_WORKERS = 10_000, 64


class ProviderSettings(Record, frozen=True):
    script: str = ""
    key: str = ""
    args: tuple[str, ...] = ()
    worker_args: tuple[str, ...] = ()
    pod: str = ""
    namespace: str = "moorage"
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    folder: str = "/"
    """Where its programs run."""


class PoolSettings(Record, frozen=True):
    pool: Pool
    provider: ProviderSettings

    def beside(self, folder: Path) -> "PoolSettings":
        """With its paths taken as relative to this folder."""
        given = {name: getattr(self.provider, name) for name in _PATHS} | {"folder": "."}
        paths = {n: str((folder / Path(p).expanduser()).absolute()) for n, p in given.items() if p}
        return replace(self, provider=replace(self.provider, **paths))


def _words(value: object, name: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
        raise InvalidValue(f'{name}: give a list of words, as in ["--flag", "value"]')
    return tuple(value)


def _price(value: object, name: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text := str(value).strip()) or float(text) > 1e9:
        raise InvalidValue(f"{name}: {value!r} is not a plain number, such as 2.5")
    return float(text)


def _milliseconds(value: object, name: str) -> int:
    return math.ceil(parse_seconds(value, name) * 1000)


def _memory(value: object, name: str) -> int:
    if (size := parse_bytes(value, name)) < 64 * MIB:
        raise InvalidValue(
            f'{name}: {value!r} is only {show_bytes(size)}. Give a unit, as in "16GiB".'
        )
    return size


def _wait(value: object, name: str) -> int:
    return 0 if re.fullmatch(r"0(\.0)? ?[sm]?", str(value)) else _milliseconds(value, name)


_PATHS = "script", "key", "pod"
_PROVIDERS = {
    "slurm": (("script", "key"), ("args", "worker_args")),
    "kubernetes": (("pod",), ("namespace", "args")),
    "commands": (("start", "stop"), ()),
}
"""What each must be given, and what it may."""
_READERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("provider", "gpu", "namespace", *_PATHS), read_text),
    **dict.fromkeys(("gpus", "cpus", "min", "max"), read_count),
    **dict.fromkeys(("memory", "host_memory"), _memory),
    **dict.fromkeys(("idle", "start_timeout"), _milliseconds),
    "wait": _wait,
    **dict.fromkeys(("args", "worker_args", "start", "stop"), _words),
    "labels": read_labels,
    "price": _price,
}


def _mechanisms(profile: DeviceProfile) -> BackendMechanismCapabilities:
    """A model's size depends on the types that the card computes in."""
    types = ("f16",) * profile.supports_f16 + ("bf16",) * profile.supports_bf16
    lowerings = tuple(
        WeightLoweringCapability(t, "dense", WeightLoweringKind.DIRECT) for t in types
    )
    return BackendMechanismCapabilities(weight_lowerings=lowerings)


def _device(gpu: str, memory: int) -> Device:
    if name := card_named(gpu):
        card = simulated_device(name)
        memory = memory or card.memory
        return replace(card, simulated=False, memory=memory, mechanisms=_mechanisms(card.profile))
    if gpu and not memory:
        raise InvalidValue(
            f"unknown GPU {gpu!r}. Give its memory too, or choose from: {', '.join(GPU_NAMES)}."
        )
    profile = DeviceProfile.conservative("cuda" if gpu else "numpy")
    return Device(gpu or "CPU", profile, _mechanisms(profile), memory, gpu=bool(gpu))


def _provider(given: Mapping[str, Any]) -> ProviderSettings:
    if (name := given["provider"].lower()) not in _PROVIDERS:
        raise unknown("provider", name, _PROVIDERS)
    required, optional = _PROVIDERS[name]
    own = {key: given[key] for key in ProviderSettings.__struct_fields__ if key in given}
    for key in own.keys() - {*required, *optional}:
        raise InvalidValue(f"the provider {name} takes no {key}")
    if lacking := [key for key in required if not own.get(key)]:
        raise InvalidValue(f"the provider {name} needs {' and '.join(lacking)}")
    return ProviderSettings(**own)


def _pool(name: str, table: Mapping[str, object], is_real: bool) -> PoolSettings:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", name):
        raise InvalidValue("a name has up to 24 small letters, digits and '-', as a pod's must")
    given: dict[str, Any] = {}
    for written, value in table.items():
        if (key := written.lower().replace("-", "_")) not in _READERS:
            meant = [known for known in _READERS if key.startswith(f"{known}_")]
            raise unknown("setting", written, meant or _READERS)
        if key in given:
            raise InvalidValue(f"{key} is given twice")
        given[key] = _READERS[key](value, key)
    if lacking := [key for key in ("max", *["provider"] * is_real) if key not in given]:
        raise InvalidValue(f"give its {' and '.join(lacking)}")
    if not given.get("min", 0) <= given["max"] <= MOST_NODES:
        raise InvalidValue(f"max must be from its min, {given.get('min', 0)}, to {MOST_NODES:,}")
    if "gpus" in given and "gpu" not in given:
        raise InvalidValue('gpus: say which they are, as in gpu = "h100"')
    if not 1 <= (workers := given.get("gpus", 1)) <= MOST_WORKERS:
        raise InvalidValue(f"gpus: a node has 1 to {MOST_WORKERS}. For none, leave out gpu too.")
    labels = tuple(sorted({**dict(given.get("labels", ())), LABEL: name}.items()))
    device = _device(given.get("gpu", ""), given.get("memory", 0))
    offers = Report(device, "", (), labels, given.get("cpus", 0), given.get("host_memory", 0))
    pool = Pool(
        *(name, given.get("provider", "").lower(), offers, workers, given.get("min", 0)),
        *(given["max"], given.get("price", 0.0), given.get("wait", 30_000)),
        *(given.get("idle", 300_000), given.get("start_timeout", 900_000)),
    )
    return PoolSettings(pool, _provider(given) if is_real else ProviderSettings())


def _pools(value: Mapping[str, Any], where: str, is_real: bool) -> Iterator[PoolSettings]:
    for name, table in sorted(value.items()):
        try:
            yield _pool(name, table, is_real)
        except InvalidValue as error:
            raise InvalidValue(f"{name} among the {where}: {error}") from None


def read_pools(value: object, where: str, is_real: bool = True) -> tuple[PoolSettings, ...]:
    """Those of a simulation need no provider."""
    if not isinstance(value, Mapping) or not all(isinstance(t, Mapping) for t in value.values()):
        raise InvalidValue(f"{where}: give a table for each, such as [pools.h100]")
    return tuple(_pools(value, where, is_real))
