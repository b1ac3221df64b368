"""From the scan's bounds to a query's k best rows, in order, on a CPU."""

import numpy as np

from kernels.jit import jit
from kernels.search.scan import sparse_score
from kernels.search.simd import half_product, prefetch_row

_AHEAD = 8
LARGEST = float(np.finfo(np.float32).max)


@jit(nogil=True)
def full_scores(
    records: np.ndarray,
    q: int,
    vectors: np.ndarray,
    halves: np.ndarray,
    scales: np.ndarray,
    hits: np.ndarray,
    boost: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """The rows' scores as they are reported, saturating instead of overflowing."""
    record, scores = records[q], np.empty(len(rows), np.float32)
    for i in range(len(rows)):
        row, dense = rows[i], np.float32(0)
        if record.vector_scale:
            prefetch_row(halves, rows[min(i + _AHEAD, len(rows) - 1)])
            dense = half_product(halves, row, vectors, q) * (scales[row] * record.vector_scale)
        sparse = sparse_score(
            hits[q, row], record.hit_unit, boost[row] if len(boost) else np.float32(0), record.boost_weight
        )
        scores[i] = min(max((sparse + dense) * record.unscale, -LARGEST), LARGEST)
    return scores


def write_best(rows: np.ndarray, scores: np.ndarray, best_rows: np.ndarray, best_scores: np.ndarray) -> None:
    """Fill the outputs with the best of the rows, and pad what is left. Of equal scores the first wins."""
    # One integer key orders by falling score and then by place, and NumPy sorts integers with vector instructions.
    bits = (0 - scores).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(rows))
    k = len(best_rows)
    if len(keys) > 2 * k:
        keys = np.partition(keys, k)[:k]
    places = np.sort(keys)[:k] & 0xFFFFFFFF
    best_rows[: len(places)], best_rows[len(places) :] = rows[places], -1
    best_scores[: len(places)], best_scores[len(places) :] = scores[places], -np.inf
