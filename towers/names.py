"""Finding texts among millions without a Python dict, which is large and holds the GIL for as long as it is built."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa

_END = 0xFF  # follows each joined text: no UTF-8 holds this byte


class NameTable(NamedTuple):
    """Name `n` is `text[offsets[n]:offsets[n + 1]]`, and `n` lies in the first free slot from its hash on."""

    slots: np.ndarray
    offsets: np.ndarray
    text: np.ndarray


class Names:
    """Distinct texts, numbered by their place.

    Python strings cross to and from the table joined into one: Arrow's conversions cost more than the search.
    """

    def __init__(self, names: pa.Array | pa.ChunkedArray) -> None:
        self.array = _flat(names)
        self.table = NameTable(np.full(1 << (2 * len(names)).bit_length(), -1, np.int32), *_buffers(self.array))
        _fill(*self.table)

    def __len__(self) -> int:
        return len(self.array)

    def find(self, wanted: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The number of each wanted text, or -1. A null is never found."""
        if isinstance(wanted, list | tuple):
            return find_joined(*self.table, join(wanted), len(wanted))
        array = _flat(wanted)
        offsets, text = _buffers(array)
        found = _find(*self.table, offsets[:-1], offsets[1:], text)
        if array.null_count:
            found[array.is_null().to_numpy(zero_copy_only=False)] = -1
        return found

    def take(self, numbers: np.ndarray) -> list[str]:
        numbers = np.ascontiguousarray(numbers, np.int64)
        texts = _gather(self.table.offsets, self.table.text, numbers).tobytes().decode().split("\0")[:-1]
        return texts if len(texts) == len(numbers) else self.array.take(numbers).to_pylist()  # one holds a NUL


def join(texts: Sequence[str], prefix: str = "") -> bytes:
    """The texts, each after the prefix, as `find_joined` reads them."""
    joined = (prefix + f"\0{prefix}".join(texts)).encode(errors="surrogatepass")
    if joined.count(0) == len(texts) - 1:
        return joined.replace(b"\0", bytes([_END]))
    return bytes([_END]).join((prefix + text).encode(errors="surrogatepass") for text in texts)


def fingerprints(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A 64-bit hash of each text. A null reads as empty."""
    return _hash_all(*_buffers(_flat(texts).fill_null("")))


def _flat(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    texts = texts.cast(pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, text = array.buffers()
    views = (
        np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset) if len(array) else np.zeros(1, np.int64),
        np.frombuffer(text or b"", np.uint8),
    )
    for view in views:
        view.flags.writeable = False  # so that Numba compiles one signature
    return views


@numba.njit(cache=True, nogil=True, inline="always")
def _hash(text: np.ndarray, start: int, end: int) -> np.uint64:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for position in range(np.uint64(start), np.uint64(end)):
        value = (value ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
    return value


@numba.njit(cache=True, nogil=True, inline="always")
def _first_slot(value: np.uint64, slots: int) -> np.int64:
    return np.int64((value ^ (value >> np.uint64(32))) & np.uint64(slots - 1))


@numba.njit(cache=True, nogil=True)
def _hash_all(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for number in range(len(hashes)):
        hashes[number] = _hash(text, offsets[number], offsets[number + 1])
    return hashes


@numba.njit(cache=True, nogil=True)
def _fill(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    for number in range(len(offsets) - 1):
        slot = _first_slot(_hash(text, offsets[number], offsets[number + 1]), len(slots))
        while slots[slot] >= 0:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = number


@numba.njit(cache=True, nogil=True)
def _find(
    slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, starts: np.ndarray, ends: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    firsts, found = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    for query in range(len(found)):
        firsts[query] = _first_slot(_hash(wanted, starts[query], ends[query]), len(slots))
    for query in range(len(found)):  # a loop with no branch, so that the cache misses of several queries overlap
        found[query] = slots[firsts[query]]
    for query in range(len(found)):
        start, length, slot, number = starts[query], ends[query] - starts[query], firsts[query], found[query]
        while number >= 0:
            if offsets[number + 1] - offsets[number] == length:
                same = 0
                while same < length and text[offsets[number] + same] == wanted[start + same]:
                    same += 1
                if same == length:
                    break
            slot = (slot + 1) & (len(slots) - 1)
            number = slots[slot]
        found[query] = number
    return found


@numba.njit(cache=True, nogil=True)
def find_joined(slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, joined: bytes, count: int) -> np.ndarray:
    """`Names.find` for compiled code: the numbers of the `count` texts that `join` was given."""
    wanted = np.frombuffer(joined, np.uint8)
    starts, ends, query = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for position in range(len(wanted)):
        ends[query] = position
        query += wanted[position] == _END
    for query in range(count):
        starts[query] = ends[query - 1] + 1 if query else 0
    if count:
        ends[-1] = len(wanted)
    return _find(slots, offsets, text, starts, ends, wanted)


@numba.njit(cache=True, nogil=True, boundscheck=True)
def _gather(offsets: np.ndarray, text: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """These names, with a NUL after each."""
    size = len(numbers)
    for number in numbers:
        size += offsets[number + 1] - offsets[number]
    joined, filled = np.zeros(size, np.uint8), 0
    for number in numbers:
        for position in range(offsets[number], offsets[number + 1]):
            joined[filled], filled = text[position], filled + 1
        filled += 1
    return joined
