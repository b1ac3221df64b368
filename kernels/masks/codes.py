"""Masks of the rows that hold a wanted code."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kernels.cuda import kernel
from kernels.jit import jit
from kernels.masks.launch import BLOCK, WORDS_A_WARP, grid
from kernels.transfer import to_device, upload

_SOURCE = Path(__file__).with_suffix(".cu")


class CodeColumn:
    """A column of int32 codes on a device: one a row with -1 for missing, or any number, each with its row."""

    def __init__(self, size: int, codes: Tensor, rows: Tensor | None = None) -> None:
        self._words, self._codes, self._rows = -(-size // 32), codes, rows

    @classmethod
    def from_arrays(cls, size: int, codes: np.ndarray, rows: np.ndarray | None, device: torch.device) -> "CodeColumn":
        return cls(size, upload(codes, device), None if rows is None else upload(rows, device))

    def between(self, low: int, end: int) -> Tensor:
        """The rows with a code from `low` up to, not including, `end`."""
        return self._match(low, max(0, end - low), None)

    def among(self, codes: np.ndarray) -> Tensor:
        if len(codes) <= 1:
            return self._match(int(codes.sum()), len(codes), None)
        low, high = int(codes.min()), int(codes.max())
        table = np.zeros((high - low) // 8 + 1, np.uint8)
        np.bitwise_or.at(table, (codes - low) >> 3, (1 << ((codes - low) & 7)).astype(np.uint8))
        return self._match(low, high - low + 1, table)

    def flagged(self, flags: np.ndarray) -> Tensor:
        """The rows with a code whose flag is set. There must be at least one flag."""
        return self._match(0, len(flags), np.packbits(flags, bitorder="little"))

    def _match(self, low: int, span: int, table: np.ndarray | None) -> Tensor:
        codes, rows, device = self._codes, self._rows, self._codes.device
        mask = (torch.empty if rows is None else torch.zeros)((1, self._words), dtype=torch.int32, device=device)
        if device.type == "cuda":
            sent = None if table is None else to_device(table, device)
            name, column = ("match_rows", (codes,)) if rows is None else ("match_pairs", (codes, rows))
            wanted = (len(codes), low, span, sent)
            kernel(_SOURCE, name, device)(grid(len(codes), 32 * WORDS_A_WARP), BLOCK, *column, *wanted, mask)
            return mask
        met = np.zeros(32 * -(-len(codes) // 32), np.bool_)
        _match_codes(codes.numpy(), low, span, np.zeros(0, np.uint8) if table is None else table, met)
        if rows is not None:
            met = _any_by_row(met, rows.numpy(), 32 * self._words)
        mask.numpy()[0] = np.packbits(met, bitorder="little").view("<i4")
        return mask


def pack_mask(flags: Tensor) -> Tensor:
    """The mask [1, words] of a boolean for each row."""
    return CodeColumn(len(flags), flags.to(torch.int32)).between(1, 2)


def full_mask(size: int, device: torch.device) -> Tensor:
    """The mask [1, words] that all of `size` rows pass."""
    mask = torch.full((1, -(-size // 32)), -1, dtype=torch.int32, device=device)
    if size % 32:
        mask[:, -1:].fill_((1 << size % 32) - 1)
    return mask


@jit(nogil=True)
def _match_codes(codes: np.ndarray, low: int, span: int, table: np.ndarray, met: np.ndarray) -> None:
    if len(table) == 0:
        for at in range(len(codes)):
            met[at] = np.uint32(codes[at] - low) < np.uint32(span)
        return
    for at in range(len(codes)):
        place = np.uint32(codes[at] - low)
        inside = place < np.uint32(span)
        met[at] = (table[np.uint32((place >> 3) * inside)] >> (place & 7)) & inside


@jit(nogil=True)
def _any_by_row(met: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    found = np.zeros(size, np.bool_)
    for at in range(len(rows)):
        found[np.uint32(rows[at])] |= met[at]
    return found
