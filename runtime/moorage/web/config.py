"""The [web] table of the settings: where to listen, who may ask, and which models they may name."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moorage.client.chat import chat_options
from moorage.client.jobs.options import several
from moorage.client.jobs.terms import read_needs
from moorage.settings import Settings, read_name, read_table, read_tenant
from moorage.web.access import digest
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.units import parse_bytes
from moorage_protocol.format.values import read_count, read_flag, read_text
from moorage_protocol.limits import MIB
from moorage_protocol.model.tenants import OTHERS

_SHORTEST_KEY = 16
_SECRET = ("key", "sha256", "env")
_RATES = ("requests_per_minute", "tokens_per_minute")
_MODEL = (
    "checkpoint",
    "needs",
    "keep_loaded",
    "embeddings",
    "optional",
    *chat_options.ChatOptions.__annotations__,
)


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    name: str
    """The log has it for each request."""
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    """Zero is no limit."""


@dataclass(frozen=True)
class Served:
    alias: str
    checkpoint: str
    options: Mapping[str, Any] = field(default_factory=dict)
    needs: Needs = field(default_factory=Needs)
    kept_for: tuple[str, ...] = ()
    """The tenants that always have an engine of it."""
    embeds: bool = False
    is_optional: bool = False
    """The server starts even if it cannot be served yet."""


@dataclass(frozen=True)
class WebConfig:
    host: str = "127.0.0.1"
    port: int = 8470
    hosts: tuple[str, ...] = ()
    max_body: int = 8 * MIB
    metrics_token: bytes | None = None
    keys: Mapping[bytes, ApiKey] = field(default_factory=dict)
    """Secrets are held only as their digests."""
    models: Mapping[str, Served] = field(default_factory=dict)

    def serving(self, names: Iterable[str], key: str, tenant: str) -> "WebConfig":
        """With one more key, and these models loaded for it. A name may be a listed alias."""
        models = dict(self.models)
        for name in names:
            served = models.get(name) or _model(name, {}, Path(), (), "--model")
            if served.options.get("min_replicas") == 0:
                raise InvalidValue(f"--model keeps {name} loaded, and its min_replicas is 0")
            kept_for = tuple(sorted({*served.kept_for, tenant}))
            models[name] = dataclasses.replace(served, kept_for=kept_for)
        keys = {**self.keys, digest(key): ApiKey(tenant, "printed")}
        return dataclasses.replace(self, keys=keys, models=models)


def _table(value: object, known: Iterable[str], where: str) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, item in read_table(value, where).items():
        if (name := key.replace("-", "_")) not in known:
            hint = " Put a name that has a dot in quotes." * isinstance(item, Mapping)
            raise InvalidValue(f"{where}: {unknown('setting', key, known)}{hint}")
        if table.setdefault(name, item) != item:
            raise InvalidValue(f"{where}: {name} is given two values")
    return table


def _secret(table: Mapping[str, object], where: str) -> bytes:
    """No message here repeats a value, which could be a secret in the wrong place."""
    given = [(form, table[form]) for form in _SECRET if form in table]
    if len(given) != 1 or not isinstance(given[0][1], str):
        raise InvalidValue(f"{where}: give exactly one of key, sha256 and env, as text")
    form, text = given[0][0], given[0][1].strip()
    if form == "sha256":
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text) or bytes.fromhex(text) == digest(""):
            raise InvalidValue(f"{where}: sha256 must be the 64 hex digits of a key's SHA-256")
        return bytes.fromhex(text)
    if form == "env" and not (text := os.environ.get(text, "").strip()):
        raise InvalidValue(f"{where}: the variable that env names is not set, or is empty")
    if len(text) < _SHORTEST_KEY or not re.fullmatch(r"[!-~]+", text):
        raise InvalidValue(
            f"{where}: a key must be {_SHORTEST_KEY} or more ASCII characters, without spaces. "
            "`openssl rand -hex 24` makes one."
        )
    return digest(text)


def _rate(value: object, where: str) -> int:
    if not (count := read_count(value, where)):
        raise InvalidValue(f"{where}: give 1 or more, or leave it out for no limit")
    return count


def _keys(value: object, default: str, where: str) -> dict[bytes, ApiKey]:
    if not isinstance(value, list):
        raise InvalidValue(f"{where}: begin each key with [[web.keys]], in double brackets")
    keys: dict[bytes, ApiKey] = {}
    for number, entry in enumerate(value, 1):
        place = f"entry {number} of {where}"
        table = _table(entry, (*ApiKey.__annotations__, *_SECRET), place)
        tenant = read_tenant(table.get("tenant", default), f"tenant of {place}")
        if tenant == OTHERS:
            raise InvalidValue(f"{place}: a key belongs to one tenant, so name it")
        secret = _secret(table, place)
        unnamed = keys[secret].name if secret in keys else f"{tenant[:90]}-{number}"
        name = read_name(table.get("name", unnamed), f"name of {place}")
        rates = {rate: _rate(table[rate], f"{rate} of {place}") for rate in _RATES if rate in table}
        if digest(name) == secret:
            raise InvalidValue(f"{place}: a key's name is logged, so it must not be the key")
        if any(other.name == name for known, other in keys.items() if known != secret):
            raise InvalidValue(f"{place}: another key has the name {name}")
        if keys.setdefault(secret, key := ApiKey(tenant, name, **rates)) != key:
            other = "tenant" if keys[secret].tenant != tenant else "entry"
            raise InvalidValue(f"{place}: another {other} has the same key")
    return keys


def _kept_for(value: object, tenants: tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(value, list):
        return tenants if read_flag(value, "keep_loaded") else ()
    for tenant in value:
        if tenant not in tenants:
            raise InvalidValue(
                f"keep_loaded: no key belongs to the tenant {tenant!r}. "
                f"[[web.keys]] names {', '.join(tenants) or 'none'}."
            )
    return tuple(sorted(set(value)))


def _model(alias: str, value: object, folder: Path, tenants: tuple[str, ...], where: str) -> Served:
    options = _table(value, _MODEL, where)
    try:
        checkpoint = options.pop("checkpoint", alias)
        if isinstance(checkpoint, str) and checkpoint:
            beside = os.path.join(folder, checkpoint)
            if checkpoint.startswith(".") or os.path.exists(beside):
                checkpoint = os.path.abspath(beside)
        needs = read_needs(options.pop("needs", Needs()))
        is_optional = read_flag(options.pop("optional", False), "optional")
        kept = options.pop("keep_loaded", None)
        if embeds := read_flag(options.pop("embeddings", False), "embeddings"):
            chat_options.embedding(checkpoint, "checked", options)
        opening, serving = chat_options.chat(checkpoint, None, (), options)
        kept_for = _kept_for(bool(serving.min_replicas) if kept is None else kept, tenants)
        if kept_for and serving.min_replicas == 0:
            raise InvalidValue("keep_loaded contradicts min_replicas = 0. Give one.")
        return Served(
            read_text(alias, "alias"), opening.model, options, needs, kept_for, embeds, is_optional
        )
    except InvalidValue as error:
        raise InvalidValue(f"{where}: {error}") from None


def read(chosen: Settings) -> WebConfig:
    if chosen.web is None:
        return WebConfig()
    path, given = chosen.web

    def at(key: str) -> str:
        return f"web.{key} in {path}"

    table = _table(given, WebConfig.__annotations__, f"[web] in {path}")
    if "host" in table:
        table["host"] = read_text(table["host"], at("host"))
    if "port" in table:
        table["port"] = read_count(table["port"], at("port"))
        if table["port"] > 65535:
            raise InvalidValue(f"{at('port')}: the highest is 65535")
    if "max_body" in table:
        table["max_body"] = parse_bytes(table["max_body"], at("max_body"))
        if table["max_body"] < 1024:
            raise InvalidValue(f"{at('max_body')}: give 1KiB or more")
    table["hosts"] = tuple(read_text(h, at("hosts")) for h in several(table.get("hosts", ())))
    table["keys"] = keys = _keys(table.get("keys", []), chosen.tenant, at("keys"))
    if (token := table.get("metrics_token")) is not None:
        where = at("metrics_token")
        forms = _table(token, _SECRET, where) if isinstance(token, Mapping) else {"key": token}
        table["metrics_token"] = _secret(forms, where)
        if table["metrics_token"] in keys:
            raise InvalidValue(f"{where}: it is also an API key. Give it a secret of its own.")
    tenants = tuple(sorted({key.tenant for key in keys.values()}))
    table["models"] = {
        alias: _model(alias, entry, path.parent, tenants, at(f"models.{alias}"))
        for alias, entry in read_table(table.get("models", {}), at("models")).items()
    }
    return WebConfig(**table)
