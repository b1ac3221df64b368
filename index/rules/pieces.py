"""Working through a long array in pieces, and numbering what the pieces found."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

T = TypeVar("T")

PIECE = 1 << 17
_THREADS = 8  # each holds a piece's scratch arrays


def map_pieces(read: Callable[[pa.Array], T], array: pa.Array | pa.ChunkedArray) -> list[T]:
    """`read` of each piece, in order. Arrow, NumPy and the scanner release the interpreter, so threads help."""
    if len(array) <= PIECE:
        return [read(array)]
    with _pool() as pool:
        return list(pool.map(read, (array[start : start + PIECE] for start in range(0, len(array), PIECE))))


def number_distinct(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values in order of appearance, and each value's position among them: int32, -1 for null."""
    encoded = values.dictionary_encode()
    return encoded.dictionary, (encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices).to_numpy()


def join_numbered(pieces: Sequence[tuple[pa.Array, np.ndarray]]) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts of all the pieces, and their positions end to end. A piece's texts may repeat or be null."""
    parts = [texts.cast(pa.large_string()) for texts, _ in pieces]
    many = sum(map(len, parts)) > _THREADS * PIECE
    distinct, numbers = _number_by_length(parts) if many else number_distinct(pa.concat_arrays(parts))
    joined, start = [], 0
    for texts, positions in pieces:
        joined.append(np.append(numbers[start : start + len(texts)], np.int32(-1))[positions])
        start += len(texts)
    return distinct, np.concatenate(joined)


def _number_by_length(parts: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Equal texts are equally long, so threads can divide them by length and never meet."""
    shares = [(pc.binary_length(part).fill_null(0).to_numpy() % _THREADS).astype(np.uint8) for part in parts]

    def number_share(share: int) -> tuple[pa.Array, np.ndarray]:
        texts = [part.filter(own == share) for part, own in zip(parts, shares, strict=True)]
        return number_distinct(pa.concat_arrays(texts))

    with _pool() as pool:
        found = list(pool.map(number_share, range(_THREADS)))
    share_of = np.concatenate(shares)
    numbers, start = np.empty(len(share_of), np.int32), 0
    for share, (distinct, positions) in enumerate(found):
        numbers[share_of == share] = np.where(positions < 0, -1, positions + start)
        start += len(distinct)
    return pa.concat_arrays([distinct for distinct, _ in found]), numbers


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
