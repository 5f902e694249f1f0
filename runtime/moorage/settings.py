"""Settings: a flag or argument, else a MOORAGE_* variable, else the TOML file, else the default."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from moorage_protocol.capabilities.gpu_catalog import parse_fleet
from moorage_protocol.capabilities.worker_report import ISOLATION_LEVELS
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.text_files import text_of_file
from moorage_protocol.format.toml_text import parse_toml
from moorage_protocol.format.units import parse_bytes
from moorage_protocol.format.values import read_count, read_flag, read_labels, read_text
from moorage_protocol.host.bucket_url import parse_bucket_url
from moorage_protocol.host.daemon_config import (
    ENGINE_PATIENCE_SECONDS,
    FAILOVER_AFTER_SECONDS,
    REPLICA_IDLE_SECONDS,
    SEGMENT_EVENTS,
    SIGN_EVERY_SECONDS,
    CoordinatorConfig,
)
from moorage_protocol.host.engine_settings import EngineSettings, read_engines
from moorage_protocol.host.pool_settings import PoolSettings, read_pools
from moorage_protocol.host.state_dir import Home
from moorage_protocol.limits import ENVIRONMENTS, JOBS, MIB, OUTPUT, PROCESSES, PROMPT_CACHE
from moorage_protocol.model.tenants import MOST_WEIGHT, OTHERS, RESERVE_AFTER_SECONDS, Allowance
from moorage_protocol.record import Pairs
from moorage_protocol.transport import worker_requests
from moorage_protocol.transport.addresses import read_address, read_addresses
from moorage_protocol.transport.endpoint import Endpoint


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "moorage"


def default_dir() -> str:
    return str(_xdg("XDG_STATE_HOME", ".local/state"))


def joined_key(worker: bool = False) -> Path:
    """Where `moorage join` keeps a key."""
    return _xdg("XDG_CONFIG_HOME", ".config") / ("worker.key" if worker else "user.key")


def _place(value: object, name: str) -> str:
    if "://" in (place := _file(value, name)):
        raise InvalidValue(
            f"{name}: give a directory. A URL goes with --connect, --store or --log."
        )
    return place


def _coordinator(value: object, name: str) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple) or "://" in str(value):
        return read_addresses(value, name)
    if re.fullmatch(r"[\w.-]+:\d+", place := _file(value, name)) and not os.path.isdir(place):
        raise InvalidValue(f"{name}: there is no directory {place}. Did you mean tcp://{place}?")
    return place


def _store(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.startswith(("postgresql://", "postgres://")):
        raise InvalidValue(f"{name}: give a URL such as postgresql://moorage@db/moorage")
    return value


def _objects(value: object, name: str) -> str:
    try:
        parse_bucket_url(text := str(value).strip())
    except InvalidValue as error:
        raise InvalidValue(f"{name}: {error}") from None
    return text


def _file(value: object, name: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidValue(f"{name}: {value!r} is not a path")
    return os.path.expanduser(value)


def read_gpus(value: Any, name: str) -> tuple[str, ...]:
    try:
        return tuple(parse_fleet(value if isinstance(value, str) else ",".join(value)))
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"{name}: {error}") from None


def _labels(value: object, name: str) -> Pairs:
    return read_labels(value.split(",") if isinstance(value, str) else value, name)


def _lease(value: object, name: str) -> float:
    if (seconds := parse_seconds(value, name)) < 0.2:
        raise InvalidValue(f"{name}: {value!r} is too short for heartbeats. Give 0.2 s or more.")
    return seconds


def _patience(value: object, name: str) -> float:
    if (seconds := parse_seconds(value, name)) < 2:
        raise InvalidValue(f"{name}: {value!r} is too short to tell a hang. Give 2 s or more.")
    return seconds


def _size_limit(value: object, name: str) -> int:
    if (size := parse_bytes(value, name)) < MIB:
        raise InvalidValue(f"{name}: {value!r} is too small to hold anything. Give 1MiB or more.")
    return size


def read_name(value: object, name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", text := read_text(value, name), re.ASCII):
        raise InvalidValue(f"{name}: {value!r} must be letters, digits, '.', '_' and '-'")
    return text


def read_secret_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,255}", name.strip(), re.ASCII):
        raise InvalidValue(
            "a secret is named as a variable is, such as HF_TOKEN, without its value"
        )
    return name.strip()


def read_tenant(value: object, name: str = "tenant") -> str:
    return OTHERS if value == OTHERS else read_name(value, name)


def _within(least: int, most: int) -> Callable[[Any, str], int]:
    def read(value: Any, name: str) -> int:
        is_whole = re.fullmatch(r"[+-]?\d{1,18}", str(value).strip())
        if not is_whole or not least <= int(value) <= most:
            raise InvalidValue(f"{name}: {value!r} is not a whole number from {least} to {most}")
        return int(value)

    return read


def _transfer_port(value: object, name: str) -> int | None:
    words = {"any": 0, "none": None}
    if (text := str(value).strip().lower()) in words:
        return words[text]
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 1 << 16:
        raise InvalidValue(f"{name}: {value!r} is not a port. Give one such as 7412, any or none.")
    return int(text)


def _milliseconds(value: object, name: str) -> int:
    if (seconds := parse_seconds(value, name)) <= 0:
        raise InvalidValue(f"{name}: give a time such as 24h, or none")
    return math.ceil(seconds * 1000)


_ALLOWANCE_READERS: dict[str, Callable[[Any, str], Any]] = {
    "weight": _within(1, MOST_WEIGHT),
    "gpus": read_count,
    "memory": parse_bytes,
    "queued": _within(1, (1 << 32) - 1),
    "priority": _within(-(1 << 31), (1 << 31) - 1),
    "max_time": _milliseconds,
    "storage": parse_bytes,
    "time_slice": _milliseconds,
    "suspend_idle": _milliseconds,
}


def read_allowance(
    given: Mapping[str, object], name: str, before: Allowance | None = None
) -> Allowance:
    """The terms that are not given stay as they were `before`."""
    terms = msgspec.structs.asdict(before or Allowance())
    for written, value in sorted(given.items()):
        if (key := written.replace("-", "_")) not in _ALLOWANCE_READERS:
            raise InvalidValue(f"{name}: {unknown('term', key, _ALLOWANCE_READERS)}")
        term = f"{key}_ms" if _ALLOWANCE_READERS[key] is _milliseconds else key
        if value is None or str(value).strip().lower() == "none":
            terms.pop(term, None)
        else:
            terms[term] = _ALLOWANCE_READERS[key](value, f"{key} of {name}")
    return Allowance(**terms)


def read_tenants(value: object, name: str) -> tuple[tuple[str, Allowance], ...]:
    if not isinstance(value, Mapping) or not all(isinstance(t, Mapping) for t in value.values()):
        raise InvalidValue(f"{name}: give a table for each, such as [tenants.lab] with weight = 3")
    return tuple(
        (read_tenant(tenant, name), read_allowance(table, f"{tenant} among the {name}"))
        for tenant, table in sorted(value.items())
    )


def _isolation(value: object, name: str) -> str:
    if (level := read_text(value, name).lower()) not in (known := ("auto", *ISOLATION_LEVELS)):
        raise unknown(name, level, known)
    return level


def _users(value: object, name: str) -> Pairs:
    pairs = _labels(value, name)
    return tuple((read_name(t, name), read_name(u, f"{t} among the {name}")) for t, u in pairs)


def _patterns(value: object, name: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in re.split(r"[,\s]+", read_text(item, name)) if word]
    if not all(re.fullmatch(r"[\w*]+", word, re.ASCII) for word in words):
        raise InvalidValue(f"{name}: give only names of variables, such as HF_TOKEN or WANDB_*")
    return tuple(words)


def read_table(value: object, name: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f"{name}: give a table, in the TOML file")
    return value


_READERS: dict[str, Callable[[Any, str], object]] = {
    "dir": _place,
    "connect": _coordinator,
    "key": _file,
    "listen": lambda value, name: read_address(value, name, listening=True),
    "advertise": read_addresses,
    "transfer_port": _transfer_port,
    "store": _store,
    "shared": _place,
    "objects": _objects,
    "failover_after": _lease,
    "run_as": read_name,
    "users": _users,
    "isolation": _isolation,
    "pass_env": _patterns,
    "scratch": _place,
    "scratch_limit": _size_limit,
    "environment_limit": _size_limit,
    "input_cache_limit": _size_limit,
    "max_processes": _within(1, 1 << 22),
    "suspension": read_flag,
    "share_engines": read_flag,
    "find_engines": read_flag,
    "engines": read_engines,
    "engine_patience": _patience,
    "replica_idle": parse_seconds,
    "tenant": read_name,
    "lease": _lease,
    "retention": parse_seconds,
    "reserve_after": parse_seconds,
    "max_jobs": _within(1, (1 << 32) - 1),
    "segment_events": _within(10, (1 << 32) - 1),
    "tenants": read_tenants,
    "pools": read_pools,
    "node": read_name,
    "workers": read_count,
    "simulate": read_gpus,
    "cpu": read_flag,
    "labels": _labels,
    "memory_limit": parse_bytes,
    "cache_limit": _size_limit,
    "output_limit": _size_limit,
    "grace": parse_seconds,
    "worker_name": read_name,
    "name_infix": read_name,
    "sign_every": parse_seconds,
    "signing_key": _file,
    "web": read_table,
}


@dataclass(frozen=True)
class Settings:
    dir: str
    tenant: str = "default"
    lease: float = 60.0
    retention: float = 7 * 86400.0
    workers: int | None = None
    simulate: tuple[str, ...] = ()
    cpu: bool = False
    labels: Pairs = ()
    memory_limit: int = 0
    grace: float = 5.0
    worker_name: str = ""
    name_infix: str = ""
    cache_limit: int = PROMPT_CACHE
    output_limit: int = OUTPUT
    reserve_after: float = RESERVE_AFTER_SECONDS
    max_jobs: int = JOBS
    segment_events: int = SEGMENT_EVENTS
    tenants: tuple[tuple[str, Allowance], ...] = ()
    pools: tuple[PoolSettings, ...] = ()
    node: str = ""
    sign_every: float = SIGN_EVERY_SECONDS
    signing_key: str = ""
    web: tuple[Path, Mapping[str, object]] | None = None
    """The file and its [web] table, which only `moorage web` reads: it may name secrets."""
    remote: bool = False
    """Whether the coordinator is reached over TCP, and not in `dir`."""
    key: str = ""
    addresses: tuple[str, ...] = ()
    listen: str = ""
    advertise: tuple[str, ...] = ()
    transfer_port: int | None = 0
    store: str = field(default="", repr=False)
    shared: str = ""
    objects: str = ""
    failover_after: float = FAILOVER_AFTER_SECONDS
    run_as: str = ""
    users: Pairs = ()
    isolation: str = "auto"
    pass_env: tuple[str, ...] = ()
    scratch: str = ""
    scratch_limit: int = 0
    environment_limit: int = ENVIRONMENTS
    input_cache_limit: int = 0
    max_processes: int = PROCESSES
    suspension: bool = True
    share_engines: bool = True
    find_engines: bool = True
    engines: tuple[EngineSettings, ...] = ()
    engine_patience: float = ENGINE_PATIENCE_SECONDS
    replica_idle: float = REPLICA_IDLE_SECONDS
    file: str = field(default="", compare=False)
    """That which the settings were read from."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The settings that some source names."""

    def coordinator_config(self, expect: int = 0) -> CoordinatorConfig:
        return CoordinatorConfig(
            *(self.lease, self.retention, expect, self.reserve_after, self.tenants),
            sign_every=self.sign_every,
            signing_key=self.signing_key and os.path.abspath(self.signing_key),
            pools=self.pools,
            max_jobs=self.max_jobs,
            segment_events=self.segment_events,
            not_given=tuple(sorted({"lease", "retention"} - self.given)),
            listen=self.listen,
            advertise=self.advertise,
            transfer_port=self.transfer_port,
            store=self.store,
            shared=self.shared and os.path.abspath(self.shared),
            objects=self.objects,
            failover_after=self.failover_after,
        )

    @property
    def home(self) -> Home:
        return Home(self.dir)

    @property
    def endpoint(self) -> Endpoint:
        if not self.remote:
            return Endpoint(self.home)
        if not self.key:
            raise InvalidValue(
                f"{self.addresses[0]} needs a key. Have its admin run `moorage keys create`, and "
                "give the file to `moorage join`, or name it in MOORAGE_KEY."
            )
        return Endpoint.of(self.dir, self.key, self.addresses)


