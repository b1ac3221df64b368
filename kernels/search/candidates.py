"""Between a search and the ranker, on the device: several indexes' hits as one list, and the inputs of those ads."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from torch import Tensor

from kernels.search.contents import Hits
from kernels.search.launch import THREADS, ceil_div, kernel

Encoded = tuple[Tensor, Tensor]
"""A ranker's inputs for some ads: int32 ids and float32 numbers, a row for each."""


def merge_hits(hits: Hits, later: Hits, first_row: int, k: int) -> Hits:
    """The best `k` of both, with the later rows numbered from `first_row`. It has the plans of `hits`."""
    (queries, count), later_count, device = hits.rows.shape, later.rows.shape[1], hits.rows.device
    k = min(k, count + later_count)
    rows = torch.empty((queries, k), dtype=torch.int64, device=device)
    scores = torch.empty((queries, k), dtype=torch.float32, device=device)
    if device.type == "cuda":
        lists = (hits.rows, hits.scores, np.int32(count), later.rows, later.scores, np.int32(later_count))
        grid = (ceil_div(count + later_count, THREADS), queries)
        kernel("candidates.cu", "merge_hits", device)(grid, (THREADS,), *lists, first_row, rows, scores, np.int32(k))
    else:
        _merge(*(part.numpy() for part in (hits.rows, hits.scores, later.rows, later.scores, rows, scores)), first_row)
    return Hits(rows, scores, hits.scanned)


def gather_rows(tables: Sequence[Encoded], places: Tensor) -> Encoded:
    """Rows of the tables, which are numbered one after another. A place that none has, such as -1, gets zeros."""
    count, device, first_row = places.numel(), places.device, 0
    id_width, number_width = (part.shape[1] for part in tables[0])
    ids = torch.empty((count, id_width), dtype=torch.int32, device=device)
    numbers = torch.empty((count, number_width), dtype=torch.float32, device=device)
    for own_ids, own_numbers in tables:
        size = own_ids.shape[0]
        if device.type == "cuda":
            table = (first_row, size, own_ids, np.int32(id_width), own_numbers, np.int32(number_width))
            grid = (ceil_div(count * (id_width + number_width), THREADS),)
            kernel("candidates.cu", "gather_rows", device)(grid, (THREADS,), places, count, *table, ids, numbers)
        else:
            rows = places.numpy().ravel() - first_row
            own = (rows >= 0) & (rows < size)
            for gathered, source in ((ids.numpy(), own_ids.numpy()), (numbers.numpy(), own_numbers.numpy())):
                gathered[own] = source[rows[own]]
                if not first_row:
                    gathered[~own] = 0
        first_row += size
    return ids, numbers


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
