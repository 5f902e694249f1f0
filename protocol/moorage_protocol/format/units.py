"""Sizes as people write them, and sizes and durations as they read them."""

import math
import re

from moorage_protocol.errors import InvalidValue

_QUANTITY = re.compile(r"\s*(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*([a-zA-Z]*)\s*")
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)


def parse_bytes(value: object, what: str) -> int:
    """A number of bytes, or text with a unit: GB is 10**9, GiB and plain G are 2**30."""
    size = math.nan
    if isinstance(value, str):
        if (found := _QUANTITY.fullmatch(value)) and found[2].lower() in _BYTES:
            size = float(found[1]) * _BYTES[found[2].lower()]
    elif is_number(value) and float(value).is_integer():  # type: ignore[arg-type]
        size = float(value)  # type: ignore[arg-type]
    if not 0 <= size <= 1 << 53:
        raise InvalidValue(f"{what}: {value!r} is not a size. Give a unit, as in 20GiB or 512MB.")
    return math.ceil(size)


def show_bytes(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"


def show_seconds(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds * 1000:.3g} ms"
