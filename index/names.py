"""Finding text among millions of ids or feature names, with no Python object for each."""

from collections.abc import Sequence

import numba
import numpy as np
import pyarrow as pa

_SMALL = 4096  # a dict of this many is quicker to make and to ask than the table


class Names:
    """Distinct strings, numbered by position."""

    def __init__(self, names: pa.Array | pa.ChunkedArray) -> None:
        self.array = _flat(names)
        self._small: dict[str, int] | None = None
        if len(self.array) <= _SMALL:
            self._small = {name: number for number, name in enumerate(self.array.to_pylist())}
            return
        self._offsets, self._text = _buffers(self.array)
        self._slots = np.full(1 << (2 * len(self.array)).bit_length(), -1, np.int32)
        _fill(self._slots, self._offsets, self._text)

    def __len__(self) -> int:
        return len(self.array)

    def find(self, wanted: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The position of each wanted string, or -1."""
        is_arrow = isinstance(wanted, pa.Array | pa.ChunkedArray)
        if self._small is not None:
            texts = wanted.to_pylist() if is_arrow else wanted  # type: ignore[union-attr]
            return np.fromiter((self._small.get(text, -1) for text in texts), np.int64, len(wanted))
        array = _flat(wanted) if is_arrow else pa.array(wanted, pa.large_string())
        return _find(self._slots, self._offsets, self._text, *_buffers(array))

    def take(self, positions: np.ndarray) -> list[str]:
        return self.array.take(positions).to_pylist()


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
    slots: np.ndarray, offsets: np.ndarray, text: np.ndarray, wanted_offsets: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    found = np.full(len(wanted_offsets) - 1, -1, np.int64)
    for query in range(len(found)):
        start, end = wanted_offsets[query], wanted_offsets[query + 1]
        slot = _first_slot(wanted, start, end, len(slots))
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
