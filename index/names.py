"""Finding text among millions of ids or feature names, with no Python object for each."""

from collections.abc import Sequence

import numba
import numpy as np
import pyarrow as pa


class Names:
    """Distinct strings, numbered by position.

    A request's strings cross between Python and the table as one text with NULs between them: Arrow's conversions cost
    more than the search. The rare string that holds a NUL goes through Arrow.
    """

    def __init__(self, names: pa.Array | pa.ChunkedArray) -> None:
        self.array = _flat(names)
        self._offsets, self._text = _buffers(self.array)
        self._slots = np.full(1 << (2 * len(self.array)).bit_length(), -1, np.int32)
        _fill(self._slots, self._offsets, self._text)

    def __len__(self) -> int:
        return len(self.array)

    def find(self, wanted: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The position of each wanted string, or -1."""
        if isinstance(wanted, list | tuple):
            joined = "\0".join(wanted)
            if joined.count("\0") == len(wanted) - 1:
                return _find_joined(
                    self._slots, self._offsets, self._text, np.frombuffer(joined.encode(), np.uint8), len(wanted)
                )
            wanted = pa.array(wanted, pa.large_string()) if wanted else self.array[:0]
        offsets, text = _buffers(_flat(wanted))
        return _find(self._slots, self._offsets, self._text, offsets[:-1], offsets[1:], text)

    def take(self, positions: np.ndarray) -> list[str]:
        positions = np.ascontiguousarray(positions, np.int64)
        texts = _join(self._offsets, self._text, positions).tobytes().decode().split("\0")[:-1]
        return texts if len(texts) == len(positions) else self.array.take(positions).to_pylist()


def _flat(names: pa.Array | pa.ChunkedArray) -> pa.Array:
    names = names.cast(pa.large_string())
    return names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names


def _buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, text = array.buffers()
    views = (
        np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset) if len(array) else np.zeros(1, np.int64),
        np.frombuffer(text or b"", np.uint8),
    )
    for view in views:
        view.flags.writeable = False  # so that Numba compiles one signature
    return views


@numba.njit(cache=True, nogil=True)
def _first_slot(text: np.ndarray, start: int, end: int, slots: int) -> int:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for position in range(start, end):
        value = (value ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
    return int(np.int64((value ^ (value >> np.uint64(32))) & np.uint64(slots - 1)))


@numba.njit(cache=True, nogil=True)
def _fill(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    for number in range(len(offsets) - 1):
        slot = _first_slot(text, offsets[number], offsets[number + 1], len(slots))
        while slots[slot] >= 0:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = number


@numba.njit(cache=True, nogil=True)
def _find(
    slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, starts: np.ndarray, ends: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    firsts, found = np.empty(len(starts), np.int64), np.full(len(starts), -1, np.int64)
    for query in range(len(found)):
        firsts[query] = _first_slot(wanted, starts[query], ends[query], len(slots))
    for query in range(len(found)):  # apart from the hashing, so that the cache misses of several queries overlap
        start, end, slot = starts[query], ends[query], firsts[query]
        while slots[slot] >= 0:
            number = slots[slot]
            if offsets[number + 1] - offsets[number] == end - start:
                same = 0
                while same < end - start and text[offsets[number] + same] == wanted[start + same]:
                    same += 1
                if same == end - start:
                    found[query] = number
                    break
            slot = (slot + 1) & (len(slots) - 1)
    return found


@numba.njit(cache=True, nogil=True)
def _find_joined(
    slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, joined: np.ndarray, count: int
) -> np.ndarray:
    starts, ends, query = np.zeros(count, np.int64), np.full(count, len(joined), np.int64), 0
    for position in range(len(joined)):
        if joined[position] == 0:
            ends[query], starts[query + 1], query = position, position + 1, query + 1
    return _find(slots, offsets, text, starts, ends, joined)


@numba.njit(cache=True, nogil=True, boundscheck=True)
def _join(offsets: np.ndarray, text: np.ndarray, positions: np.ndarray) -> np.ndarray:
    size = len(positions)
    for number in positions:
        size += offsets[number + 1] - offsets[number]
    joined, filled = np.zeros(size, np.uint8), 0
    for number in positions:
        for position in range(offsets[number], offsets[number + 1]):
            joined[filled], filled = text[position], filled + 1
        filled += 1
    return joined
