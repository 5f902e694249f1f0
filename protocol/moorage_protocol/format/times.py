"""Dates and moments, as people write them."""

import calendar
import re
import time
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.durations import MONTHS, Unclear, seconds_in

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_MS = 253_402_300_799_999
_LONGEST_TEXT = 100
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_NUMBERS = {
    word: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for word in (name, name[:3], name[:4])
}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_DATES = (
    r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    rf"{_DAY}[ -](?P<month>[a-z]+)\.?[ -](?P<year>\d{{4}})",
    rf"(?P<month>[a-z]+)\.? {_DAY},? (?P<year>\d{{4}})",
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)$",
    r"(?P<year>19[7-9]\d|20\d\d)(?P<month>)$",
    r"(?P<month>[a-z]+)\.? (?P<year>\d{4})$",
)
_CLOCK = (
    r"(\d\d?)(?::?(\d\d)(?::?(\d\d(?:[.,]\d+)?))?)? ?([ap]m)?"
    r" ?(?:(z|utc|gmt)|(?:utc|gmt)?([+-]\d\d(?::?\d\d)?))?"
)
"""`fromisoformat` alone takes any fraction for one of a second, and so reads 18.15 as 18:00."""
_NAMED_CLOCKS = {"midnight": "0", "noon": "12"} | dict.fromkeys(("z", "utc", "gmt"), "0z")
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}


def _words(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(text)
    return " ".join(text.lower().split())


def _clock(text: str) -> time_of_day:
    if not (found := re.fullmatch(_CLOCK, _NAMED_CLOCKS.get(text, text))):
        raise ValueError(text)
    hour, minute, second, half, is_utc, offset = found.groups()
    if half and not 1 <= int(hour) <= 12:
        raise ValueError(text)
    if offset and not (minute and -12 <= int(offset[:3]) <= 14):  # As in 18-15 or 9:00-17:00.
        raise ValueError(text)
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    zone = "Z" if is_utc else offset or ""
    return time_of_day.fromisoformat(f"{hours:02}:{minute or '00'}:{second or '00'}{zone}")


def _on(day: date, rest: str) -> datetime:
    """With the time of day that `rest` gives after a T or a space, if it gives one."""
    if not (found := re.fullmatch(r"(?:(?:t|,? at |,? )(.+))?", rest)):
        raise ValueError(rest)
    return datetime.combine(day, _clock(found[1] or "0"))


def read_date(written: str) -> datetime:
    """It has a zone only if the text has. A month or a year is its start. Raises `ValueError`."""
    text = _words(written)
    if week := re.match(r"\d{4}-?w\d\d(-?\d)?", text):
        return _on(date.fromisoformat(week[0].upper()), text[week.end() :])
    for pattern in _DATES:
        if found := re.match(pattern, text):
            parts = found.groupdict()
            month = _MONTH_NUMBERS.get(parts["month"]) or int(parts["month"] or 1)
            day = date(int(parts["year"]), month, int(parts.get("day", 1)))
            return _on(day, text[found.end() :])
    if re.match(r"\d\d?([-/.])\d\d?\1\d\d", text):
        raise Unclear("may have the day or the month first. Put the year first, as in 2026-01-31")
    raise ValueError(text)


def date_micros(text: str) -> int:
    """Since 1970, in UTC unless it has a zone. Raises `ValueError`."""
    return _micros(read_date(text))


def _micros(when: datetime) -> int:
    return (when.replace(tzinfo=when.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _named_day(text: str, today: date) -> datetime:
    """A date, or one of the days around today."""
    if found := re.fullmatch(rf"({'|'.join(_DAYS_FROM_TODAY)})(.*)", _words(text)):
        return _on(today + timedelta(days=_DAYS_FROM_TODAY[found[1]]), found[2])
    return read_date(text)


def _moved(start: datetime, length: str, sign: int) -> datetime:
    """By a duration that has its unit, or by months or years of the calendar."""
    length = re.sub(r"(?i)^(an?|one) ", "1 ", length.strip())
    if (found := re.fullmatch(r"(\d{1,6}) ?([a-z]+)", _words(length))) and found[2] in MONTHS:
        months = start.year * 12 + start.month - 1 + sign * int(found[1]) * MONTHS[found[2]]
        year, month = max(months // 12, 1), months % 12 + 1
        return start.replace(year, month, min(start.day, calendar.monthrange(year, month)[1]))
    if not re.search("[a-zA-Z]", length):
        raise ValueError(length)
    seconds = min(float(seconds_in(length)), 1e10)
    return datetime.fromtimestamp(start.timestamp() + sign * seconds, start.tzinfo)


def _past(text: str, present: datetime) -> datetime:
    if text.lower() == "now":
        return present
    if age := re.fullmatch(r"(?is)now ?-(.+)|(.+) ago", text):
        return _moved(present, age[1] or age[2], -1)
    try:
        return _named_day(text, present.date())
    except Unclear:
        raise
    except ValueError:
        return _moved(present, text, -1)


def _future(text: str, present: datetime) -> datetime:
    if text.lower() == "now":
        return present
    if delay := re.fullmatch(r"(?is)(?:in |now ?\+|\+)(.+)", text):
        return _moved(present, delay[1], 1)
    if re.fullmatch(r"\d\d?(:\d\d.*| ?[ap]m.*)|midnight|noon", _words(text)):
        clock = _clock(_words(text))
        present = present.astimezone(clock.tzinfo) if clock.tzinfo else present
        today = datetime.combine(present, clock)
        return today + timedelta(days=today <= present)
    if re.fullmatch(r"\d{1,4}", text):  # More likely seconds or a time of day than a year.
        raise ValueError(text)
    try:
        return _named_day(text, present.date())
    except Unclear:
        raise
    except ValueError:
        return _moved(present, text, 1)


def _refusal(what: str, value: object, error: Exception, examples: str) -> InvalidValue:
    why = f": it {error}" if isinstance(error, Unclear) else f". Give {examples}"
    return InvalidValue(f"{what}: {value!r} is not a time{why}.")


def parse_time(text: str, what: str, present_ms: int | None = None) -> int:
    """Milliseconds since 1970, from a date in UTC unless it has a zone, or from an age."""
    present_ms = time.time_ns() // 1_000_000 if present_ms is None else present_ms
    try:
        when = _past(text.strip(), _EPOCH + timedelta(milliseconds=present_ms))
    except (ValueError, OverflowError) as error:
        examples = (
            "a date such as 2026-01-31, a time such as 2026-01-31T18:15 (UTC) or "
            "2026-01-31T18:15+01:00, or an age such as 2h or 7d"
        )
        raise _refusal(what, text, error, examples) from None
    return min(max(_micros(when) // 1000, 0), _LAST_MS)


def parse_start(value: object, what: str) -> int:
    """Milliseconds since 1970, from a delay or a time. The default zone is this host's."""
    try:
        if isinstance(value, timedelta):
            when = datetime.now(UTC) + value
        else:
            when = _future(value.strip(), datetime.now()) if isinstance(value, str) else _at(value)
        return max(round(when.timestamp() * 1000), 0)
    except (ValueError, OverflowError) as error:
        examples = "one such as 18:30 or 2027-01-31T18:30, or a delay such as 2h"
        raise _refusal(what, value, error, examples) from None


def _at(value: object) -> datetime:
    if not isinstance(value, date):
        raise ValueError(value)
    return value if isinstance(value, datetime) else datetime.combine(value, time_of_day())
