"""Reading chosen ads' texts from the tables of a generation and its overlay, for a whole batch in one call."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numba.core import cgutils
from numba.extending import intrinsic

from kernels.jit import jit
from towers.packed import END, Packed

COLUMNS = ("id", "fields", "advertiser", "campaign")


def text_chunks(ads: pa.Table) -> np.ndarray:
    """For each chunk of the table, its rows and then the addresses of each column's offsets and bytes.

    They hold for as long as the table is kept. A null has no bytes.
    """
    chunks = []
    for batch in ads.select(COLUMNS).to_batches():
        if any(column.type != pa.large_string() for column in batch.columns):
            raise ValueError(f"the ads' texts have other types than large_string: {batch.schema.types}")
        chunks.append([len(batch), *(address for column in batch.columns for address in _addresses(column))])
    return np.array(chunks, np.int64).reshape(-1, 1 + 2 * len(COLUMNS))


class Texts:
    """Of tables whose rows are numbered one after another."""

    def __init__(self, chunks: Sequence[np.ndarray]) -> None:
        self._chunks = np.concatenate(chunks)
        self._ends = self._chunks[:, 0].cumsum()

    def ids(self, places: np.ndarray) -> Packed:
        return _read(self._chunks, self._ends, places, 0, 1)

    def fields(self, places: np.ndarray) -> Packed:
        return _read(self._chunks, self._ends, places, 1, 2)

    def owners(self, places: np.ndarray) -> Packed:
        """Each ad's advertiser, and then its campaign."""
        return _read(self._chunks, self._ends, places, 2, 4)


def _addresses(column: pa.Array) -> tuple[int, int]:
    _, offsets, text = column.buffers()
    return (offsets.address + 8 * column.offset if offsets else 0), (text.address if text else 0)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    return numba.types.voidptr(address), lambda _, builder, __, given: builder.inttoptr(given[0], cgutils.voidptr_t)


@jit()
def _read(chunks: np.ndarray, ends: np.ndarray, places: np.ndarray, first: int, end: int) -> Packed:
    """All the texts are found before any is copied, so that their cache misses overlap."""
    spans, size = np.empty((len(places), end - first, 2), np.int64), 0
    for at, place in enumerate(places):
        number = np.searchsorted(ends, place, side="right")
        if place < 0 or number == len(ends):
            raise IndexError("no table has that place")
        chunk, row = chunks[number], place - ends[number] + chunks[number, 0]
        for column in range(first, end):
            offsets = numba.carray(_pointer(chunk[1 + 2 * column] + 8 * row), 2, np.int64)
            spans[at, column - first, 0] = chunk[2 + 2 * column] + offsets[0]
            spans[at, column - first, 1] = offsets[1] - offsets[0]
            size += offsets[1] - offsets[0] + 1
    packed, filled = np.empty(size, np.uint8), 0
    for address, length in spans.reshape(-1, 2):
        text, out = numba.carray(_pointer(address), length, np.uint8), packed[filled:]
        for at in range(length):
            out[np.uint64(at)] = text[np.uint64(at)]
        out[length] = END
        filled += length + 1
    return packed
