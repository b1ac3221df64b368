"""Masks: a bit for each row, 32 to an int32 word, lowest bit first."""

import numpy as np
import torch

from kernels.transfer import to_device


def pack(flags: np.ndarray) -> np.ndarray:
    words = np.zeros((len(flags) + 31) // 32, np.int32)
    packed = np.packbits(flags, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    return words


def read_bits(mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`[queries, len(rows)]` of 0 and 1."""
    return (mask[:, rows >> 5] >> (rows & 31).int()) & 1


def with_bits(mask: torch.Tensor, rows: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    """A new mask with `bits` at these distinct rows."""
    queries = max(len(mask), len(bits))
    steps = ((bits - read_bits(mask, rows)) << (rows & 31).int()).expand(queries, -1)
    return mask.expand(queries, -1).index_add(1, rows >> 5, steps).contiguous()


def clear_bits(mask: torch.Tensor, queries: np.ndarray, rows: np.ndarray) -> None:
    """In place, in a contiguous mask with a row for each query. A pair may come twice."""
    if not len(rows):
        return
    words, word_of_row = np.unique(queries * mask.shape[1] + (rows >> 5), return_inverse=True)
    cleared = np.zeros(len(words), np.int64)
    np.bitwise_or.at(cleared, word_of_row, 1 << (rows & 31))
    index = to_device(words, mask.device)
    mask.view(-1)[index] &= to_device(~cleared.astype(np.int32), mask.device)
