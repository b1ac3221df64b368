"""From candidates to the ads shown: value, the floor, and the cap on each advertiser."""

from typing import NamedTuple

import numpy as np

from index.query.batches import QueryBatch
from kernels.jit import jit

NO_ADVERTISER = 0
_NOT_RANKED = np.zeros((0, 0))


class Candidates(NamedTuple):
    """Each array is [queries, width], in the order of retrieval. Query `q` has the first `counts[q]` of its row.

    A *cell* is a position in one of these arrays, once flattened. An ad's value is its bid times its `ctr`.
    """

    counts: np.ndarray
    places: np.ndarray
    scores: np.ndarray
    ctr: np.ndarray = _NOT_RANKED  # float32
    bids: np.ndarray = _NOT_RANKED  # float64
    advertisers: np.ndarray = np.zeros((0, 0), np.uint64)  # a number for each; empty if no query has a cap

    @property
    def ranked(self) -> bool:
        return self.ctr is not _NOT_RANKED

    def figures(self, cells: np.ndarray) -> np.ndarray:
        """A row for each: `RECOMMENDED` if they are ranked, and otherwise `RETRIEVED`."""
        scores = self.scores.take(cells).astype(np.float64)
        if not self.ranked:
            return scores[:, None]
        ctr, bids = self.ctr.take(cells), self.bids.take(cells)
        return np.array([bids * ctr, ctr, bids, scores]).T


def choose(candidates: Candidates, batch: QueryBatch) -> tuple[np.ndarray, np.ndarray]:
    """The cells to show, each query's best first, and each query's offset among them."""
    counts = candidates.counts
    if not candidates.ranked:
        return np.append(0, counts.cumsum()), np.flatnonzero(np.arange(candidates.places.shape[1]) < counts[:, None])
    values = candidates.bids * candidates.ctr
    return _run_auctions(values, candidates.advertisers, counts, batch.k(), batch.min_values(), batch.caps())


@jit(nogil=True)
def _run_auctions(
    values: np.ndarray, advertisers: np.ndarray, counts: np.ndarray, k: np.ndarray, floors: np.ndarray, caps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A heap gives each query's ads by falling value, and only as many as it takes to fill the answer."""
    width = values.shape[1]
    offsets = np.zeros(len(counts) + 1, np.int64)
    cells = np.empty(np.minimum(k, counts).sum(), np.int64)
    heap = np.empty(width, np.int64)
    shown_advertisers = np.empty(width, np.uint64)
    for query in range(len(counts)):
        size = _fill_heap(heap, values[query], counts[query], floors[query])
        shown = 0
        while size and shown < k[query]:
            best = heap[0]
            size -= 1
            heap[0] = heap[size]
            _sift_down(heap, size, 0, values[query])
            if caps[query]:
                advertiser = advertisers[query, best]
                if advertiser != NO_ADVERTISER and _count(shown_advertisers[:shown], advertiser) >= caps[query]:
                    continue
                shown_advertisers[shown] = advertiser
            cells[offsets[query] + shown] = query * width + best
            shown += 1
        offsets[query + 1] = offsets[query] + shown
    return offsets, cells[: offsets[-1]]


@jit(nogil=True)
def _fill_heap(heap: np.ndarray, values: np.ndarray, count: int, floor: float) -> int:
    """Returns its size. A value that is not a number is never shown."""
    size = 0
    for position in range(count):
        heap[size] = position
        size += values[position] >= floor
    for parent in range(size // 2 - 1, -1, -1):
        _sift_down(heap, size, parent, values)
    return size


@jit(inline="always")
def _sift_down(heap: np.ndarray, size: int, parent: int, values: np.ndarray) -> None:
    moved = heap[parent]
    child = 2 * parent + 1
    while child < size:
        if child + 1 < size:
            child += _beats(values, heap[child + 1], heap[child])
        if not _beats(values, heap[child], moved):
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * parent + 1
    heap[parent] = moved


@jit(inline="always")
def _beats(values: np.ndarray, one: int, other: int) -> bool:
    """Equal values keep the order of retrieval."""
    return (values[one] > values[other]) | ((values[one] == values[other]) & (one < other))


@jit(inline="always")
def _count(advertisers: np.ndarray, wanted: int) -> int:
    count = 0
    for advertiser in advertisers:
        count += advertiser == wanted
    return count
