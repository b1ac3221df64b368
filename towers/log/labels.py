"""Labels that are no plain yes or no: event types, ratings, click times and counts."""

import operator
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from towers.columns import CellError, filled_column, number_column, text_column
from towers.errors import InputError
from towers.tables.arrays import Column, map_distinct
from towers.tables.names import name_key, name_words, vocabulary
from towers.values import NUMBER, as_boolean, as_number, as_text

ANY_VALUE = "*"
SHOWINGS = vocabulary(
    "impression impressions imp impr adimpression show shown served serve display displayed exposure expose exposed"
)
VIEWS = vocabulary("view views viewed adview pv pageview viewitem productview itemview seen")
REFUSALS = vocabulary("noclick nonclick notclicked unclicked ignore ignored skip skipped dismissed dislike disliked")
_TYPE_WORDS = vocabulary("event action behavior behaviour interaction activity feedback engagement verb btag evt")
_NO_KINDS = vocabulary("no non not viewable visible")
_COMPARISON = re.compile(rf"([<>]=?)\s*({NUMBER.pattern})")
_OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


class ClickValues:
    """The values of a label that are clicks: words in any case, comparisons such as `>=4`, or `*` for any value."""

    def __init__(self, values: Sequence[str]) -> None:
        values = [value.strip() for value in values]
        self._any = ANY_VALUE in values
        self._bounds = [(_OPERATORS[m[1]], float(m[2])) for m in map(_COMPARISON.fullmatch, values) if m]
        self.words = [_word(value) for value in values if value != ANY_VALUE and not _COMPARISON.fullmatch(value)]
        if wrong := [word for word in self.words if word[:1] in "<>=!"]:
            raise InputError(
                f"--click-values (columns.click_values) has {wrong[0]!r}: give values such as click,purchase, a "
                f"comparison such as >=4, or {ANY_VALUE} for any value"
            )

    def are_events(self, label: str) -> bool:
        """Whether a click is a row of its own, where a rating or a yes is the outcome of the row that has it."""
        is_typed = any(as_boolean(word) is None and as_number(word) is None for word in self.words)
        return bool(self.words) and (is_typed or (names_a_type(label) and "feedback" not in name_words(label)))

    def marks(self, column: Column) -> np.ndarray:
        """Which cells are clicks. An empty cell is none."""
        words = words_of(column)
        marks = pc.is_in(words, pa.array(self.words, pa.string())).to_numpy(zero_copy_only=False)
        is_filled = words.is_valid().to_numpy(zero_copy_only=False)
        numbers = number_column(words)
        if self._any:
            marks |= is_filled & (numbers != 0) & (numbers != -1)
        if self._bounds and (unread := is_filled & np.isnan(numbers) & ~marks).any():
            row = int(unread.argmax())
            raise CellError(f"{words[row].as_py()!r:.60} is no number, so columns.click_values cannot compare it", row)
        for compare, bound in self._bounds:
            marks |= compare(numbers, bound)
        return marks


def names_a_type(name: str) -> bool:
    """Such as `event`, `event_type` or `action_name`, and not `event_id` or `device_type`."""
    words = set(name_words(name)) - {"user", "ad"}
    return bool(words) and words <= _TYPE_WORDS | {"type", "name", "kind", "code"} and not words <= {"name", "code"}


def words_of(column: Column) -> pa.Array:
    """The cells as `ClickValues` compares them."""
    return map_distinct(text_column(filled_column(column)), lambda text: _word(text) or None)


def among(words: Sequence[str], known: frozenset[str]) -> list[str]:
    """`known` also covers values such as `banner_impression` and `ad click`."""

    def is_known(word: str) -> bool:
        *kind, last = name_words(word) or [""]
        return name_key(word) in known or (last in known & {"impression", "click"} and _NO_KINDS.isdisjoint(kind))

    return list(filter(is_known, words))


def count_column(column: Column) -> np.ndarray:
    """Whole numbers from 0 up, as int64. An empty cell is 0."""
    cells = filled_column(column)
    numbers = np.where(cells.is_null(), 0, number_column(cells.cast(pa.int8()) if cells.type == pa.bool_() else cells))
    if (wrong := ~((numbers >= 0) & (numbers < 1e15) & (numbers == np.floor(numbers)))).any():
        row = int(wrong.argmax())
        raise CellError(f"{cells[row].as_py()!r:.60} is not a count: write a whole number from 0 up", row)
    return numbers.astype(np.int64)


def _word(text: str) -> str:
    return (as_text(unicodedata.normalize("NFKC", text).strip().removesuffix(".")) or "").casefold()
