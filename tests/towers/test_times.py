import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from unittest import mock

import pytest
from dateutil import parser
from hypothesis import given
from hypothesis import strategies as st

from towers.errors import InputError
from towers.times import as_time

MIDNIGHT = 1706659200  # 2024-01-31T00:00:00Z
EVENING = MIDNIGHT + 21 * 3600 + 30 * 60


@pytest.mark.parametrize(
    "value",
    [
        "2024-01-31T21:30:00Z",
        " 2024-01-31 21:30 ",
        "2024-01-31T23:30:00+02:00",
        "2024-01-31 16:30:00-05",
        "2024-01-31 21:30:00.000000000",
        "2024-01-31 21:30:00 UTC",
        "2024-01-31 22:30:00 +0100",
        "2024-01-31 22:30:00 +01:00 UTC",
        "2024-01-31T22:30:00+01:00[Europe/Paris]",
        "20240131T213000Z",
        "20240131213000",
        "2024/1/31 21:30",
        "31.01.2024, 21:30",
        "31/01/24 21:30",
        "1/31/2024 9:30:00 PM",
        "1/31/2024 9:30\N{NARROW NO-BREAK SPACE}pm",
        "31 Jan 2024 21:30",
        "January 31st, 2024 at 9:30 pm",
        "Wed, 31 Jan 2024 21:30:00 GMT",
        "Wed Jan 31 2024 22:30:00 GMT+0100 (Central European Standard Time)",
        "31/Jan/2024:21:30:00 +0000",
        *(EVENING * ticks for ticks in (1, 1.0, 10**3, 10**6, 10**9)),
        str(EVENING),
        f"{EVENING}000",
        "1.7067366E+09",
        datetime(2024, 1, 31, 21, 30),
        datetime(2024, 1, 31, 22, 30, tzinfo=timezone(timedelta(hours=1))),
    ],
)
def test_spellings_of_one_moment(value):
    assert as_time(value) == as_time(value, end_of_day=True) == EVENING


@pytest.mark.parametrize(
    "value",
    ["2024-01-31", "2024/01/31", "31.1.2024", "1/31/24", "31-Jan-24", "Jan 31, 2024", 20240131, date(2024, 1, 31)],
)
def test_a_date_alone_starts_at_its_first_moment_and_ends_after_its_last(value):
    assert (as_time(value), as_time(value, end_of_day=True)) == (MIDNIGHT, MIDNIGHT + 86400)


def test_twelve_on_the_clock():
    hours = {
        "12:00 AM": 0,
        "12:00 AMZ": 0,
        "12:30 a": 0.5,
        "12 PM": 12,
        "12:30 p.m.": 12.5,
        "13:00 PM": 13,
        "24:00": 24,
    }
    assert {clock: (as_time(f"1/31/2024 {clock}") - MIDNIGHT) / 3600 for clock in hours} == hours


@pytest.mark.parametrize("value", [None, "", "  ", float("nan")])
def test_missing(value):
    assert as_time(value) is None


@pytest.mark.parametrize(
    "value",
    [
        "soon",
        "21:30",
        "2024-02-30",
        "13/13/2024",
        "31/01/2024 24:30",
        "31/01/2024 9:61",
        "May",
        "Jan 2024",
        "31 Jan",
        "31 Jan 2024 21:30 CST",
        "2024-01-31+02:00",
        True,
        [1],
        1e300,
        float("inf"),
        10**400,
        "0000-00-00",
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_not_a_whole_time_is_refused(value):
    with pytest.raises(InputError, match="is not a time"):
        as_time(value)


def test_the_order_of_day_and_month_is_never_guessed():
    with pytest.raises(InputError, match=r"read\.day_first"):
        as_time("01/02/2024")
    assert as_time("01/02/2024", day_first=True) == as_time("01.02.2024") == MIDNIGHT + 86400
    assert as_time("01/02/2024", day_first=False) == MIDNIGHT - 29 * 86400


@given(st.datetimes(timezones=st.just(UTC)))
def test_iso_round_trip(moment):
    assert as_time(moment.isoformat()) == moment.timestamp()


@given(st.lists(st.sampled_from(["2024", "-", "/", ".", "01", "99", " ", "T", ":", "+", "Jan", "pm", "Z", "9" * 20])))
def test_any_text_is_a_time_or_an_input_error(pieces):
    try:
        assert as_time("".join(pieces)) is not None or not "".join(pieces).strip()
    except InputError as error:
        assert "time" in str(error) or "day_first" in str(error)


def test_the_request_path_loads_no_large_library():
    code = "import sys, towers.times; sys.exit(bool({'pyarrow', 'torch', 'numpy', 'dateutil'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "form", ["%d %B %Y", "%b %d, %Y %I:%M %p", "%a, %d %b %Y %H:%M:%S +0230", "%A, %B %dth, %Y at %I %p"]
)
def test_many_days_in_words_agree_with_dateutil_and_hardly_call_it(form, monkeypatch):
    texts = [(datetime(1990, 1, 1) + timedelta(hours=941 * step, minutes=step)).strftime(form) for step in range(400)]
    expected = [read.replace(tzinfo=read.tzinfo or UTC).timestamp() for read in map(parser.parse, texts)]
    monkeypatch.setattr(parser, "parse", mock.Mock(wraps=parser.parse))
    assert [*map(as_time, texts)] == expected
    assert parser.parse.call_count <= 2 * 24
