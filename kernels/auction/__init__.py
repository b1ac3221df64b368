"""From ranked candidates to the ads shown: value, the floor, and the cap on each advertiser."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernels.auction.heap import NO_ADVERTISER as NO_ADVERTISER
from kernels.auction.heap import fill_winners
from kernels.cuda import kernel
from kernels.scratch import scratch
from kernels.transfer import to_kernel

_SOURCE = Path(__file__).with_name("auction.cu")
_THREADS, _SHARED_SIZE, _SORTED_BYTES = 512, 2_048, 12


class Candidates(NamedTuple):
    """Each is contiguous, with a row for each query in the order of retrieval. An ad's value is `bids * ctr`."""

    places: Tensor  # int64 [queries, width]; -1 is no ad
    scores: Tensor  # float32
    ctr: Tensor  # float32
    bids: Tensor  # float64
    advertisers: Tensor  # int64: a number for each, or `NO_ADVERTISER`


def run_auctions(candidates: Candidates, terms: np.ndarray) -> Tensor:
    """Float64 [queries, most winners, 5]: the place, value, ctr, bid and score of each, best first; then places of -1.

    `terms` is float64 [queries, 4]: how many candidates count, k, the least value, and the most ads of one advertiser,
    or 0 for any number.
    """
    (count, width), device = candidates.places.shape, candidates.places.device
    most = min(int(terms[:, 1].max()), width)
    winners = scratch((count, most, 5), torch.float64, device)
    if device.type != "cuda":
        fill_winners(*(own.numpy().reshape(count, width) for own in candidates), terms, winners.numpy())
        return winners
    size = max(2, 1 << (width - 1).bit_length())
    room = scratch((count, size, _SORTED_BYTES), torch.uint8, device) if size > _SHARED_SIZE else None
    arguments = (struct.pack("5q", *map(Tensor.data_ptr, candidates)), width, size, *to_kernel(terms, device))
    run = kernel(_SOURCE, "run_auctions", device, THREADS=_THREADS, SHARED_SIZE=_SHARED_SIZE)
    run((count,), (_THREADS,), *arguments, room, most, winners)
    return winners
