"""Many texts as one array of bytes. A batch's texts travel so, since Arrow costs more than looking them up does."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import numpy as np

END = 0xFF  # a byte that UTF-8 never holds
_END_BYTE = bytes([END])
Packed = np.ndarray
"""Texts as bytes, each followed by `END`."""

NO_TEXTS = np.zeros(0, np.uint8)


def pack_texts(texts: Iterable[str]) -> Packed:
    """The texts are encoded as one, with NULs between them, unless one holds a NUL itself."""
    texts = [*texts]
    joined = bytearray("\0".join(texts) + "\0", "utf-8")
    if joined.count(0) == len(texts):
        return np.frombuffer(joined.replace(b"\0", _END_BYTE), np.uint8)
    return np.frombuffer(bytearray().join(text.encode() + _END_BYTE for text in texts), np.uint8)


def unpack_texts(packed: Packed | bytes) -> list[str]:
    return bytes(packed).decode("utf-8", "surrogateescape").split(chr(0xDC00 + END))[:-1]


def join_texts(groups: Iterable[Sequence[str]]) -> Packed:
    return pack_texts(chain.from_iterable(groups))


def offsets_of(counts: Iterable[int]) -> np.ndarray:
    """Where each of some groups starts, and where the last one ends."""
    return np.array([0, *accumulate(counts)])


def joined_array(parts: Iterable[bytes], dtype: type) -> np.ndarray:
    return np.frombuffer(bytearray().join(parts), dtype)  # writable, so that Numba compiles one signature
