"""The ad record: checking what a user wrote, and merging it into what is stored."""

import functools
import hashlib
import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from index.rules.language import check_rule, empty_range
from towers.errors import InputError
from towers.times import as_time

MAX_ID_LENGTH = 512
MAX_FIELDS = 1_000
MAX_LIST = 10_000  # values in one field
MAX_LISTED = 20_000  # in all the lists of one ad or user
MAX_FIELD_BYTES = 512 << 10  # of one ad's or user's fields, as JSON
MAX_FEATURES = 10_000
MAX_DIM = 4_096
MAX_MAGNITUDE = 1e15  # of a vector's component, a weight or a bid: products and sums then stay finite in float32
_LAST_TIME = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()
_FIRST_TIME = datetime(1, 1, 2, tzinfo=UTC).timestamp()
_LONGEST_TIME, _SHOWN = 200, 60  # characters

Change = dict[str, Any]
"""A checked, partial ad. An absent key keeps its value and None clears it. `fields` is still a dict."""


class Ad(NamedTuple):
    """An ad as it is stored. `targeting`, `fields` and `features` are JSON text, and `vector` is float32."""

    id: str
    status: str = "active"
    bid: float = 1.0
    advertiser: str | None = None
    campaign: str | None = None
    starts_at: float | None = None
    ends_at: float | None = None
    targeting: str | None = None
    fields: str | None = None
    features: str | None = None
    vector: bytes | None = None
    vector_model: str | None = None  # the model that `vector` was written for; None if it suits any

    @property
    def content(self) -> tuple[Any, ...]:
        """All but the status and the bid, which change in place wherever the ad is served."""
        return self[3:]

    def digests(self) -> tuple[bytes, ...]:
        """Of its content: the part that rules read, and the part that only scores do."""
        return tuple(hashlib.blake2b(repr(part).encode(), digest_size=12).digest() for part in (self[3:9], self[9:]))

    def to_record(self) -> dict[str, Any]:
        """The form that users read and write."""
        vector = None if self.vector is None else [float(str(x)) for x in np.frombuffer(self.vector, np.float32)]
        return {
            "id": self.id,
            "fields": from_json(self.fields or "{}"),
            "advertiser": self.advertiser,
            "campaign": self.campaign,
            "bid": self.bid,
            "status": self.status,
            "starts_at": iso_time(self.starts_at),
            "ends_at": iso_time(self.ends_at),
            "targeting": from_json(self.targeting or "null"),
            "vector": vector,
            "features": from_json(self.features or "null"),
        }


KEYS = Ad._fields[:-1]
"""What a user may write."""
_BLANK = Ad("")


def iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def check_id(value: Any, place: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH or "\0" in value:
        raise InputError(f"{place} must be an integer or text of 1 to {MAX_ID_LENGTH} characters, not {show(value)}")
    return value


def check_time(value: Any, place: str, *, end_of_day: bool = False) -> float | None:
    if isinstance(value, list | dict) or (isinstance(value, str) and len(value) > _LONGEST_TIME):
        raise InputError(f"{place}: {show(value)} is not a time")
    try:
        seconds = as_time(value, end_of_day=end_of_day)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if seconds is None and value not in (None, ""):
        raise InputError(f"{place} must be a time, not {show(value)}")
    return None if seconds is None else min(max(seconds, _FIRST_TIME), _LAST_TIME)


def check_values(fields: Any, place: str) -> dict[str, Any]:
    """Raw fields: text, finite numbers, booleans, nulls, and lists of those."""
    if not isinstance(fields, dict) or len(fields) > MAX_FIELDS:
        raise InputError(f"{place} must be an object of at most {MAX_FIELDS} fields, not {show(fields)}")
    listed = size = 0  # the JSON is at least this size, so a huge value is refused before it is spelled out
    for name, value in fields.items():
        size += len(name)
        if type(value) is str:
            size += len(value)
            continue
        if isinstance(value, list):
            listed += len(value)
            _check_lists(len(value), listed, place, name)
        for element in value if isinstance(value, list) else (value,):
            if isinstance(element, str):
                size += len(element)
            elif isinstance(element, int):
                size += element.bit_length() // 4
            elif not (element is None or _is_finite(element)):
                raise InputError(
                    f"{place}.{name:.100} must be text, a finite number, a boolean or a list of those, "
                    f"not {show(value)}"
                )
    if size > MAX_FIELD_BYTES or len(to_json(fields)) > MAX_FIELD_BYTES:
        raise InputError(f"{place} is too large: its values may take at most {MAX_FIELD_BYTES >> 10} KiB as JSON")
    return fields


def _check_lists(length: int, listed: int, place: str, name: str) -> None:
    if length > MAX_LIST:
        raise InputError(f"{place}.{name:.100} has {length:,} values, and a field may have at most {MAX_LIST:,}")
    if listed > MAX_LISTED:
        raise InputError(f"{place} has {listed:,} values or more in its lists, and may have at most {MAX_LISTED:,}")


def may_be_oversized(text: str | None) -> bool:
    """Whether fields with this JSON could pass a limit on their values. Nearly all are far too short to."""
    return len(text or "") > 2 * MAX_LIST


def oversized(fields: Mapping[str, Any]) -> set[str]:
    """The fields without which the rest are within the limits on values and bytes. The largest go first."""
    lengths = {name: len(value) for name, value in fields.items() if isinstance(value, list)}
    names = {name for name, length in lengths.items() if length > MAX_LIST}
    names |= _largest({name: length for name, length in lengths.items() if name not in names}, MAX_LISTED)
    sizes = {name: len(to_json({name: value})) - 1 for name, value in fields.items() if name not in names}
    return names | _largest(sizes, MAX_FIELD_BYTES - 1)


def _largest(sizes: Mapping[str, int], limit: int) -> set[str]:
    """The fewest names without which the sizes add up to `limit` at most."""
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total > limit}


def check_merged_values(before: Mapping[str, Any], after: Mapping[str, Any], place: str) -> None:
    """A field that was stored past the limits does not count while it stays as it is, so the others can change."""
    spared = {name for name in oversized(before) if after.get(name) == before[name]}
    if names := oversized({name: value for name, value in after.items() if name not in spared}):
        raise InputError(
            f"{place} would have no room for {show(min(names))}: together they may list {MAX_LISTED:,} values, "
            f"and take {MAX_FIELD_BYTES >> 10} KiB as JSON"
        )


def check_vector(value: Any, place: str) -> bytes:
    """As float32."""
    if not isinstance(value, list) or not 0 < len(value) <= MAX_DIM:
        raise InputError(f"{place} must be a list of 1 to {MAX_DIM} numbers, not {show(value)}")
    if set(map(type, value)) != {float} or not math.hypot(*value) <= MAX_MAGNITUDE:
        value = [check_number(x, f"{place}[{position}]") for position, x in enumerate(value)]
    return struct.pack(f"<{len(value)}f", *value)


