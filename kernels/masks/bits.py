"""Making masks, and reading and writing single rows of them."""

import numpy as np
import torch

from kernels.transfer import to_device


def pack(flags: np.ndarray) -> np.ndarray:
    words = np.zeros((len(flags) + 31) // 32, np.int32)
    packed = np.packbits(flags, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    return words


def read_bits(mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`[queries, *rows.shape]` of 0 and 1."""
    return (mask[:, rows >> 5] >> (rows & 31).int()) & 1


def with_bits(mask: torch.Tensor, rows: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    """A new mask with `bits` at these distinct rows."""
    queries = max(len(mask), len(bits))
    steps = ((bits - read_bits(mask, rows)) << (rows & 31).int()).expand(queries, -1)
    return mask.expand(queries, -1).index_add(1, rows >> 5, steps).contiguous()


def full_mask(size: int, device: torch.device) -> torch.Tensor:
    """The mask [1, words] that all of `size` rows pass."""
    return to_device(pack(np.ones(size, bool))[None], device)
