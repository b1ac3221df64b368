"""A user's raw fields as flat arrays, which an engine looks up for a whole batch with no Python for each value.

Each field that has a value gives a *heading*, which is its `term_prefix`, and then a *term* for each value: that prefix
and the value's text. They hold no model's ids, so any generation can read them.
"""

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct
from pydantic_core import from_json, to_json

from towers.errors import InputError
from towers.packed import END
from towers.values import CODE, FLOAT_EXACT, as_number, as_quantity, sort_key, texts_of

KIND, NUMBER, REMAINDER = range(3)
"""The float64 figures of each text. `NUMBER` is `as_number`, and with `REMAINDER` it is the `sort_key`. NaN is none."""
TERM, SCALAR_HEADING, LIST_HEADING = range(3)

_FIGURES = struct.Struct("3d")
FIGURE_BYTES = _FIGURES.size
_END = bytes([END])
_REMEMBERED_VALUES, _REMEMBERED_LENGTH = 1 << 14, 64
_REMEMBERED_INTEGER = 1 << 64
_MOST_REPEATED_BYTES = 2 << 20  # each term repeats its field's name, so a small user could take gigabytes


def term_prefix(field: str) -> str:
    return f"{len(field)}:{field}"


class FlatFields(Struct, array_like=True, frozen=True, gc=False):
    texts: bytes = b""  # packed
    figures: bytes = b""
    json: bytes = b"{}"  # for the few readers that need the values as they were

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls(*flatten(fields), to_json(fields))

    def raw(self) -> dict[str, Any]:
        return from_json(self.json)


def flatten(fields: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """The packed texts, and their figures."""
    texts, figures, repeated = [], [], 0
    for name, value in fields.items():
        if type(value) is str:
            is_short = len(name) + len(value) <= _REMEMBERED_LENGTH
        elif type(value) is int:
            is_short = len(name) <= _REMEMBERED_LENGTH and abs(value) < _REMEMBERED_INTEGER
        else:
            is_short = False
            repeated += len(name.encode("utf-8", "surrogatepass")) * len(value) if type(value) is list else 0
            if repeated > _MOST_REPEATED_BYTES:
                raise InputError(
                    f"the names of the user's lists, counted once for each value, may take {_MOST_REPEATED_BYTES:,} "
                    "bytes; use shorter names"
                )
        own = (_remembered if is_short else _flattened)(name, value)
        texts.append(own[0])
        figures.append(own[1])
    return b"".join(texts), b"".join(figures)


def _flattened(name: str, value: Any) -> tuple[bytes, bytes]:
    if not (values := texts_of(value)):
        return b"", b""
    prefix, kind = term_prefix(name), LIST_HEADING if isinstance(value, list | tuple) else SCALAR_HEADING
    texts = [(prefix + text).encode("utf-8", "surrogatepass") + _END for text in ("", *values)]
    return b"".join(texts), b"".join([_FIGURES.pack(kind, math.nan, math.nan), *map(_figures, values)])


_remembered = functools.lru_cache(_REMEMBERED_VALUES)(_flattened)  # users repeat their countries and ages


def _figures(text: str) -> bytes:
    if (number := as_number(text)) is None:
        return _FIGURES.pack(TERM, math.nan, math.nan)
    if abs(number) < FLOAT_EXACT:
        return _FIGURES.pack(TERM, number, math.nan if CODE.match(text) else 0.0)
    quantity = as_quantity(text)
    return _FIGURES.pack(TERM, number, math.nan if quantity is None else sort_key(quantity).imag)
