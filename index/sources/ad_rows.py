"""Rows of a table as ads. A column named like a key of the ad record is that key, and the rest are fields."""

import datetime
import decimal
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from index.ads import Change, check_ad, show
from index.rules import tested_fields
from towers.errors import InputError
from towers.lists import decode_list, decode_literal
from towers.schema import AD_ATTRIBUTES, Field, Schema
from towers.tables import find_column
from towers.values import as_list, as_number

_LIST_SEPARATORS = ("|", "^", ";", ",")


def read_ads(
    rows: Iterable[tuple[str, Mapping[str, Any]]], schema: Schema, seen: set[str], warn: Callable[[str], None]
) -> Iterator[Change]:
    """Check each `(place, row)`, and add its id to `seen`."""
    reader = _Reader(schema)
    user_fields = [field.name for field in schema.with_role("user", "context", "rules_only")]
    tested: set[str] = set()
    for place, row in rows:
        change = check_ad(record := reader.record(row, place), place)
        for name in set(tested_fields(record.get("targeting") or {})) - tested:
            tested.add(name)
            if (like := find_column(user_fields, name)) not in (None, name):
                warn(
                    f"{place}: the targeting tests {name!r}, but the users' field is {like!r}; names must match exactly"
                )
        if change["id"] in seen:
            raise InputError(f"{place}: ad {change['id']!r} appears a second time; an id may have only one row")
        seen.add(change["id"])
        yield change
    for name, count in reader.strays.items():
        warn(f"{reader.first_stray[name]} in the numeric field {name}; models read {count:,} such cells as missing")


def plain(value: Any) -> Any:
    """A cell of a typed file as a JSON value."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.strays: Counter[str] = Counter()
        self.first_stray: dict[str, str] = {}
        self._schema = schema
        self._fields = {field.name: field for field in schema.fields}
        self._layouts: dict[tuple[str, ...], list[tuple[str, str | Field]]] = {}

    def record(self, row: Mapping[str, Any], place: str) -> dict[str, Any]:
        columns = tuple(row)
        if columns not in self._layouts:
            self._layouts[columns] = self._layout(columns, place)
        record: dict[str, Any] = {}
        fields = {}
        for column, meaning in self._layouts[columns]:
            value = row[column]
            value = value if type(value) is str else plain(value)
            if isinstance(meaning, Field):
                value = value if type(value) is str else _without_objects(value)
                fields[meaning.name] = value if meaning.type == "categorical" else self._field(meaning, value, place)
            else:
                record[meaning] = None if value is None else _attribute(meaning, value, place)
        if isinstance(nested := record.get("fields"), dict):
            record["fields"] = nested = {name: self._nested(name, value, place) for name, value in nested.items()}
        if fields:
            record["fields"] = {**nested, **fields} if isinstance(nested, dict) else nested or fields
        return record

    def _layout(self, columns: tuple[str, ...], place: str) -> list[tuple[str, str | Field]]:
        """What each column is: a key of the ad record, or a field."""
        key = find_column(columns, self._schema.ad_id) or find_column(columns, "id")
        if key is None:
            raise InputError(f"{place}: no column {self._schema.ad_id!r} or 'id' among {', '.join(columns)}")
        layout: list[tuple[str, str | Field]] = [(key, "id")]
        for column in columns:
            known = self._fields.get(find_column(list(self._fields), column) or "")
            if column == key or (known and known.role == "ignore"):
                continue
            attribute = find_column([*AD_ATTRIBUTES, "fields"], column)
            layout.append((column, attribute or known or Field(column, "categorical", "rules_only")))
        return layout

    def _nested(self, name: str, value: Any, place: str) -> Any:
        is_list = isinstance(value, str) and name in self._fields and self._fields[name].type == "multi"
        return _without_objects(_listed(value, name, place) if is_list else value)

    def _field(self, field: Field, value: Any, place: str) -> Any:
        if not isinstance(value, str):
            return value
        if field.type != "numeric":
            return as_list(_without_objects(_listed(value, field.name, place)), field.separator)
        if (number := as_number(value.strip())) is None:
            self.strays[field.name] += 1
            self.first_stray.setdefault(field.name, f"{place}: {show(value)}")
            return value
        return int(value) if value.isdigit() else number


def _attribute(name: str, value: Any, place: str) -> Any:
    """Read a text cell as the part of the ad record that its column names. `check_ad` refuses what stays wrong."""
    if name in ("id", "advertiser", "campaign") and isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    match name:
        case "bid":
            return value if (number := as_number(value.strip())) is None else number
        case "status":
            return value.strip().lower()
        case "targeting" | "fields":
            try:
                return decode_literal(value)
            except ValueError as error:
                raise InputError(f"{place}, column {name}: {show(value)} is not JSON: {error}") from None
        case "vector" | "features":
            separator = next((mark for mark in _LIST_SEPARATORS if mark in value), " " if name == "vector" else None)
            if isinstance(parts := _listed(value, name, place), list) and (name == "features" or value[0] != "{"):
                return parts
            parts = as_list(parts, separator)
            return parts if name == "features" else [part if (x := as_number(part)) is None else x for part in parts]
    return value


def _listed(text: str, column: str, place: str) -> Any:
    try:
        return decode_list(text.strip(), strict=True)
    except InputError as error:
        raise InputError(f"{place}, column {column}: {error}") from None


def _without_objects(value: Any) -> Any:
    """A field holds no objects, so each is kept as its JSON."""
    if isinstance(value, list):
        return [_without_objects(element) for element in value] if dict in map(type, value) else value
    return to_json(value).decode() if isinstance(value, dict) else value
