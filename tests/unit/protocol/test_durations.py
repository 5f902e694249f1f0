import datetime
import time
import tomllib

import numpy as np
import pytest

from moorage import InvalidValue
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.times import parse_start

HOUR, DAY = 3600, 86400
FORMS = {
    5400: (
        *("1h30m", "1H30M", "1h 30min", "1 hour, 30 minutes", "1 hr and 30 mins", "1h30", "90m"),
        *("01:30:00", "1:30:00", "0-01:30", "PT1H30M", "1.5h", "5400", "5_400s", "90\xa0min"),
        datetime.timedelta(minutes=90),
        np.timedelta64(90, "m"),
        tomllib.loads("a = 01:30:00")["a"],
    ),
    DAY + 2 * HOUR: ("1-02:00:00", "1-02", "1-2:00", "26:00:00", "1 day, 2:00:00", "P1DT2H"),
    7 * DAY: ("1w", "1 week", "P1W", "7d"),
    0.25: ("250ms", "0:00:00.25", ".25", 0.25),
}


@pytest.mark.parametrize(("meant", "value"), [(k, v) for k, each in FORMS.items() for v in each])
def test_durations_as_people_write_them(meant, value):
    assert parse_seconds(value, "timeout") == meant


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ("3M", "minutes or months. Write 3min"),
        ("1:30", "1h30m, or 1m30s"),
        ("6 months", "no fixed length"),
        *((each, "not a positive duration") for each in ("30m1h", "1h1h", "1,5h", "P3M", "-1h")),
        *((each, "not a positive duration") for each in ("0s", "1:75:00", "1h 30", "", "9" * 999)),
        (datetime.timedelta(-1), "not a positive duration"),
        (np.timedelta64(5, "ns"), "not a positive duration"),
    ],
)
def test_a_duration_is_not_guessed(value, why):
    with pytest.raises(InvalidValue, match=f"timeout: .*{why}"):
        parse_seconds(value, "timeout")


@pytest.mark.parametrize("delay", ["1h30m", "in 90 minutes", "now+1h30m", "+1.5h"])
def test_a_start_after_a_delay(delay):
    before = time.time()
    start = parse_start(delay, "start_at") / 1000
    assert before - 0.01 <= start - 5400 <= time.time() + 0.01


@pytest.mark.parametrize(("text", "hour"), [("midnight", 0), ("Noon", 12)])
def test_a_start_at_a_named_hour(text, hour):
    start = parse_start(text, "start_at") / 1000
    assert datetime.datetime.fromtimestamp(start).time() == datetime.time(hour)
    assert -60 < start - time.time() <= 25 * 3600


@pytest.mark.parametrize("text", ["9:05", "09:05:00", "9:05 am", "tomorrow 9:05", "2099-1-5 9:05"])
def test_a_start_at_a_time_of_day(text):
    start = datetime.datetime.fromtimestamp(parse_start(text, "start_at") / 1000)
    assert start.time() == datetime.time(9, 5)
    assert start > datetime.datetime.now() - datetime.timedelta(minutes=1)
