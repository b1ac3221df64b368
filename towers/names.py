"""Finding text among millions of ids or feature names, with no Python object for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kernels.jit import jit
from towers.packed import END, Packed, pack_texts

_SEED, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)  # FNV-1a's
_SPARSE_SLOTS = 1 << 12  # a small table is mostly empty, so that nearly every miss ends at its first slot
_FEW_BYTES = 1 << 18  # looking these up takes less time than winning the GIL back would


class Wanted(NamedTuple):
    """Texts with their hashes, to be looked up in several sets of names."""

    hashes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    text: np.ndarray

    @classmethod
    def of(cls, packed: Packed) -> "Wanted":
        return cls._make((*hash_packed(packed), packed))


class Names:
    """Distinct strings, numbered by position."""

    def __init__(self, names: pa.Array | pa.ChunkedArray) -> None:
        self.array = _flat(names)
        slots = np.full(max(_SPARSE_SLOTS, 1 << (2 * len(self.array)).bit_length()), -1, np.int32)
        self.table = (slots, *text_buffers(self.array))  # a name's position is in the first free slot from its hash on
        _fill(*self.table)

    def __len__(self) -> int:
        return len(self.array)

    def find(self, wanted: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The position of each wanted string, or -1. A null is never found."""
        if isinstance(wanted, list | tuple):
            return self.find_packed(pack_texts(wanted))
        array = _flat(wanted)
        offsets, text = text_buffers(array)
        found = _find_many(self.table, offsets, text)
        if array.null_count:
            found[array.is_null().to_numpy(zero_copy_only=False)] = -1
        return found

    def find_packed(self, wanted: Packed | Wanted) -> np.ndarray:
        if isinstance(wanted, Wanted):
            return find_in(self.table, (*wanted,))
        return (_find_few if len(wanted) <= _FEW_BYTES else _find_packed_freely)(self.table, wanted)

    def take(self, positions: np.ndarray) -> list[str]:
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is not among the {len(self)} names")
        return self.array.take(positions).to_pylist()


def fingerprints(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A 64-bit hash of each text. A null reads as empty."""
    return _hash_all(*text_buffers(_flat(texts).fill_null("")))


@jit()
def places_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted value lies in a sorted array of distinct ones, or -1."""
    places = last_at_most(ordered, wanted)
    for at in range(len(wanted)):
        places[at] = places[at] if len(ordered) and ordered[places[at]] == wanted[at] else -1
    return places


@jit()
def last_at_most(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted value, the last place of a sorted array that holds no more, or else 0.

    The binary searches take each step together, so that their cache misses overlap.
    """
    places, span = np.zeros(len(wanted), np.int64), len(ordered)
    while span > 1:
        for at in range(len(wanted)):
            places[at] += span // 2 * (ordered[places[at] + span // 2] <= wanted[at])
        span -= span // 2
    return places


def _flat(names: pa.Array | pa.ChunkedArray) -> pa.Array:
    if names.type != pa.large_string():  # even a cast that does nothing gives up the GIL
        names = names.cast(pa.large_string())
    return names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names


def text_buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and the bytes of a `large_string` array, not copied."""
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
    value = _SEED
    for position in range(start, end):
        value = (value ^ np.uint64(text[np.uint64(position)])) * _PRIME
    return value


@jit(nogil=True)
def _hash_all(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for number in range(len(hashes)):
        hashes[number] = _hash(text, offsets[number], offsets[number + 1])
    return hashes


@jit(inline="always")
def _first_slot(hashed: np.uint64, slots: np.ndarray) -> np.uint64:
    return (hashed ^ (hashed >> np.uint64(32))) & np.uint64(len(slots) - 1)


@jit(nogil=True)
def _fill(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    for number in range(len(offsets) - 1):
        slot = _first_slot(_hash(text, offsets[number], offsets[number + 1]), slots)
        while slots[slot] >= 0:
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        slots[slot] = number


@jit()
def hash_packed(text: Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each text's hash, start and end. The loop has no branch, since the texts' lengths cannot be foreseen."""
    room = 1
    for byte in text:
        room += byte == END
    hashes, ends = np.empty(room, np.uint64), np.empty(room + 1, np.int64)
    value, count, ends[0] = _SEED, np.uint64(0), -1
    for position in range(len(text)):
        byte = text[np.uint64(position)]
        hashes[count], ends[count + np.uint64(1)] = value, position
        count += np.uint64(byte == END)
        value = _SEED if byte == END else (value ^ np.uint64(byte)) * _PRIME
    return hashes[: room - 1], ends[: room - 1] + 1, ends[1:room]


@jit(nogil=True)
def _find_many(table: tuple[np.ndarray, ...], offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    return find_in(table, (_hash_all(offsets, text), offsets[:-1], offsets[1:], text))


@jit(nogil=True)
def _find_packed_freely(table: tuple[np.ndarray, ...], packed: Packed) -> np.ndarray:
    return _find_few(table, packed)


@jit()
def _find_few(table: tuple[np.ndarray, ...], packed: Packed) -> np.ndarray:
    return find_in(table, (*hash_packed(packed), packed))


@jit()
def find_in(table: tuple[np.ndarray, ...], texts: tuple[np.ndarray, ...]) -> np.ndarray:
    """`Names.find` for compiled code, from its `table` and the parts of a `Wanted`.

    Each round tries the next slot of every text that is still open, so that their cache misses overlap.
    """
    (slots, offsets, text), (hashes, starts, ends, wanted) = table, texts
    found, still_open = np.full(len(hashes), -1), np.arange(len(hashes)).astype(np.uint64)
    numbers, firsts, count, step = np.empty_like(still_open), np.empty_like(still_open), len(hashes), np.uint64(0)
    while count:
        tried, count = count, 0
        for query in still_open[:tried]:
            number = slots[(_first_slot(hashes[query], slots) + step) & np.uint64(len(slots) - 1)]
            still_open[count], numbers[count] = query, number
            count += number >= 0
        for at in range(count):
            firsts[at] = offsets[numbers[at]]
        tried, count = count, 0
        for at in range(tried):
            query, number, first = still_open[at], numbers[at], firsts[at]
            start, length = np.uint64(starts[query]), ends[query] - starts[query]
            differs = np.uint8(offsets[number + np.uint64(1)] - np.int64(first) != length)
            for byte in range(np.uint64(0 if differs else length)):
                differs |= text[first + byte] ^ wanted[start + byte]
            found[query], still_open[count] = -1 if differs else np.int64(number), query
            count += differs != 0
        step += np.uint64(1)
    return found
