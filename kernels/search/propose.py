"""Which rows the scan reads on a CPU, as a mask for each query: the twin of propose.cu."""

import numpy as np

from kernels.jit import jit
from kernels.search.scan import sparse_score, upper_bfloat


@jit(nogil=True)
def open_lists(nearest: np.ndarray, starts: np.ndarray, eligible: np.ndarray, masks: np.ndarray) -> None:
    """Set in `masks` the eligible rows of the lists that Faiss found."""
    for q in range(len(nearest)):
        allowed = eligible[q % len(eligible)]
        for found in nearest[q]:
            if found < 0:
                continue
            begin, end = starts[found], starts[found + 1]
            for word in range(begin // 32, (end + 31) // 32):
                span = (1 << min(end - 32 * word, 32)) - (1 << max(begin - 32 * word, 0))
                masks[q, word] |= allowed[word] & span


@jit(nogil=True)
def open_within_reach(
    records: np.ndarray,
    thresholds: np.ndarray,
    list_scores: np.ndarray,
    list_starts: np.ndarray,
    places: np.ndarray,
    hits: np.ndarray,
    boost: np.ndarray,
    eligible: np.ndarray,
    masks: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add to `masks` the eligible rows whose HitMatch sum brings them within reach of the threshold.

    `list_scores[q, i]` bounds or centres the rows from `list_starts[i]`. It goes a list at a time so that the loop
    over rows is vectorised.
    """
    flags = np.zeros((stop - start + 31) // 32 * 32, np.uint8)
    eights = flags.view(np.uint64)
    for q in range(len(records)):
        hit_unit, boost_weight, reach = records[q].hit_unit, records[q].boost_weight, records[q].reach
        threshold = thresholds[q]
        for number in range(len(list_starts) - 1):
            begin, end = max(list_starts[number], start), min(list_starts[number + 1], stop)
            if begin >= end:
                continue
            centre = list_scores[q, number] * records[q].list_scale
            sums, radii, boosts, out = hits[q, begin:end], places[begin:end], boost[begin:end], flags[begin - start :]
            for row in range(end - begin):
                sparse = sparse_score(sums[row], hit_unit, boosts[row] if len(boosts) else np.float32(0), boost_weight)
                out[row] = sparse + (centre + upper_bfloat(radii[row]) * reach) >= threshold
        allowed, added = (
            eligible[q % len(eligible), start // 32 :].view(np.uint8),
            masks[q, start // 32 :].view(np.uint8),
        )
        for byte in range(len(eights)):
            # The product gathers the lowest bit of each of eight bytes into the top byte.
            added[byte] |= allowed[byte] & np.uint8((eights[byte] * np.uint64(0x0102040810204080)) >> np.uint64(56))
