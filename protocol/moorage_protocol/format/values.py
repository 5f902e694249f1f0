"""Flags, counts, text and labels, from a program, a file or a command line.

Each reader takes the value, and the name by which its error calls it.
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text import is_one_line, normal
from moorage_protocol.record import Pairs

Reader = Callable[[Any, str], object]
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def read_flag(value: object, name: str) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise InvalidValue(f"{name}: {value!r} is neither true nor false")
    return truth


def read_count(value: Any, name: str) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = -1
    if isinstance(value, bool) or not 0 <= number < 1 << 32:
        raise InvalidValue(f"{name}: {value!r} is not a whole number of 0 or more")
    return number


def read_text(value: object, name: str) -> str:
    if not isinstance(value, str) or len(value) > 256 or not is_one_line(value):
        raise InvalidValue(f"{name}: {value!r} is not a short line of text")
    return value.strip()


def read_title(value: object, name: str) -> str:
    """Text that is looked up again, and so is kept in one spelling."""
    return normal(read_text(value, name))


def read_items(value: object, name: str) -> list[Any]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Iterable):
        raise InvalidValue(f"{name}: expected one value or a list of them, not {value!r}")
    return list(value)


def read_labels(value: object, name: str) -> Pairs:
    """A mapping, or "key=value" items. A bare key has the value ""."""
    labels: dict[str, str] = {}
    for item in value.items() if isinstance(value, Mapping) else read_items(value, name):
        pair = (
            re.split("[=:]", item, maxsplit=1) if isinstance(item, str) else read_items(item, name)
        )
        key, *rest = [read_title(str(part), name) for part in pair] or [""]
        if not key or len(rest) > 1:
            raise InvalidValue(f"{name}: {item!r} is not of the form key=value")
        if labels.setdefault(key, "".join(rest)) != "".join(rest):
            raise InvalidValue(f"{name}: {key!r} is given two values")
    return tuple(sorted(labels.items()))
