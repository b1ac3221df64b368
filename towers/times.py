"""One reading of a time, for files and requests alike. Requests come through here, so ISO 8601 and numbers go first."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any

from towers.errors import InputError
from towers.values import as_number

DAY = 86_400.0
EPOCH_UNITS = ((1e11, 1.0), (1e14, 1e3), (1e17, 1e6), (1e20, 1e9))
"""An epoch time below each bound has that many ticks a second. 1e11 is the year 5138 in seconds, and 1973 in ms."""
COMPACT_RANGES = ((1970e4, 2100e4), (1970e8, 2100e8), (1970e10, 2100e10))
"""Where a whole number may be a date written YYYYMMDD, YYYYMMDDhhmm or YYYYMMDDhhmmss."""

_NUMERIC_DATE = re.compile(
    r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})(?:(?:T|,? +)([0-9]{1,2}(?::| ?[apAP]).*))?"
)
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name: number for number, whole in enumerate(_MONTHS.split(), 1) for name in (whole, whole[:3])}
_NAMED_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun|(?:mon|tues|wednes|thurs|fri|satur|sun)day),? )?"
    r"(?:([0-9]{1,2})(?:st|nd|rd|th)? ([a-z]+)|([a-z]+) ([0-9]{1,2})(?:st|nd|rd|th)?),? ([12][0-9]{3})"
    r"(?:,? (?:at )?([0-9]{1,2}(?::| ?[ap]m).*))?",
    re.IGNORECASE,
)
_CLOCK = re.compile(
    r"(?:(?<=/[0-9]{4}):|(?<![-+:0-9]))([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])(?::([0-5][0-9](?:[.,][0-9]+)?))?(?![0-9:])"
)
_HALF_DAY = re.compile(r"(?<![a-z])[ap](?:\.?m|\b)", re.IGNORECASE)
# Names beside an offset, which dateutil refuses or misreads: it takes GMT+1 for an hour behind.
_ZONE_NAMES = re.compile(r"(?:GMT|UTC)(?=[-+][0-9])|(?: UTC|(?<=[mM])Z| \([A-Za-z ]+\)|\[[\w/+-]+\])$")
_DEFAULTS = (datetime(2000, 1, 1, 0), datetime(2004, 3, 2, 1))
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)


def as_time(value: Any, *, end_of_day: bool = False, day_first: bool | None = None) -> float | None:
    """Epoch seconds, or None if the value is missing. A time with no zone is UTC.

    A date alone is its first moment, or with `end_of_day` the next midnight. `day_first` settles `01/02/2024`.
    """
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return None
    try:
        if isinstance(value, str):
            value = _read_text(value.strip(), day_first)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            value = _read_number(float(value))
        if isinstance(value, float):
            return value
        if isinstance(value, datetime):
            return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
        if isinstance(value, date):
            return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp() + DAY * end_of_day
    except (ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
    raise InputError(f"{value!r:.80} is not a time: write ISO 8601, such as 2026-01-31T09:30:00Z, or epoch seconds")


def as_iso(text: str, day_first: bool | None = None) -> str:
    """A date such as `31/01/2024 9:30 PM` in ISO 8601, with a clock and zone only if it has them. Other text stays."""
    with suppress(ValueError, OverflowError):
        return _read_spelled(text, day_first).isoformat()
    return text


def _read_number(number: float) -> float | date:
    if abs(number) >= EPOCH_UNITS[-1][0]:
        raise ValueError(number)
    for low, high in COMPACT_RANGES:
        if low <= number < high and number.is_integer():
            digits = str(int(number))
            with suppress(ValueError):
                day = date.fromisoformat(digits[:8])
                return datetime.fromisoformat(f"{day}T{digits[8:]}") if digits[8:] else day
    return next(number / ticks for bound, ticks in EPOCH_UNITS if abs(number) < bound)


def _read_text(text: str, day_first: bool | None) -> float | date:
    if text[4:5] != "-" and (number := as_number(text)) is not None:
        return _read_number(number)
    if text[10:11] not in ("+", "-"):  # fromisoformat would read the zone of 2024-01-31+02:00 as 2 am
        with suppress(ValueError):
            return (date if len(text) <= len("2024-01-31") else datetime).fromisoformat(text)
    return _read_spelled(text, day_first)


def _read_spelled(text: str, day_first: bool | None) -> date:
    """dateutil is slow, so it gets the text with a clock of 0:00, which all of a day's rows then share."""
    if not (clock := _CLOCK.search(text)):
        return _parse(text, day_first)
    start = _parse(f"{text[: clock.start()]}{' ' * clock[0].startswith(':')}0:00{text[clock.end() :]}", day_first)
    if (hours := int(clock[1])) >= 12 and _HALF_DAY.search(text):
        hours -= 12  # 0:00 PM is noon already
    return start + timedelta(0, hours * 3600 + int(clock[2]) * 60 + float((clock[3] or "0").replace(",", ".")))


@lru_cache(maxsize=1 << 14)
def _parse(text: str, day_first: bool | None) -> date:
    """Where the day is plain, dateutil gets only the clock and the zone, which many days then share."""
    if match := _NUMERIC_DATE.fullmatch(text):
        return _on_day(_numeric_day(match, day_first), match[5])
    if (match := _NAMED_DATE.fullmatch(text)) and (month := _MONTH_NUMBERS.get((match[2] or match[3]).lower())):
        return _on_day(date(int(match[5]), month, int(match[1] or match[4])), match[6])
    return _parse_any(text)


def _on_day(day: date, clock: str | None) -> date:
    return _parse_any(f"1 Jan 2000 {clock}") + (day - date(2000, 1, 1)) if clock else day


@lru_cache(maxsize=1 << 10)
def _parse_any(text: str) -> date:
    """dateutil fills in what is absent, which two different defaults bring to light."""
    if len(text) > 80 or not _MONTH_NAME.search(text):
        raise ValueError(text)
    from dateutil import parser

    one, other = (parser.parse(_ZONE_NAMES.sub("", text), default=default, tzinfos=_zone) for default in _DEFAULTS)
    if one.date() != other.date():
        raise ValueError(text)
    return one if one.hour == other.hour else one.date()


def _numeric_day(match: re.Match[str], day_first: bool | None) -> date:
    """Not left to dateutil, which swaps the day and the month of any date that does not fit the order it is given."""
    first, mark, second, third, _ = match.groups()
    a, b = int(first), int(second)
    if len(first) == 4:
        return date(a, b, int(third))
    if day_first is None and a != b and 0 < a <= 12 and 0 < b <= 12 and mark != ".":  # points put the day first
        raise InputError(
            f"{match.string[: match.end(4)]!r} could have the day or the month first: write it year first, such as "
            "2026-01-31, or for a file set read.day_first to true or false"
        )
    order = "%d %m" if (b <= 12 if day_first is None else day_first) else "%m %d"
    return datetime.strptime(f"{first} {second} {third}", f"{order} {'%y' if len(third) == 2 else '%Y'}").date()


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is None and name is not None:  # CST and IST each name several zones
        raise ValueError(name)
    return None if offset is None else timezone(timedelta(seconds=offset))
