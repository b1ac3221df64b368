"""Ads and raw fields as Arrow tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from index.ads import Ad
from index.rules.rare_values import RARE, rare_column
from towers.tables.names import name_key
from towers.values import as_list, as_text

STORED = pa.schema(
    [
        ("id", pa.large_string()),
        ("status", pa.large_string()),
        ("bid", pa.float64()),
        ("advertiser", pa.large_string()),
        ("campaign", pa.large_string()),
        ("starts_at", pa.float64()),
        ("ends_at", pa.float64()),
        ("targeting", pa.large_string()),
        ("fields", pa.large_string()),
    ]
)
"""What serving keeps of an ad beside its vector and features: the leading columns of `Ad`."""

_PARSED_AT_ONCE = 256  # the parser keeps the GIL, which requests wait for while an overlay is merged
_FEW_NAMES = 64
_RARE_SHARE = 1 / 32
_ONE_TYPE = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def stored_table(ads: Sequence[Ad]) -> pa.Table:
    columns = list(zip(*ads, strict=True)) or [()] * len(STORED)
    return pa.table([pa.array(column, field.type) for field, column in zip(STORED, columns, strict=False)], STORED)


def field_table(stored: pa.Table, id_name: str, read: Iterable[str] = ()) -> pa.Table:
    """The fields as models and filters read ads. The id is under both `id` and `id_name`.

    Each field that a model must `read` has a column, as has each that many ads have. The rest share the column `RARE`.
    """
    records = parse_all(stored["fields"].to_pylist(), "{}")
    names, rare = _split_names(records, [*read, "advertiser", "campaign", "id", id_name])
    columns = _columns(records, names) | ({RARE: rare_column(records, rare)} if rare else {})
    for name in ("advertiser", "campaign"):
        if name in columns:  # a field of that name stands in where an ad has none
            pairs = zip(stored[name].to_pylist(), records, strict=True)
            columns[name] = _column([record.get(name) if own is None else own for own, record in pairs])
        elif stored[name].null_count < len(stored):
            columns[name] = stored[name].cast(pa.string())
    columns["id"] = columns[id_name] = stored["id"].cast(pa.string())
    return pa.table(columns)


def parse_all(texts: Sequence[str | None], missing: str) -> list[Any]:
    values = []
    for first in range(0, len(texts), _PARSED_AT_ONCE):
        values += from_json("[" + ",".join([text or missing for text in texts[first : first + _PARSED_AT_ONCE]]) + "]")
    return values


def record_columns(records: Sequence[Mapping[str, Any]], read: Iterable[str] | None = None) -> dict[str, pa.Array]:
    """A column for each field; or only for those that a model must `read`, and those that many records have."""
    return _columns(records, set(chain.from_iterable(records)) if read is None else _split_names(records, read)[0])


def _split_names(records: Sequence[Mapping[str, Any]], read: Iterable[str]) -> tuple[set[str], set[str]]:
    """The names that get a column, and the rare ones. A column costs as much however few records have a value in it."""
    names = set(chain.from_iterable(set(map(tuple, records))))
    rare = names & {RARE}
    if len(names) > _FEW_NAMES:
        wanted, least = set(map(name_key, read)), max(2, _RARE_SHARE * len(records))
        counts = Counter(chain.from_iterable(records))
        rare.update(name for name, count in counts.items() if count < least and name_key(name) not in wanted)
    return names - rare, rare


def _columns(records: Sequence[Mapping[str, Any]], names: Iterable[str]) -> dict[str, pa.Array]:
    return {name: _column([record.get(name) for record in records]) for name in sorted(names)}


def _column(values: list[Any]) -> pa.Array:
    """One Arrow type where that loses nothing, and otherwise each value's text."""
    types = set(map(type, values)) - {type(None)}
    if list in types:
        return pa.array([[as_text(x) for x in as_list(value)] for value in values], pa.list_(pa.string()))
    if len(types) == 1 or types == {int, float}:
        try:
            return pa.array(values, _ONE_TYPE[float if float in types else types.pop()])
        except (OverflowError, pa.ArrowInvalid):
            pass
    return pa.array([as_text(value) for value in values], pa.string())
