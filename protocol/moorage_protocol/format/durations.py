"""Lengths of time, as people, Slurm, Python and ISO 8601 write them."""

import datetime
import math
import re
from decimal import Decimal

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import is_number

_UNITS = {
    word: Decimal(size)
    for words, size in (
        ("ms msec millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w wk wks week weeks", "604800"),
    )
    for word in words.split()
}
MONTHS = dict.fromkeys(("mo", "mon", "month", "months"), 1) | dict.fromkeys(
    ("y", "yr", "yrs", "year", "years"), 12
)
"""The units that only a calendar can measure, in months."""
_LONGEST_TEXT = 100
_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)"
_PART = rf"({_NUMBER}) ?([a-z]+)(?:, | and |, and | ?)"
_CLOCK = r"(?:(\d+)(?:-| ?d ?| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)"
_SLURM_DAYS = r"(\d+)-([01]?\d|2[0-3])(?::([0-5]\d))?()"
_ISO = rf"p((?:{_NUMBER}[wd])*)(?:t((?:{_NUMBER}[hms])+))?"


class Unclear(ValueError):
    """It has several readings. The message names them, and follows the value in a sentence."""


def _sum_of_parts(text: str) -> Decimal:
    parts = re.findall(_PART, text)
    if not parts or re.sub(_PART, "", text):
        raise ValueError(text)
    if any(unit in MONTHS for _, unit in parts):
        raise Unclear("has no fixed length. Give days, as in 30d or 365d")
    sizes = [_UNITS.get(unit, Decimal(0)) for _, unit in parts]
    if not all(sizes) or sizes != sorted(set(sizes), reverse=True):
        raise ValueError(text)
    return sum((Decimal(number) * _UNITS[unit] for number, unit in parts), Decimal(0))


def seconds_in(written: str) -> Decimal:
    """Zero or more, exactly. A bare number is seconds. Raises `ValueError`, or `Unclear`."""
    text = " ".join(written.lower().split())
    if len(text) > _LONGEST_TEXT:
        raise ValueError(text)
    if re.fullmatch(_NUMBER, text):
        return Decimal(text)
    if found := re.fullmatch(rf"\s*({_NUMBER})\s*M\s*", written):
        raise Unclear(f"may be minutes or months. Write {found[1]}min, or give days")
    if found := re.fullmatch(r"(\d+):([0-5]\d)", text):
        first, second = int(found[1]), int(found[2])
        raise Unclear(f"may be {first}h{second}m, or {first}m{second}s as in Slurm. Write either")
    if found := re.fullmatch(_CLOCK, text) or re.fullmatch(_SLURM_DAYS, text):
        days, hours, minutes, seconds = (
            Decimal((part or "0").replace(",", ".")) for part in found.groups()
        )
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if found := re.fullmatch(_ISO, text):
        return _sum_of_parts(found[1] + (found[2] or ""))
    return _sum_of_parts(text + "m" if re.fullmatch(r"\d+h[0-5]\d", text) else text)


def _seconds(value: object) -> float:
    if isinstance(value, str | datetime.time):  # TOML reads a bare 01:30:00 as a time of day.
        return float(seconds_in(str(value)))
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if type(value).__name__ == "timedelta64":  # As a float, NumPy's would lose its unit.
        return _seconds(str(value))
    return float(value) if is_number(value) else math.nan  # type: ignore[arg-type]


def parse_seconds(value: object, what: str) -> float:
    """A positive number of seconds, a `timedelta`, or text such as "1h30m" and "1-02:00:00"."""
    try:
        seconds = _seconds(value)
    except Unclear as why:
        raise InvalidValue(f"{what}: {value!r} {why}.") from None
    except (ValueError, OverflowError):
        seconds = math.nan
    if not 0 < seconds <= 1e10:
        raise InvalidValue(
            f"{what}: {value!r} is not a positive duration, such as 90 (seconds), 15m, 2h or 7d."
        )
    return seconds
