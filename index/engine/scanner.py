"""Lifting the bulk of a request out of its JSON, straight into arrays: the vector, the features and the history.

A JSON library makes a Python object of every number and name, which took half of a request's time. Only the usual
spellings are read here. Anything else, and every fault, stays in the text for pydantic to judge.

A reader takes the place where a value starts, and returns the place after it, or -1 if it is not as usual.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from index.ads import MAX_DIM, MAX_FEATURES, MAX_ID_LENGTH, MAX_MAGNITUDE
from kernels.jit import jit
from towers.names import END

MAX_HISTORY = 10_000
_QUOTE, _BACKSLASH, _OPEN, _CLOSE, _COLON, _COMMA, _OPEN_LIST, _CLOSE_LIST = b'"\\{}:,[]'
_ZERO, _MINUS, _PLUS, _POINT, _EXPONENT, _ZONE = b"0-+.eZ"
_VECTOR, _FEATURES, _USER, _HISTORY, _AD, _TIME, _NULL, _CLOCK = (
    np.frombuffer(word, np.uint8)
    for word in (b'"vector"', b'"features"', b'"user"', b'"history"', b'"ad"', b'"time"', b"null", b"--T::")
)
_TWICE = 0x2222  # a hexadecimal digit counts each of the four keys
_POWERS = 10.0 ** np.arange(64)
_MONTH_STARTS = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_step = register_jitable(_nrt=False, forceinline=True)  # counting references would take longer than the reading


class Lifted(NamedTuple):
    """What was not lifted is empty."""

    rest: np.ndarray  # the body, with `null` in place of each part below
    vector: np.ndarray
    names: np.ndarray  # packed
    weights: np.ndarray
    ads: np.ndarray  # packed
    times: np.ndarray  # NaN where an entry has none


def lift(body: bytes) -> Lifted:
    return Lifted._make(_lift(body))


@_step
def _byte(body: bytes, at: int) -> int:
    return body[np.uint64(at)] if np.uint64(at) < np.uint64(len(body)) else 0


@_step
def _skip_space(body: bytes, at: int) -> int:
    while _byte(body, at) in (32, 10, 13, 9):
        at += 1
    return at


@_step
def _past(body: bytes, at: int, mark: int) -> int:
    """Past one mark of punctuation, and the space around it."""
    if _byte(body, at) == mark and _byte(body, at + 1) > 32:
        return at + 1
    at = _skip_space(body, at)
    return _skip_space(body, at + 1) if _byte(body, at) == mark else -1


@_step
def _starts_with(body: bytes, at: int, word: np.ndarray) -> bool:
    same = 0
    while same < len(word) and _byte(body, at + same) == word[same]:
        same += 1
    return same == len(word)


@_step
def _plain_text(body: bytes, at: int) -> int:
    """Printable ASCII, with no escapes."""
    end = at + 1
    while 32 <= _byte(body, end) < 127 and _byte(body, end) != _QUOTE and _byte(body, end) != _BACKSLASH:
        end += 1
    return end + 1 if _byte(body, at) == _QUOTE and _byte(body, end) == _QUOTE else -1


@_step
def _digits(body: bytes, at: int, value: int) -> tuple[int, int]:
    """A run of digits appended to `value`, which is meaningless past 18 digits in all."""
    while _ZERO <= _byte(body, at) <= _ZERO + 9:
        value, at = 10 * value + _byte(body, at) - _ZERO, at + 1
    return at, value


@_step
def _number(body: bytes, at: int) -> tuple[int, float]:
    """Within two units of float64's last place, which float32 does not see."""
    negative = _byte(body, at) == _MINUS
    first = at + negative
    at, digits = _digits(body, first, 0)
    count, power, zero = at - first, 0, _byte(body, first) == _ZERO
    if not count or (zero and count > 1):
        return -1, 0.0
    if _byte(body, at) == _POINT:
        point = first = at + 1
        while zero and _byte(body, first) == _ZERO:
            first += 1
        at, digits = _digits(body, first, digits)
        count, power = count - zero + at - first, point - at
        if not power:
            return -1, 0.0
    if _byte(body, at) | 32 == _EXPONENT:
        sign = _byte(body, at + 1)
        first = at + 1 + (sign in (_MINUS, _PLUS))
        at, exponent = _digits(body, first, 0)
        if not 0 < at - first < 4:
            return -1, 0.0
        power += -exponent if sign == _MINUS else exponent
    if count > 18 or abs(power) >= len(_POWERS):
        return -1, 0.0
    value = digits / _POWERS[-power] if power < 0 else digits * _POWERS[power]
    return at if value < MAX_MAGNITUDE / 2 else -1, -value if negative else value


