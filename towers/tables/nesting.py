"""Columns with structure: `{"user": {"id": 7}}` gives the column `user.id`, and a header may state a column's type."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from towers.lists import flat_list
from towers.tables.arrays import is_list, python_values
from towers.tables.names import TYPE_SUFFIX, name_key

# An object here is a rule, or a mistake that the ad's check must see: `bid.value` would leave the ad with no bid.
_AD_PARTS = ("targeting", "fields", "features", "vector", "bid", "status", "starts_at", "ends_at")


def whole_objects(named: Iterable[str]) -> frozenset[str]:
    """The keys of the objects that stay one column. To name `bid.value` is to ask for the parts of `bid`."""
    names = {*_AD_PARTS, *named}
    return frozenset(name_key(name) for name in names if not any(other.startswith(f"{name}.") for other in names))


def flat_record(
    record: dict[str, Any], whole: Collection[str], flat: dict[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Fills `flat`, and returns it."""
    for key, value in record.items():
        if type(value) is not dict:
            flat[prefix + key] = flat_list(value) if type(value) is list else value
        elif name_key(name := prefix + key) not in whole:
            flat_record(value, whole, flat, name + ".")
        else:
            flat[name] = flat_record(value, (), {}) if name == "fields" else value
    return flat


def flat_table(table: pa.Table, whole: Collection[str]) -> pa.Table:
    """`flat_record` for Parquet's structs and lists."""
    pending, columns = list(zip(table.column_names, table.columns, strict=True))[::-1], []
    while pending:
        name, column = pending.pop()
        if pa.types.is_struct(column.type) and name_key(name) not in whole:
            pending += reversed([*zip((f"{name}.{key.name}" for key in column.type), column.flatten(), strict=True)])
        elif is_list(column.type) and is_list(column.type.value_type):
            columns.append((name, pa.array([cell and flat_list(cell) for cell in python_values(column)])))
        else:
            columns.append((name, column))
    return pa.table([column for _, column in columns], [name for name, _ in columns])


def without_types(table: pa.Table, as_written: Collection[str], split: bool) -> pa.Table:
    """A header such as RecBole's `user_id:token kinds:token_seq` as plain names, with each sequence `split`."""
    if all(TYPE_SUFFIX.search(name) for name in table.column_names):
        for i, name in enumerate(table.column_names):
            if name not in as_written:
                column = pc.utf8_split_whitespace(table[i]) if split and name.endswith("_seq") else table[i]
                table = table.set_column(i, TYPE_SUFFIX.sub("", name), column)
    return table
