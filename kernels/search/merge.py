"""Two indexes' hits as one list, on the device."""

from pathlib import Path

import numpy as np
import torch
from numba import njit

from kernels.cuda import kernel
from kernels.search.contents import Hits
from kernels.search.launch import THREADS, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")


def merge_hits(hits: Hits, later: Hits, first_row: int, k: int) -> Hits:
    """The best `k` of both, with the later rows numbered from `first_row`. It has the plans of `hits`."""
    (queries, count), later_count, device = hits.rows.shape, later.rows.shape[1], hits.rows.device
    k = min(k, count + later_count)
    rows = torch.empty((queries, k), dtype=torch.int64, device=device)
    scores = torch.empty((queries, k), dtype=torch.float32, device=device)
    if device.type == "cuda":
        lists = (hits.rows, hits.scores, count, later.rows, later.scores, later_count)
        grid = (ceil_div(count + later_count, THREADS), queries)
        kernel(_SOURCE, "merge_hits", device)(grid, (THREADS,), *lists, first_row, rows, scores, k)
    else:
        _merge(*(part.numpy() for part in (hits.rows, hits.scores, later.rows, later.scores, rows, scores)), first_row)
    return Hits(rows, scores, hits.scanned)


@njit(cache=True, nogil=True)
def _merge(
    rows: np.ndarray,
    scores: np.ndarray,
    later_rows: np.ndarray,
    later_scores: np.ndarray,
    merged_rows: np.ndarray,
    merged_scores: np.ndarray,
    first_row: int,
) -> None:
    for q in range(len(rows)):
        at = later = 0
        for place in range(merged_rows.shape[1]):
            if later == later_rows.shape[1] or (at < rows.shape[1] and scores[q, at] >= later_scores[q, later]):
                merged_rows[q, place], merged_scores[q, place], at = rows[q, at], scores[q, at], at + 1
            else:
                merged_rows[q, place] = later_rows[q, later] + first_row if later_rows[q, later] >= 0 else -1
                merged_scores[q, place], later = later_scores[q, later], later + 1
