"""Finding text among millions of ids or feature names, with no Python object for each."""

from collections.abc import Iterable, Sequence

import numba
import numpy as np
import pyarrow as pa

END = 0xFF  # a byte that UTF-8 never holds
Packed = np.ndarray
"""Texts as bytes, each followed by `END`. A request's texts travel so, since Arrow costs more than the search."""

NO_TEXTS = np.zeros(0, np.uint8)


def pack_texts(texts: Iterable[str]) -> Packed:
    return np.frombuffer(bytearray([END]).join([*map(str.encode, texts), b""]), np.uint8)


def unpack_texts(packed: Packed) -> list[str]:
    return packed.tobytes().decode("utf-8", "surrogateescape").split(chr(0xDC00 + END))[:-1]


class Names:
    """Distinct strings, numbered by position. Work for one request keeps the GIL, which is slower to win back."""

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
            return self.find_packed(pack_texts(wanted))
        offsets, text = _buffers(_flat(wanted))
        return _find(self._slots, self._offsets, self._text, offsets[:-1], offsets[1:], text)

    def find_packed(self, wanted: Packed) -> np.ndarray:
        return _find_packed(self._slots, self._offsets, self._text, wanted)

    def take(self, positions: np.ndarray) -> list[str]:
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is not among the {len(self)} names")
        return unpack_texts(self.take_packed(np.ascontiguousarray(positions, np.int64)))

    def take_packed(self, places: np.ndarray, first: int = 0, others: Packed = NO_TEXTS) -> Packed:
        """The names, which are numbered from `first`. A place that is not theirs keeps its text in `others`, if any."""
        return _take(self._offsets, self._text, places, first, others)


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


@numba.njit(cache=True, inline="always")
def _first_slot(text: np.ndarray, start: int, end: int, slots: int) -> int:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for position in range(start, end):
        value = (value ^ np.uint64(text[np.uint64(position)])) * np.uint64(0x100000001B3)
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
    firsts, found = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    for query in range(len(found)):
        firsts[query] = _first_slot(wanted, starts[query], ends[query], len(slots))
    # Each step of a look-up misses the cache. Taken for all the queries in turn, their misses overlap.
    for query in range(len(found)):
        found[query] = slots[firsts[query]]
    for query in range(len(found)):
        found[query] = offsets[max(found[query], 0)]
    for query in range(len(found) if len(text) else 0):
        found[query] = text[min(found[query], len(text) - 1)]
    for query in range(len(found)):
        start, end, slot = starts[query], ends[query], firsts[query]
        found[query] = -1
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


@numba.njit(cache=True)
def _find_packed(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, wanted: Packed) -> np.ndarray:
    ends, count = np.empty(len(wanted) + 2, np.int64), 0
    ends[0] = -1
    for position in range(len(wanted)):
        ends[count + 1] = position
        count += wanted[position] == END
    return _find(slots, offsets, text, ends[:count] + 1, ends[1 : count + 1], wanted)


@numba.njit(cache=True)
def _take(offsets: np.ndarray, text: np.ndarray, places: np.ndarray, first: int, others: Packed) -> Packed:
    size = len(places) + len(others)
    for place in places:
        if 0 <= place - first < len(offsets) - 1:
            size += offsets[place - first + 1] - offsets[place - first]
    packed, filled, other = np.empty(size, np.uint8), 0, 0
    for place in places:
        own = 0 <= place - first < len(offsets) - 1
        if own:
            for position in range(offsets[place - first], offsets[place - first + 1]):
                packed[filled], filled = text[np.uint64(position)], filled + 1
        while other < len(others) and others[other] != END:
            packed[filled], filled, other = others[other], filled + (not own), other + 1
        packed[filled], filled, other = END, filled + 1, other + 1
    return packed[:filled]
