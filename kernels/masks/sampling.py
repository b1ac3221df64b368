"""Drawing rows from masks at random, on any device and without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from kernels.transfer import to_device


def sample_rows(masks: Tensor, wanted: np.ndarray, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Masks that keep `wanted` rows of each of these, or all if it has fewer; and how many rows each had.

    The rows of one mask are equally likely. They are taken at even steps through them, from a random start.
    """
    device, steps = masks.device, np.arange(max(wanted.max(), 1))
    shares = (steps + random.random((len(wanted), 1))) / np.maximum(wanted, 1)[:, None]
    shares = to_device(np.where(steps < wanted[:, None], shares, 1.0), device)
    counts = _count_bits(masks)
    ends = counts.cumsum(1, dtype=torch.int32)
    totals = ends[:, -1:]
    ranks = (shares * totals).int()  # [queries, steps], ascending
    is_taken = ranks < totals
    is_taken[:, 1:] &= ranks[:, 1:] != ranks[:, :-1]

    words = torch.searchsorted(ends, ranks, right=True).clamp_max(masks.shape[1] - 1)
    in_word = ranks - ends.gather(1, words) + counts.gather(1, words)
    bits = (masks.gather(1, words)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device)) & 1
    bit = (bits.cumsum(2) <= in_word[:, :, None]).sum(2).clamp_max(31).int()
    return torch.zeros_like(masks).scatter_add_(1, words, is_taken.int() << bit), totals[:, 0]


def _count_bits(words: Tensor) -> Tensor:
    """By sums of neighbours in each word: of bits, of pairs, of fours, and then of its bytes."""
    pairs = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    fours = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    eights = (fours + (fours >> 4)) & 0x0F0F0F0F
    return (eights * 0x01010101) >> 24
