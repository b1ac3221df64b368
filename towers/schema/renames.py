"""`columns.rename`, which says what a column is: a part of the ad, a count, an ordinary field, or another name."""

from collections.abc import Mapping

import pyarrow as pa

from towers.errors import InputError
from towers.schema import AD_ATTRIBUTES
from towers.tables.names import find_column

AD_PARTS = (*AD_ATTRIBUTES, "active", "paused")
"""`active` and `paused` are a status that is written as yes or no."""
FIELD, IMPRESSIONS, REPEATS = "field", "impressions", "repeats"
_MEANINGS = (*AD_PARTS, FIELD, IMPRESSIONS, REPEATS)


def meaning_of(name: str, rename: Mapping[str, str]) -> str | None:
    if (given := find_column(list(rename), name)) is None:
        return None
    return find_column(_MEANINGS, rename[given]) or rename[given]


def key_of(meaning: str | None) -> str:
    """The key of the ad record that a column with this meaning gives."""
    return "status" if meaning in ("active", "paused") else meaning or ""


def counting(rename: Mapping[str, str]) -> list[str]:
    """The names of the events' column that counts a row's impressions, or how often the whole row happened."""
    return [name for name in rename if meaning_of(name, rename) in (IMPRESSIONS, REPEATS)]


def new_name(name: str, rename: Mapping[str, str]) -> str:
    """A column with a meaning keeps its name, since it has that meaning in one table only."""
    meaning = meaning_of(name, rename)
    return name if meaning is None or meaning in _MEANINGS else meaning


def renamed(table: pa.Table, rename: Mapping[str, str], source: str) -> pa.Table:
    names = [new_name(name, rename) for name in table.column_names]
    for old, new in zip(table.column_names, names, strict=True):
        if old != new and sum(bool(find_column([name], new)) for name in names) > 1:
            raise InputError(f"{source}: --column (columns.rename) calls {old!r} {new!r}, as another column is called")
    return table.rename_columns(names).replace_schema_metadata(table.schema.metadata)


def flag(name: str, meaning: str) -> str:
    return f'--column "{name}={meaning}"'


def otherwise(name: str) -> str:
    """How to say that a column decides nothing."""
    keep = "" if find_column(AD_ATTRIBUTES, name) else f"keep it with {flag(name, FIELD)}, or "
    return f'If it decides nothing, {keep}drop it with --ignore "{name}" (columns.rename and [fields] in adframe.toml)'
