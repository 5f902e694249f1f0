import pytest

from moorage import InvalidValue
from moorage.audit.time_ranges import Period
from moorage.simulation.inputs.tables import Sheet
from moorage_protocol.format.dates import utc
from moorage_protocol.format.times import parse_time
from tests.unit.runtime.audit.logs import START


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2026-01-31", "2026-01-31T00:00:00.000Z"),
        ("2026-01-31 18:15", "2026-01-31T18:15:00.000Z"),
        (" 2026-01-31t18:15:46.68z ", "2026-01-31T18:15:46.680Z"),
        ("2026-01-31 18:15 UTC", "2026-01-31T18:15:00.000Z"),
        ("2026-01-31T18:15+01:00", "2026-01-31T17:15:00.000Z"),
        ("2026/01/31 18:15:00 +0100", "2026-01-31T17:15:00.000Z"),
        ("20260131T181546Z", "2026-01-31T18:15:46.000Z"),
        ("2026-1-5", "2026-01-05T00:00:00.000Z"),
        ("2026-12", "2026-12-01T00:00:00.000Z"),
        ("2024-01-31 9:05", "2024-01-31T09:05:00.000Z"),
        ("Jan 5, 2026 12:30 AM", "2026-01-05T00:30:00.000Z"),
        ("5th January 2026 at 9pm", "2026-01-05T21:00:00.000Z"),
        ("2026-W05-6", "2026-01-31T00:00:00.000Z"),
        ("2026", "2026-01-01T00:00:00.000Z"),
        ("1 week ago", "2023-11-07T22:13:20.000Z"),
        ("an hour ago", "2023-11-14T21:13:20.000Z"),
        ("3 months ago", "2023-08-14T22:13:20.000Z"),
        ("1y", "2022-11-14T22:13:20.000Z"),
        ("now-1h30m", "2023-11-14T20:43:20.000Z"),
        ("yesterday 18:00", "2023-11-13T18:00:00.000Z"),
        ("2h", "2023-11-14T20:13:20.000Z"),
        ("1.5 days ago", "2023-11-13T10:13:20.000Z"),
        ("yesterday", "2023-11-13T00:00:00.000Z"),
        ("0001-01-01", "1970-01-01T00:00:00.000Z"),
    ],
)
def test_times_as_people_write_them(text, meant):
    assert utc(parse_time(text, "--since", START)) == meant


@pytest.mark.parametrize(
    "text",
    [
        "",
        "90",
        "3600",
        "1800",
        "today 09:00-17:00",
        "01/02/2026",
        "2026-02-30",
        "2 fortnights",
        "-2h",
        "01:30:00",
    ],
)
def test_what_is_not_plainly_a_time_is_refused(text):
    with pytest.raises(InvalidValue, match=r"--since: .* is not a time"):
        parse_time(text, "--since")


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-31+01:00",
        "2026-01-31 18.15",
        "2026-01-31 10-11",
        "2026-01-31T18:15.5",
        "1801011512345",
    ],
)
def test_what_python_would_misread_is_refused_in_flags_and_in_traces(text):
    with pytest.raises(InvalidValue, match="is not a time"):
        parse_time(text, "--since")
    with pytest.raises(InvalidValue, match=r"is not a time|is too large"):
        Sheet("", (), ["arrival"]).time({"arrival": text}, "arrival")


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("3M", "minutes or months"),
        ("3M ago", "minutes or months"),
        ("5.1.2026", "day or the month"),
    ],
)
def test_a_time_with_two_readings_is_refused_with_both(text, readings):
    with pytest.raises(InvalidValue, match=readings):
        parse_time(text, "--since")


def test_an_empty_period_is_refused():
    with pytest.raises(InvalidValue, match="start of that day"):
        Period.parse("2026-01-31", "2026-01-31")
