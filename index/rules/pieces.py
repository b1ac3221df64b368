"""Working through a long array in pieces, and numbering what the pieces found."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa

T = TypeVar("T")

PIECE = 1 << 17
_THREADS = 8  # each holds a piece's scratch arrays


def map_pieces(read: Callable[[pa.Array], T], array: pa.Array | pa.ChunkedArray) -> list[T]:
    """`read` of each piece, in order. Arrow, NumPy and the scanner release the interpreter, so threads help."""
    if len(array) <= PIECE:
        return [read(array)]
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(read, (array[start : start + PIECE] for start in range(0, len(array), PIECE))))


def number_distinct(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values in order of appearance, and each value's position among them: int32, -1 for null."""
    encoded = values.dictionary_encode()
    return encoded.dictionary, (encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices).to_numpy()


def renumber(pieces: Sequence[pa.Array]) -> tuple[pa.Array, list[np.ndarray]]:
    """The distinct texts of all the pieces, and for each piece a table from its positions to theirs.

    Null texts get -1, and each table ends with an extra -1, so that the position -1 stays what it is.
    """
    distinct, numbers = number_distinct(pa.concat_arrays([texts.cast(pa.large_string()) for texts in pieces]))
    tables = np.split(numbers, np.cumsum([len(texts) for texts in pieces])[:-1])
    return distinct, [np.append(table, np.int32(-1)) for table in tables]


def join_numbered(pieces: Sequence[tuple[pa.Array, np.ndarray]]) -> tuple[pa.Array, np.ndarray]:
    """What `number_distinct` would give for the pieces end to end."""
    distinct, tables = renumber([texts for texts, _ in pieces])
    return distinct, np.concatenate([table[positions] for table, (_, positions) in zip(tables, pieces, strict=True)])
