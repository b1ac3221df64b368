"""The `sort_key` of many texts at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from towers.columns import number_column
from towers.values import CODE, FLOAT_EXACT, as_quantity, sort_key

FEW = 256  # up to this many texts are read in Python, since Arrow compiles its patterns on every call


def sort_keys(texts: pa.Array) -> np.ndarray:
    """`sort_key(as_quantity(text))` of every text, with NaN for None."""
    if len(texts) <= FEW:
        return np.array([_key_of(text) for text in texts.to_pylist()], np.complex128)
    codes = pc.match_substring_regex(texts, f"^{CODE.pattern}").to_numpy(zero_copy_only=False)
    keys = np.where(codes, np.nan, number_column(texts)).astype(np.complex128)
    large = np.flatnonzero(np.abs(keys.real) >= FLOAT_EXACT)
    keys[large] = [_key_of(text) for text in texts.take(large).to_pylist()]
    return keys


def _key_of(text: str) -> complex:
    return np.nan if (quantity := as_quantity(text)) is None else sort_key(quantity)
