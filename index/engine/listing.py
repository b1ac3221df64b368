"""The ads of an answer. They go from arrays to JSON with no Python object for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json

from kernels.jit import jit
from towers.names import END, NO_TEXTS, Packed, pack_texts

RETRIEVED = ("score",)
RECOMMENDED = ("value", "ctr", "bid", "score")
_KEYS: dict[tuple[str, ...], Packed] = {
    names: pack_texts(f',"{name}":' for name in (*names, "fields")) for names in (RETRIEVED, RECOMMENDED)
}
_QUOTE, _BACKSLASH, _CLOSE, _COMMA, _OPEN_LIST, _CLOSE_LIST = b'"\\},[]'
_ID, _ESCAPE, _HEX = (np.frombuffer(text, np.uint8) for text in (b'{"id":"', b"\\u00", b"0123456789abcdef"))


class Listing(NamedTuple):
    ids: Packed
    names: tuple[str, ...]
    figures: np.ndarray  # float64 [ads, names]
    fields: Sequence[dict[str, Any]] | None = None

    def column(self, name: str) -> list[float]:
        return self.figures[:, self.names.index(name)].tolist()

    def json(self) -> orjson.Fragment:
        numbers = orjson.dumps(self.figures.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
        # orjson stops at 64 bits, and a field may hold any integer.
        fields = NO_TEXTS if self.fields is None else pack_texts(to_json(own).decode() for own in self.fields)
        return orjson.Fragment(_weave(self.ids, len(self.figures), _KEYS[self.names], numbers, fields).tobytes())


@jit()
def _copy(text: np.ndarray, filled: int, source: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Up to the byte `stop`, which is passed over, or to the last byte. Returns the places after, in both."""
    while at < len(source) - 1 and source[np.uint64(at)] != stop:
        text[np.uint64(filled)], filled, at = source[np.uint64(at)], filled + 1, at + 1
    return filled, at + 1


@jit()
def _weave(ids: Packed, count: int, keys: Packed, numbers: bytes, fields: Packed) -> np.ndarray:
    """`numbers` is a JSON list with a figure for each ad and each key but the last, which is that of `fields`."""
    text = np.empty(6 * len(ids) + count * (len(keys) + len(_ID) + 3) + len(numbers) + len(fields) + 2, np.uint8)
    listed, figures = np.frombuffer(numbers, np.uint8), (keys == END).sum() - 1
    text[0], filled, in_ids, in_numbers, in_fields = _OPEN_LIST, 1, 0, 1, 0
    for _ in range(count):
        for byte in _ID:
            text[filled], filled = byte, filled + 1
        while ids[in_ids] != END:
            byte = ids[in_ids]
            if byte < 32 or byte in (_QUOTE, _BACKSLASH):
                for mark in _ESCAPE:
                    text[filled], filled = mark, filled + 1
                text[filled], filled, byte = _HEX[byte >> 4], filled + 1, _HEX[byte & 15]
            text[filled], filled, in_ids = byte, filled + 1, in_ids + 1
        text[filled], filled, in_ids, in_keys = _QUOTE, filled + 1, in_ids + 1, 0
        for _ in range(figures):
            filled, in_keys = _copy(text, filled, keys, in_keys, END)
            filled, in_numbers = _copy(text, filled, listed, in_numbers, _COMMA)
        if len(fields):
            filled, in_keys = _copy(text, filled, keys, in_keys, END)
            filled, in_fields = _copy(text, filled, fields, in_fields, END)
        text[filled], text[filled + 1], filled = _CLOSE, _COMMA, filled + 2
    text[filled - (count > 0)] = _CLOSE_LIST
    return text[: filled + (count == 0)]