@_step
def _moment(body: bytes, first: int) -> tuple[int, float]:
    """`"2026-01-31T09:30:00Z"`, perhaps with a fraction of a second, or ten digits of epoch seconds."""
    at, seconds = _digits(body, first, 0)
    if at - first == 10 and seconds >= 10**9:
        return at, float(seconds)
    at, year = _digits(body, first + 1, 0)
    usual, pairs = _byte(body, first) == _QUOTE and at == first + 5 and 1970 <= year < 2100, 0
    for mark in _CLOCK:
        end, pairs = _digits(body, at + 1, pairs)
        usual, at = usual and _byte(body, at) == mark and end == at + 3, end
    month, day, hour, minute = pairs // 10**8, pairs // 10**6 % 100, pairs // 10**4 % 100, pairs // 100 % 100
    if not (usual and 1 <= month <= 12 and hour < 24 and minute < 60 and pairs % 100 < 60):
        return -1, 0.0
    leap = year % 4 == 0
    if not 1 <= day <= _MONTH_STARTS[month] - _MONTH_STARTS[month - 1] + (leap and month == 2):
        return -1, 0.0
    days = 365 * (year - 1970) + (year - 1969) // 4 + _MONTH_STARTS[month - 1] + (leap and month > 2) + day - 1
    ticks, places = ((days * 24 + hour) * 60 + minute) * 60 + pairs % 100, 0
    if _byte(body, at) == _POINT:
        end, ticks = _digits(body, at + 1, ticks)
        places, at = end - at - 1, end
        if not 0 < places <= 6:
            return -1, 0.0
    return at + 2 if _byte(body, at) == _ZONE and _byte(body, at + 1) == _QUOTE else -1, ticks / _POWERS[places]


@_step
def _copy(target: np.ndarray, filled: int, source: bytes | np.ndarray, start: int, end: int) -> int:
    """Returns how much of `target` is filled then."""
    for place in range(start, end):
        target[filled], filled = source[np.uint64(place)], filled + 1
    return filled


@register_jitable
def _vector(body: bytes, at: int) -> tuple[int, np.ndarray]:
    vector, at = np.empty(min(MAX_DIM, len(body)), np.float32), _past(body, at, _OPEN_LIST)
    for count in range(len(vector)):
        end, vector[count] = _number(body, at)
        at = _past(body, end, _COMMA)
        if at < 0:
            return _past(body, end, _CLOSE_LIST), vector[: count + 1]
    return -1, vector


