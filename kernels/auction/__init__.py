"""From ranked candidates to the ads shown and their prices, within the floor and the caps."""

import struct
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kernels.auction.heap import NO_OWNER as NO_OWNER
from kernels.auction.heap import fill_winners
from kernels.cuda import kernel
from kernels.jit import jit
from kernels.scratch import scratch
from kernels.transfer import send, to_kernel, upload

_SOURCE = Path(__file__).with_name("auction.cu")
_THREADS, _SHARED_SIZE, _SORTED_BYTES = 512, 2_048, 12
COUNT, FLOOR, RESERVE = 0, 2, 5  # among a query's terms
WINNER_COLUMNS = 6


class Candidates(NamedTuple):
    """Each is contiguous, with a row for each query in the order of retrieval. An ad's value is `bids * ctr`."""

    places: Tensor  # int64 [queries, width]; -1 is no ad
    scores: Tensor  # float32
    ctr: Tensor  # float32
    bids: Tensor  # float64
    owners: Tensor  # int64, two for each: a key for its advertiser and one for its campaign, or `NO_OWNER`


class CapTable:
    """The most ads of each of some campaigns that one answer may hold."""

    def __init__(self, keys: np.ndarray, limits: np.ndarray, device: torch.device) -> None:
        self.on_host = np.ascontiguousarray(np.array([keys, limits], np.int64)[:, keys.argsort()])
        self.on_device = upload(self.on_host, device)


class OwnCaps(NamedTuple):
    """Query `q` has those from `offsets[q]` up to `offsets[q + 1]`, by ascending key, in place of the table's."""

    offsets: np.ndarray
    keys: np.ndarray
    limits: np.ndarray

    @classmethod
    def sorted(cls, offsets: np.ndarray, keys: np.ndarray, limits: np.ndarray) -> Self:
        """From keys in any order."""
        return cls(offsets, *_sort_each(offsets, keys, limits))


def run_auctions(candidates: Candidates, terms: np.ndarray, caps: CapTable, own: OwnCaps | None = None) -> Tensor:
    """Float64 [queries, most winners, 6]: each one's place, value, ctr, bid, score and price; then places of -1.

    A query's `terms` are float64: how many candidates count; k; the least value; the most ads of one advertiser, or 0
    for any number; whether campaigns' caps hold; the reserve; and whether an ad pays its bid. Otherwise it pays what
    would match the value of the next candidate of another advertiser, between the reserve and its bid.
    """
    (count, width), device = candidates.places.shape, candidates.places.device
    most = min(int(terms[:, 1].max()), width)
    winners = scratch((count, most, WINNER_COLUMNS), torch.float64, device)
    if device.type != "cuda":
        *figures, owners = (tensor.numpy() for tensor in candidates)
        own = own or OwnCaps(*(np.zeros(size, np.int64) for size in (count + 1, 0, 0)))
        arrays = (*(array.reshape(count, width) for array in figures), owners.reshape(count, width, 2))
        fill_winners(*arrays, terms, caps.on_host, *own, winners.numpy())
        return winners
    size = max(2, 1 << (width - 1).bit_length())
    room = scratch((count, size, _SORTED_BYTES), torch.uint8, device) if size > _SHARED_SIZE else None
    _own, addresses = send(own, device) if own else (None, [0, 0, 0])
    all_caps = struct.pack("5q", caps.on_device.data_ptr(), caps.on_host.shape[1], *addresses)
    arguments = (struct.pack("5q", *map(Tensor.data_ptr, candidates)), width, size, *to_kernel(terms, device), all_caps)
    run = kernel(_SOURCE, "run_auctions", device, THREADS=_THREADS, SHARED_SIZE=_SHARED_SIZE)
    run((count,), (_THREADS,), *arguments, room, most, winners)
    return winners


@jit()
def _sort_each(offsets: np.ndarray, keys: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.empty(len(keys), np.int64)
    for query in range(len(offsets) - 1):
        first, end = offsets[query], offsets[query + 1]
        for at, place in enumerate(np.argsort(keys[first:end])):
            order[first + at] = first + place
    return keys[order], limits[order]
