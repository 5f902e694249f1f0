"""Reading the options that can also be changed after a submission."""

import math
import operator
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict

from moorage.client.connection.io_thread import ClientConnection
from moorage.client.jobs.cluster_needs import sized
from moorage_protocol.capabilities.kernel_requirements import RequiredCapabilities
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.times import parse_start
from moorage_protocol.format.values import read_count, read_flag
from moorage_protocol.wire.messages import Update


def read_needs(value: object, option: str = "needs") -> Needs:
    if isinstance(value, Needs):
        return value
    if isinstance(value, str):
        return Needs.parse(value)
    if isinstance(value, RequiredCapabilities):
        return Needs.of(value)
    if isinstance(value, Mapping):
        return Needs(**value)
    raise InvalidValue(f"{option}: expected Needs(...), not {value!r}")


def read_priority(value: Any, option: str) -> int:
    if not hasattr(value, "__index__") or not -(1 << 31) <= operator.index(value) < 1 << 31:
        raise InvalidValue(f"{option}: {value!r} is not a 32-bit whole number")
    return operator.index(value)


class Terms(TypedDict, total=False):
    priority: int
    needs: Needs | str
    start_at: datetime | timedelta | str | None
    timeout: float | timedelta | str | None
    retries: int
    hold: bool
    throttle: int


def _milliseconds(value: object, option: str) -> int:
    return math.ceil(parse_seconds(value, option) * 1000)


_FIELDS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "priority": ("priority", read_priority),
    "needs": ("needs", read_needs),
    "start_at": ("start_ms", parse_start),
    "timeout": ("timeout_ms", _milliseconds),
    "retries": ("retries", read_count),
    "hold": ("held", read_flag),
    "throttle": ("throttle", read_count),
}


def update_of(job: str, terms: Mapping[str, object], connection: ClientConnection) -> Update:
    changes: dict[str, Any] = {}
    for term, value in terms.items():
        if term not in _FIELDS:
            raise unknown("thing to update", term, _FIELDS)
        field, read = _FIELDS[term]
        is_lifted = term in ("timeout", "start_at") and value in (None, "none")
        changes[field] = 0 if is_lifted else read(value, term)
    if "needs" in changes:
        changes["needs"] = sized(changes["needs"], connection)
    return Update((job,), **changes)
