"""The number that a range sees in a value. Whole numbers past 2^53, such as ids, keep every digit."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from towers.columns import number_column
from towers.values import as_number

Quantity = int | float

FLOAT_EXACT = 2.0**53
FEW = 256  # up to this many texts are read in Python, since Arrow compiles its patterns on every call

_CODE = re.compile(r"[-+]?0[0-9]")
_WHOLE = re.compile(r"[-+]?[0-9]+")
_PAIR_EXACT = 2.0**100  # below this, a float64 and its remainder hold any whole number


def as_quantity(text: str) -> Quantity | None:
    """The number that `as_text` of a value spells, or None. A leading zero, as in "007", marks a code."""
    number = None if _CODE.match(text) else as_number(text)
    if number is not None and FLOAT_EXACT <= abs(number) < _PAIR_EXACT and _WHOLE.fullmatch(text):
        return int(text)
    return number


def sort_key(quantity: Quantity) -> complex:
    """The nearest float64 and the remainder. NumPy orders complex numbers by real part, then by imaginary part."""
    nearest = float(quantity)
    return complex(nearest, quantity - int(nearest) if isinstance(quantity, int) else 0)


def sort_keys(texts: pa.Array) -> np.ndarray:
    """`sort_key(as_quantity(text))` of every text, with NaN for None."""
    if len(texts) <= FEW:
        return np.array([_key_of(text) for text in texts.to_pylist()], np.complex128)
    codes = pc.match_substring_regex(texts, f"^{_CODE.pattern}").to_numpy(zero_copy_only=False)
    keys = np.where(codes, np.nan, number_column(texts)).astype(np.complex128)
    large = np.flatnonzero(np.abs(keys.real) >= FLOAT_EXACT)
    keys[large] = [_key_of(text) for text in texts.take(large).to_pylist()]
    return keys


def _key_of(text: str) -> complex:
    return np.nan if (quantity := as_quantity(text)) is None else sort_key(quantity)
