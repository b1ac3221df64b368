"""Ads and raw fields as Arrow tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from index.ads import Ad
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

_ONE_TYPE = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def stored_table(ads: Sequence[Ad]) -> pa.Table:
    columns = list(zip(*ads, strict=True)) or [()] * len(STORED)
    return pa.table([pa.array(column, field.type) for field, column in zip(STORED, columns, strict=False)], STORED)


def field_table(stored: pa.Table, id_name: str) -> pa.Table:
    """A column for each field, as models and filters read ads. The id is under both `id` and `id_name`."""
    records = parse_all(stored["fields"].to_pylist(), "{}")
    columns = record_columns(records)
    for name in ("advertiser", "campaign"):
        if name in columns:  # a field of that name stands in where an ad has none
            pairs = zip(stored[name].to_pylist(), records, strict=True)
            columns[name] = _column([record.get(name) if own is None else own for own, record in pairs])
        elif stored[name].null_count < len(stored):
            columns[name] = stored[name].cast(pa.string())
    columns["id"] = columns[id_name] = stored["id"].cast(pa.string())
    return pa.table(columns)


def parse_all(texts: Sequence[str | None], missing: str) -> list[Any]:
    return from_json("[" + ",".join([text or missing for text in texts]) + "]")


def record_columns(records: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    names: dict[str, None] = {}
    for keys in set(map(tuple, records)):
        names |= dict.fromkeys(keys)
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