def _read(given: Mapping[str, object], source: Callable[[str], str]) -> dict[str, Any]:
    values = {key: _READERS[key](value, source(key)) for key, value in given.items()}
    if isinstance(values.get("connect"), tuple):
        values["addresses"] = values.pop("connect")
    if values.keys() & {"dir", "connect", "key", "addresses"}:
        values["remote"] = "connect" not in values and bool(values.keys() & {"key", "addresses"})
    if "connect" in values:
        if "dir" in values:
            raise InvalidValue(f"give {source('dir')} or {source('connect')}, not both")
        if "key" in values:  # Ignoring it would make its holder an admin there.
            raise InvalidValue(
                f"{source('connect')}: {values['connect']} is not a tcp:// address, and "
                f"{source('key')} goes only with one"
            )
        values["dir"] = values.pop("connect")
    return values


def read_toml(path: Path) -> dict[str, Any]:
    """Raises OSError, or InvalidValue."""
    return parse_toml(text_of_file(path.read_bytes(), path), path)


def _from_file(named: str | os.PathLike[str] | None) -> dict[str, Any]:
    path = Path(named).expanduser() if named else _xdg("XDG_CONFIG_HOME", ".config") / "config.toml"
    try:
        table = read_toml(path)
    except OSError as error:
        is_hidden = isinstance(error, PermissionError) and worker_requests.VARIABLE in os.environ
        if named or not (is_hidden or isinstance(error, FileNotFoundError)):
            raise InvalidValue(f"cannot read {path}: {error.strerror}") from None
        return {}
    given: dict[str, object] = {}
    for key, value in table.items():
        if (setting := key.replace("-", "_")) not in _READERS:
            raise InvalidValue(f"{path}: {unknown('setting', key, _READERS)}")
        if given.setdefault(setting, value) != value:
            raise InvalidValue(f"{path}: {setting} is given two values")
    values = _read(given, lambda key: f"{key} in {path}")
    for key in values.keys() & {"dir", "signing_key", "key", "shared", "scratch"}:
        values[key] = str(path.parent / values[key])
    if "pools" in values:
        values["pools"] = tuple(each.beside(path.parent) for each in values["pools"])
    if "web" in values:
        values["web"] = path, values["web"]
    return values | {"file": str(path)}


def load(
    config: str | os.PathLike[str] | None = None, for_worker: bool = False, **given: object
) -> Settings:
    """`given` holds flags or arguments; None means that one was not given.

    The strongest source that names a directory, an address or a key decides which is meant.
    """
    joined = joined_key(for_worker)
    variables = {key: os.environ.get(f"MOORAGE_{key.upper()}") for key in _READERS}
    for key in given.keys() - _READERS.keys():
        raise unknown("setting", key, _READERS)
    values: dict[str, Any] = {
        "dir": default_dir(),
        **({"key": str(joined), "remote": True} if os.path.exists(joined) else {}),
        **_from_file(config or os.environ.get("MOORAGE_CONFIG")),
        **_read({k: v for k, v in variables.items() if v}, lambda key: f"MOORAGE_{key.upper()}"),
        **_read({k: v for k, v in given.items() if v is not None}, str),
    }
    return Settings(**values, given=frozenset(values))
