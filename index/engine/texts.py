"""Reading chosen ads' texts from the tables of a generation and its overlay, for a whole batch in one call."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numba.core import cgutils
from numba.extending import intrinsic

from index.query.batches import ResultBatch
from kernels.jit import jit
from towers.packed import END

COLUMNS = ("id", "fields", "advertiser", "campaign")
_FIELDS = COLUMNS.index("fields")
_PARTS = ((0, 1), (1, 2), (2, 4))  # the columns of a result's ids, fields and owners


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

    def results(self, counts: np.ndarray, places: np.ndarray, figures: np.ndarray, *, with_fields: bool) -> ResultBatch:
        """The ads at these places, of which each query has its count."""
        cuts, texts = _read(self._chunks, self._ends, counts, places, figures.shape[1], with_fields)
        return ResultBatch(cuts, texts, figures)


def _addresses(column: pa.Array) -> tuple[int, int]:
    _, offsets, text = column.buffers()
    return (offsets.address + 8 * column.offset if offsets else 0), (text.address if text else 0)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    return numba.types.voidptr(address), lambda _, builder, __, given: builder.inttoptr(given[0], cgutils.voidptr_t)


@jit()
def _read(chunks, ends, counts, places, figure_count, with_fields):  # type: ignore[no-untyped-def]
    """All the texts are found before any is copied, so that their cache misses overlap."""
    spans, size = np.zeros((len(places), len(COLUMNS), 2), np.int64), 0
    for at, place in enumerate(places):
        number = np.searchsorted(ends, place, side="right")
        if place < 0 or number == len(ends):
            raise IndexError("no table has that place")
        chunk, row = chunks[number], place - ends[number] + chunks[number, 0]
        for column in range(len(COLUMNS)):
            if with_fields or column != _FIELDS:
                offsets = numba.carray(_pointer(chunk[1 + 2 * column] + 8 * row), 2, np.int64)
                spans[at, column, 0] = chunk[2 + 2 * column] + offsets[0]
                spans[at, column, 1] = offsets[1] - offsets[0]
            size += spans[at, column, 1] + 1
    packed, cuts = np.empty(size, np.uint8), np.empty((len(counts), 6), np.int64)
    filled = first = 0
    for query, count in enumerate(counts):
        cuts[query, 0] = filled
        for part, (first_column, end_column) in enumerate(_PARTS):
            for at in range(first, first + count):
                for column in range(first_column, end_column):
                    address, length = spans[at, column, 0], spans[at, column, 1]
                    text, out = numba.carray(_pointer(address), length, np.uint8), packed[filled:]
                    for byte in range(length):
                        out[np.uint64(byte)] = text[np.uint64(byte)]
                    out[length] = END
                    filled += length + 1
            cuts[query, 1 + part] = filled
        cuts[query, 4], cuts[query, 5] = 8 * figure_count * first, 8 * figure_count * (first + count)
        first += count
    return cuts, packed
