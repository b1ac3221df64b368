"""Some of a generation's features, numbered anew."""

import numpy as np

from kernels.jit import jit


class Subset:
    """A hash table, since every query looks up hundreds of features and a binary search misses the cache for each."""

    def __init__(self, columns: np.ndarray) -> None:
        """The columns are distinct, and fit 31 bits."""
        self._size = len(columns)
        self._slots = np.full((1 << (2 * len(columns)).bit_length(), 2), -1, np.int32)  # a column and its position
        _fill(self._slots, columns)

    def __len__(self) -> int:
        return self._size

    def find(self, columns: np.ndarray) -> np.ndarray:
        """The position of each, or -1."""
        return _find(self._slots, columns)


@jit(inline="always")
def _first_slot(slots: np.ndarray, column: int) -> int:
    return (column * 2654435761 & 0xFFFFFFFF) * len(slots) >> 32


@jit(nogil=True)
def _fill(slots: np.ndarray, columns: np.ndarray) -> None:
    for position, column in enumerate(columns):
        slot = _first_slot(slots, column)
        while slots[slot, 0] >= 0:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot, 0], slots[slot, 1] = column, position


@jit()
def _find(slots: np.ndarray, columns: np.ndarray) -> np.ndarray:
    found = np.empty(len(columns), np.int64)
    for at in range(len(columns)):  # with no branch, so that the cache misses overlap
        found[at] = slots[np.uint64(_first_slot(slots, columns[at])), 0]
    for at in range(len(columns)):
        slot, held = _first_slot(slots, columns[at]), found[at]
        while held >= 0 and held != columns[at]:
            slot = (slot + 1) & (len(slots) - 1)
            held = slots[slot, 0]
        found[at] = slots[slot, 1]
    return found
