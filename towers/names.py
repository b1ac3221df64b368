"""Finding texts among millions without a Python dict, which is large and holds the GIL for as long as it is built."""

import numba
import numpy as np
import pyarrow as pa

_NO_BYTES = np.frombuffer(b"", np.uint8)


def fingerprints(texts: pa.Array, prefix: str = "") -> np.ndarray:
    """A 64-bit hash (FNV-1a) of `prefix` joined to each text. A null reads as empty."""
    texts = texts.fill_null("") if texts.null_count else texts
    hashes = np.empty(len(texts), np.uint64)
    if len(texts):
        _, offsets, data = texts.buffers()
        starts = np.frombuffer(offsets, np.int64 if pa.types.is_large_string(texts.type) else np.int32)
        starts = starts[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
        content = _NO_BYTES if data is None else np.frombuffer(memoryview(data).toreadonly(), np.uint8)
        _hash(np.frombuffer(prefix.encode(), np.uint8), starts, content, hashes)
    return hashes


def places_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted value lies in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    places = ordered[:-1].searchsorted(wanted)
    places[ordered[places] != wanted] = -1
    return places


class Names:
    """Numbers texts by their place. Among ten million names, one stranger in 10^12 is mistaken for one of them."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts
        hashes = fingerprints(texts)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._numbers = hashes[order], np.append(order, -1).astype(np.int32)

    def find(self, texts: pa.Array, prefix: str = "") -> np.ndarray:
        """The number of `prefix` joined to each text, or -1."""
        return self._numbers[places_in(self._hashes, fingerprints(texts, prefix))]


@numba.njit(nogil=True, cache=True)
def _hash(prefix: np.ndarray, starts: np.ndarray, content: np.ndarray, hashes: np.ndarray) -> None:
    prime, seed = np.uint64(0x100000001B3), np.uint64(0xCBF29CE484222325)
    for byte in prefix:
        seed = (seed ^ np.uint64(byte)) * prime
    for text in range(len(hashes)):
        state = seed
        for place in range(starts[text], starts[text + 1]):
            state = (state ^ np.uint64(content[place])) * prime
        hashes[text] = state
