"""Coders that read a raw cell exactly as FuxiCTR does, for rankers that were trained there.

FuxiCTR types a cell by the field's `dtype`, so `7` and `7.0` are different texts and the same float.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from towers.encoder.coders import PADDING, Coder, Vocabulary
from towers.tables.arrays import plain
from towers.values import as_number, as_text, decode_list


def _weekday(stamp: str) -> int:
    return date(2000 + int(stamp[0:2]), int(stamp[2:4]), int(stamp[4:6])).isoweekday() % 7


PREPROCESSORS: dict[str, Callable[[Any], Any]] = {
    "copy_from": lambda value: value,
    "convert_to_bucket": lambda number: int(math.log(number) ** 2) if number > 2 else int(number),
    "convert_hour": lambda stamp: int(stamp[6:8]),
    "convert_weekday": _weekday,
    "convert_weekend": lambda stamp: int(_weekday(stamp) in (0, 6)),
}
TYPES: dict[str, type] = {"str": str, "int": int, "float": float}


def parse(value: Any, dtype: str) -> Any:
    """A raw value as `dtype`, or None where it is missing or is not one."""
    if dtype == "str":
        return (value or None) if isinstance(value, str) else as_text(value)
    if isinstance(value, str):
        value = value.strip()
    number = float(value) if isinstance(value, bool) else as_number(value)
    if dtype == "float" or number is None:
        return number
    try:
        return int(value) if number.is_integer() else None  # from the text, which may hold more digits than a float
    except ValueError:
        return int(number)


@dataclass(frozen=True, kw_only=True)
class ImportedCoder(Coder):
    column: str
    column_dtype: str
    dtype: str
    fill: Any  # stands for a missing cell
    preprocess: str | None = None
    fills_result: bool = False  # `fill` stands for what `preprocess` would give, and not for what it takes

    @property
    def source(self) -> str:
        return self.column

    def typed(self, cell: Any) -> Any:
        """The cell as FuxiCTR's tokenizer or scaler would get it, or None where FuxiCTR would have stopped."""
        if cell is not None and cell != "":
            value = parse(cell, self.column_dtype)
        elif self.fills_result:
            return self.fill
        else:
            value = self.fill
        if value is None or self.preprocess is None:
            return value
        try:
            return TYPES[self.dtype](PREPROCESSORS[self.preprocess](value))
        except (ValueError, TypeError, OverflowError):
            return None

    def encode_column(self, column: pa.Array) -> np.ndarray:
        """Each distinct cell goes through `encode_value` once."""
        column = plain(column)
        if pa.types.is_nested(column.type):
            return np.array([self.encode_value(value) for value in column.to_pylist()])
        cells = column.dictionary_encode(null_encoding="encode")
        return np.array([self.encode_value(value) for value in cells.dictionary.to_pylist()])[np.asarray(cells.indices)]


@dataclass(frozen=True, kw_only=True)
class ImportedCategory(ImportedCoder):
    kind = "fuxictr-category"
    vocabulary: Vocabulary
    unknown: int

    def encode_value(self, value: Any) -> list[int]:
        ids, typed = self.vocabulary.ids(), self.typed(value)
        if typed is None:
            return [self.unknown]
        return [ids.get(str(typed + 0.0 if isinstance(typed, float) else typed), self.unknown)]  # -0.0 is 0.0


@dataclass(frozen=True, kw_only=True)
class ImportedNumber(ImportedCoder):
    kind = "fuxictr-number"
    mean: float = 0.0
    factor: float = 1.0
    offset: float = 0.0
    limit: float  # beyond this the model's arithmetic would overflow

    def encode_value(self, value: Any) -> list[float]:
        typed = self.typed(value)
        number = (((self.typed(None) or 0) if typed is None else typed) - self.mean) * self.factor + self.offset
        return [max(-self.limit, min(number, self.limit))]


@dataclass(frozen=True, kw_only=True)
class ImportedSequence(ImportedCoder):
    """The padding always comes last, which pooling cannot tell from FuxiCTR's `pre`."""

    kind = "fuxictr-sequence"
    vocabulary: Vocabulary
    blank: str | None  # this token is padding, and still takes a place
    keep_last: bool

    def encode_value(self, value: Any) -> list[int]:
        ids, value = self.vocabulary.ids(), decode_list(value)
        if isinstance(value, list | tuple) and value:
            tokens = value
        else:
            tokens = (self.typed(value) or "").split(self.field.separator)
        kept = [
            parse(token, "str") or "" for token in (tokens[-self.width :] if self.keep_last else tokens[: self.width])
        ]
        found = [PADDING if token == self.blank else ids.get(token, self.unknown or PADDING) for token in kept]
        return found + [PADDING] * (self.width - len(found))
