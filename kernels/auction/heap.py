"""The auctions on a CPU. A heap gives each query's ads by falling value, and only as many as fill the answer."""

import numpy as np

from kernels.jit import jit

NO_ADVERTISER = 0


@jit(nogil=True)
def fill_winners(
    places: np.ndarray,
    scores: np.ndarray,
    ctr: np.ndarray,
    bids: np.ndarray,
    advertisers: np.ndarray,
    terms: np.ndarray,
    winners: np.ndarray,
) -> None:
    heap, shown_advertisers = np.empty(places.shape[1], np.int64), np.empty(places.shape[1], np.int64)
    winners[:] = 0
    winners[:, :, 0] = -1
    for query in range(len(terms)):
        count, k, floor, cap = terms[query]
        values = bids[query] * ctr[query]
        size, shown = _fill_heap(heap, values, places[query, : int(count)], floor), 0
        while size and shown < k:
            best = heap[0]
            size -= 1
            heap[0] = heap[size]
            _sift_down(heap, size, 0, values)
            if cap:
                advertiser = advertisers[query, best]
                if advertiser != NO_ADVERTISER and _count(shown_advertisers[:shown], advertiser) >= cap:
                    continue
                shown_advertisers[shown] = advertiser
            winner = winners[query, shown]
            winner[0], winner[1] = places[query, best], values[best]
            winner[2], winner[3], winner[4] = ctr[query, best], bids[query, best], scores[query, best]
            shown += 1


@jit(nogil=True)
def _fill_heap(heap: np.ndarray, values: np.ndarray, places: np.ndarray, floor: float) -> int:
    """Returns its size. A value that is not a number is never shown."""
    size = 0
    for position in range(len(places)):
        heap[size] = position
        size += (values[position] >= floor) & (places[position] >= 0)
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