@register_jitable
def _features(body: bytes, at: int) -> tuple[int, np.ndarray, np.ndarray]:
    weights, names = np.empty(min(MAX_FEATURES, len(body) // 5), np.float32), np.empty(len(body), np.uint8)
    hashes, filled, at = np.empty(len(weights), np.uint64), 0, _past(body, at, _OPEN)
    for count in range(len(weights)):
        end, hashed = _plain_text(body, at), np.uint64(1)
        for place in range(at + 1, end - 1):
            names[filled], filled = body[np.uint64(place)], filled + 1
            hashed = (hashed ^ np.uint64(body[np.uint64(place)])) * np.uint64(0x9E3779B97F4A7C15)
        names[filled], filled, hashes[count] = END, filled + 1, hashed
        end, weights[count] = _number(body, _past(body, end, _COLON))
        at = _past(body, end, _COMMA)
        if at < 0:
            end = _past(body, end, _CLOSE) if _distinct(hashes[: count + 1]) else -1
            return end, names[:filled], weights[: count + 1]
    return -1, names, weights


@register_jitable
def _distinct(hashes: np.ndarray) -> bool:
    """False too if the table is crowded in a way that chance does not explain."""
    slots = np.zeros(4 * len(hashes) + 64, np.uint64)
    for hashed in hashes:
        slot = first = np.int64(hashed >> np.uint64(32)) * 4 * len(hashes) >> 32
        while slots[slot] and slots[slot] != hashed and slot < first + 63:
            slot += 1
        if slots[slot] or not hashed:
            return False
        slots[slot] = hashed
    return True


@register_jitable
def _history(body: bytes, at: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Entries that have the ad first."""
    times, ads = np.empty(min(MAX_HISTORY, len(body) // 8)), np.empty(len(body), np.uint8)
    filled, at = 0, _past(body, at, _OPEN_LIST)
    for count in range(len(times)):
        at = _past(body, at, _OPEN)
        at = _past(body, at + len(_AD), _COLON) if _starts_with(body, at, _AD) else -1
        quoted = _byte(body, at) == _QUOTE
        end = _plain_text(body, at) if quoted else _digits(body, at, 0)[0]
        if not 0 < end - at - 2 * quoted <= MAX_ID_LENGTH or (_byte(body, at) == _ZERO and end > at + 1):
            break
        filled = _copy(ads, filled, body, at + quoted, end - quoted)
        ads[filled], filled, times[count] = END, filled + 1, np.nan
        at = _past(body, end, _COMMA)
        if _starts_with(body, at, _TIME):
            end, times[count] = _moment(body, _past(body, at + len(_TIME), _COLON))
        end = _past(body, end, _CLOSE)
        at = _past(body, end, _COMMA)
        if at < 0:
            return _past(body, end, _CLOSE_LIST), ads[:filled], times[: count + 1]
    return -1, ads, times


@_step
def _any_value(body: bytes, at: int) -> int:
    """It is not checked."""
    depth, quoted = 0, False
    while 0 <= at < len(body):
        byte = _byte(body, at)
        if quoted or byte == _QUOTE:
            quoted, at = quoted != (byte == _QUOTE), at + (byte == _BACKSLASH)
        elif not depth and byte in (_COMMA, _CLOSE):
            return at
        else:
            depth += (byte in (_OPEN, _OPEN_LIST)) - (byte in (_CLOSE, _CLOSE_LIST))
        at += 1
    return -1


@jit()  # it keeps the GIL, which takes longer to win back than this runs
def _lift(body: bytes) -> tuple[np.ndarray, ...]:
    """Nothing is lifted if a key is escaped or repeated, since a later value would then stand for an earlier one."""
    no_floats, no_text, no_times = np.empty(0, np.float32), np.empty(0, np.uint8), np.empty(0)
    vector, names, weights, ads, times = no_floats, no_text, no_floats, no_text, no_times
    rest, filled, copied = np.empty(len(body) + 3 * len(_NULL), np.uint8), 0, 0
    seen, in_user, at = 0, False, _past(body, 0, _OPEN)
    while at >= 0 and not seen & _TWICE:
        value, end = _past(body, _plain_text(body, at), _COLON), -1
        if in_user:
            if _starts_with(body, at, _HISTORY):
                seen += 0x1
                end, ads, times = _history(body, value)
                ads, times = (ads, times) if end >= 0 else (no_text, no_times)
        elif _starts_with(body, at, _VECTOR):
            seen += 0x10
            end, vector = _vector(body, value)
            vector = vector if end >= 0 else no_floats
        elif _starts_with(body, at, _FEATURES):
            seen += 0x100
            end, names, weights = _features(body, value)
            names, weights = (names, weights) if end >= 0 else (no_text, no_floats)
        elif _starts_with(body, at, _USER):
            seen += 0x1000
            inside = _past(body, value, _OPEN)
            if _byte(body, inside) == _QUOTE:
                in_user, at = True, inside
                continue
        if end >= 0 and not seen & _TWICE:
            filled = _copy(rest, filled, body, copied, value)
            filled, copied = _copy(rest, filled, _NULL, 0, len(_NULL)), end
        end = end if end >= 0 else _any_value(body, value)
        if in_user and _past(body, end, _CLOSE) >= 0:
            in_user, end = False, _past(body, end, _CLOSE)
        at = _past(body, end, _COMMA)
        if copied and _past(body, end, _CLOSE) >= 0 and not seen & _TWICE:
            return rest[: _copy(rest, filled, body, copied, len(body))], vector, names, weights, ads, times
    return no_text, no_floats, no_text, no_floats, no_text, no_times