def check_number(value: Any, place: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= MAX_MAGNITUDE:
        raise InputError(f"{place} must be a finite number no larger than {MAX_MAGNITUDE:g}, not {show(value)}")
    return float(value)


def check_ad(record: Any, place: str) -> Change:
    """Check one ad as a user wrote it. `place` says where it came from, such as `ads[3]`."""
    if not isinstance(record, Mapping):
        raise InputError(f"{place} must be an object, not {show(record)}")
    change: Change = {"id": check_id(record.get("id"), f"{place}: id")}
    place = f"{place}, ad {change['id']!r}"
    for key, value in record.items():
        if key not in KEYS:
            raise InputError(f"{place}: unknown key {show(key)}; an ad has {', '.join(KEYS)}")
        if key != "id":
            change[key] = None if value is None else _check_part(key, value, f"{place}: {key}")
    return change


def _check_part(key: str, value: Any, place: str) -> Any:
    match key:
        case "fields":
            return check_values(value, place)
        case "advertiser" | "campaign":
            return None if value == "" else check_id(value, place)
        case "bid":
            if (bid := check_number(value, place)) < 0:
                raise InputError(f"{place} must not be negative, and is {value}")
            return bid
        case "status":
            if value not in ("active", "paused"):
                raise InputError(f"{place} must be active or paused, not {show(value)}")
            return value
        case "starts_at" | "ends_at":
            return check_time(value, place, end_of_day=key == "ends_at")
        case "targeting":
            check_rule(value, place)
            return to_json(value).decode()
        case "vector":
            return check_vector(value, place)
    if not isinstance(value, list) or len(value) > MAX_FEATURES:
        raise InputError(f"{place} must be a list of at most {MAX_FEATURES} names, not {show(value)}")
    if set(map(type, value)) != {str} or not all(value):
        value = [check_id(name, f"{place}[{number}]") for number, name in enumerate(value)]
    return to_json(list(dict.fromkeys(value))).decode()


def merge(stored: Ad | None, change: Change) -> Ad:
    """The ad that `change` makes of `stored`."""
    values = {key: Ad._field_defaults[key] if value is None else value for key, value in change.items()}
    if change.get("fields") is not None:
        fields = {**from_json(stored.fields), **change["fields"]} if stored and stored.fields else change["fields"]
        fields = {name: value for name, value in fields.items() if value is not None}
        values["fields"] = to_json(fields).decode() if fields else None
    return stored._replace(**values) if stored else Ad(**values)


def check_merged(old: Ad | None, new: Ad) -> None:
    """Refuse what only a whole ad shows. A fault that `old` had already passes, so that the ad can still be changed."""
    check_ranges(old, new)
    old = old or _BLANK
    if (new.starts_at, new.ends_at) != (old.starts_at, old.ends_at):
        check_flight(new)
    if len(new.fields or "") <= MAX_FIELDS or new.fields == old.fields:
        return
    before, after = from_json(old.fields or "{}"), from_json(new.fields or "")
    if len(after) > max(MAX_FIELDS, len(before)):
        raise InputError(f"ad {new.id!r}: fields would number {len(after):,}, and an ad may have at most {MAX_FIELDS}")
    if may_be_oversized(new.fields):
        check_merged_values(before, after, f"ad {new.id!r}: fields")


def check_flight(ad: Ad) -> None:
    if ad.starts_at is not None and ad.ends_at is not None and ad.ends_at < ad.starts_at:
        raise InputError(f"ad {ad.id!r}: ends_at {iso_time(ad.ends_at)} is before starts_at {iso_time(ad.starts_at)}")


def check_ranges(old: Ad | None, new: Ad) -> None:
    if new.targeting and new.targeting != (old or _BLANK).targeting and (fault := _empty_range(new.targeting)):
        raise InputError(f"ad {new.id!r}: {fault}")


@functools.lru_cache(maxsize=64)
def _empty_range(targeting: str) -> str | None:
    return empty_range(from_json(targeting), "targeting") if '"gt' in targeting and '"lt' in targeting else None


def difference(old: Ad, new: Ad) -> Change:
    """The least change that makes `new` of `old`."""
    change: Change = {key: now for key, was, now in zip(KEYS, old, new, strict=False) if now != was}
    if "fields" in change:
        before, after = from_json(old.fields or "{}"), from_json(new.fields or "{}")
        change["fields"] = {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}
    return {"id": new.id, **change}


def show(value: Any) -> str:
    """A value as an error message quotes it."""
    text = ""
    for piece in ("nothing",) if value is None else _pieces(value):
        text += piece
        if len(text) > _SHOWN:
            return text[: _SHOWN - 3] + "..."
    return text


def _pieces(value: Any) -> Iterator[str]:
    """The start of `repr(value)`, as far as it is asked for."""
    if isinstance(value, list):
        yield "["
        for number, element in enumerate(value):
            yield ", " if number else ""
            yield from _pieces(element)
        yield "]"
    elif isinstance(value, dict):
        yield "{"
        for number, (key, element) in enumerate(value.items()):
            yield ", " if number else ""
            yield from _pieces(key)
            yield ": "
            yield from _pieces(element)
        yield "}"
    else:
        yield repr(value[:_SHOWN] if isinstance(value, str | bytes) else value)


def _is_finite(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)
