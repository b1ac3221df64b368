"""Arrow has dozens of types. These functions bring a column down to the few that JSON has."""

from collections.abc import Callable
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

Column: TypeAlias = pa.Array | pa.ChunkedArray
NO_TEXT = pa.scalar(None, pa.string())
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What `str.strip` removes."""


def whole(column: Column) -> pa.Array:
    """One array, with any dictionary, run-end or extension encoding undone."""
    if types.is_dictionary(column.type):
        return whole(column.cast(column.type.value_type))
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if types.is_run_end_encoded(column.type):
        return whole(pc.run_end_decode(column))
    if isinstance(column, pa.ExtensionArray):
        if column.type.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        return whole(column.storage)
    return column


def plain(column: Column) -> pa.Array:
    """As string, integer, float64, bool, list or struct. Decimals become numbers, and times ISO 8601 text."""
    array = whole(column)
    kind = array.type
    if types.is_floating(kind):
        return array.cast(pa.float64())
    if types.is_decimal(kind):
        text = array.cast(pa.string())
        return text if kind.scale <= 0 else text.cast(pa.float64())  # a whole decimal is often an id beyond 64 bits
    if types.is_timestamp(kind):
        utc = array.cast(pa.timestamp(kind.unit)).cast(pa.string())
        return pc.replace_substring_regex(pc.replace_substring(utc, " ", "T"), r"(\.0+)?$", "Z", max_replacements=1)
    if types.is_duration(kind):
        return array.cast(pa.int64())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return map_distinct(array.cast(pa.binary()), _bytes_text)
    if types.is_null(kind) or types.is_large_string(kind) or types.is_string_view(kind) or types.is_temporal(kind):
        return array.cast(pa.string())
    return array


def is_list(kind: pa.DataType) -> bool:
    checks = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view)
    return any(check(kind) for check in checks) or types.is_large_list_view(kind)


def list_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def lists_of(elements: pa.Array, lengths: np.ndarray, missing: pa.Array | None = None) -> pa.ListArray:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, elements, mask=missing)


def map_distinct(array: pa.Array, convert: Callable[[Any], Any], kind: pa.DataType | None = None) -> pa.Array:
    """`convert` of every cell that is not null, called once for each distinct value. Gives text unless told."""
    encoded = array.dictionary_encode()
    converted = [convert(value) for value in encoded.dictionary.to_pylist()]
    return pa.array(converted, kind or pa.string()).take(encoded.indices)


def matching(text: Column, pattern: str) -> Column:
    """Which cells are wholly `pattern`. A null is not."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False)


def count(mask: Column) -> int:
    return pc.sum(mask).as_py() or 0


def _bytes_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def parse_floats(text: pa.Array) -> pa.Array | None:
    """The cells as float64, if all are numbers. Arrow spends 0.8 µs on each that is not, so a few are tried first."""
    try:
        text[:32].cast(pa.float64())
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def spread(column: Column, size: int) -> Column:
    """At most `size` cells, drawn evenly from the whole column."""
    return column if len(column) <= size else column.take(np.linspace(0, len(column) - 1, size).astype(np.int64))


def shortest_floats(column: Column) -> Column:
    """Float32 widened as it prints, so that a stored 0.1 equals the 0.1 of a request. Other types are unchanged."""
    return column.cast(pa.string()).cast(pa.float64()) if types.is_float32(column.type) else column


def python_values(column: Column, null_keys: bool = True) -> list[Any]:
    """The cells as JSON could hold them. A struct has the keys of all its rows, unless `null_keys` is false."""
    array = plain(shortest_floats(column))
    if types.is_string(array.type):
        return array.to_numpy(zero_copy_only=False).tolist()
    if types.is_struct(array.type):
        rows: list[Any] = [{} for _ in range(len(array))]
        for key, child in zip(array.type.names, array.flatten(), strict=True):
            for row, value in zip(rows, python_values(child, null_keys), strict=True):
                if null_keys or value is not None:
                    row[key] = value
    elif types.is_map(array.type):
        pairs = python_values(array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field]))))
        return [row if row is None else {str(key): value for key, value in map(dict.values, row)} for row in pairs]
    elif is_list(array.type):
        elements = iter(python_values(array.flatten(), null_keys))
        rows = [list(islice(elements, length)) for length in list_lengths(array)]
    else:
        return array.to_pylist()
    return [row if valid else None for row, valid in zip(rows, array.is_valid().to_pylist(), strict=True)]
