"""Finding text among millions of ids or feature names, with no Python object for each."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kernels.jit import jit
from towers.packed import END, Packed, pack_texts


class Names:
    """Distinct strings, numbered by position."""

    def __init__(self, names: pa.Array | pa.ChunkedArray) -> None:
        self.array = _flat(names)
        slots = np.full(1 << (2 * len(self.array)).bit_length(), -1, np.int32)
        self._table = (slots, *_buffers(self.array))  # a name's position lies in the first free slot from its hash on
        _fill(*self._table)

    def __len__(self) -> int:
        return len(self.array)

    def find(self, wanted: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The position of each wanted string, or -1. A null is never found."""
        if isinstance(wanted, list | tuple):
            return self.find_packed(pack_texts(wanted))
        array = _flat(wanted)
        offsets, text = _buffers(array)
        found = _find(*self._table, offsets[:-1], offsets[1:], text)
        if array.null_count:
            found[array.is_null().to_numpy(zero_copy_only=False)] = -1
        return found

    def find_packed(self, wanted: Packed) -> np.ndarray:
        return _find_packed(*self._table, wanted)

    def take(self, positions: np.ndarray) -> list[str]:
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is not among the {len(self)} names")
        return self.array.take(positions).to_pylist()


def fingerprints(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A 64-bit hash of each text. A null reads as empty."""
    return _hash_all(*_buffers(_flat(texts).fill_null("")))


@jit()
def places_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted value lies in a sorted array of distinct ones, or -1.

    The binary searches take each step together, so that their cache misses overlap.
    """
    places, span = np.zeros(len(wanted), np.int64), len(ordered)
    while span > 1:
        for at in range(len(wanted)):
            places[at] += span // 2 * (ordered[places[at] + span // 2] <= wanted[at])
        span -= span // 2
    for at in range(len(wanted)):
        places[at] = places[at] if span and ordered[places[at]] == wanted[at] else -1
    return places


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


@jit(inline="always")
def _hash(text: np.ndarray, start: int, end: int) -> np.uint64:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for position in range(start, end):
        value = (value ^ np.uint64(text[np.uint64(position)])) * np.uint64(0x100000001B3)
    return value


@jit(nogil=True)
def _hash_all(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for number in range(len(hashes)):
        hashes[number] = _hash(text, offsets[number], offsets[number + 1])
    return hashes


@jit(inline="always")
def _first_slot(text: np.ndarray, start: int, end: int, slots: int) -> int:
    value = _hash(text, start, end)
    return int(np.int64((value ^ (value >> np.uint64(32))) & np.uint64(slots - 1)))


@jit(nogil=True)
def _fill(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    for number in range(len(offsets) - 1):
        slot = _first_slot(text, offsets[number], offsets[number + 1], len(slots))
        while slots[slot] >= 0:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = number


@jit(nogil=True)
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


@jit()  # it keeps the GIL, which takes longer to win back than a batch's texts take
def _find_packed(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, wanted: Packed) -> np.ndarray:
    ends, count = np.empty(len(wanted) + 2, np.int64), 0
    ends[0] = -1
    for position in range(len(wanted)):
        ends[count + 1] = position
        count += wanted[position] == END
    return _find(slots, offsets, text, ends[:count] + 1, ends[1 : count + 1], wanted)
