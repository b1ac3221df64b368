"""HitMatch's terms for chosen ads: each user's weight for each feature of their candidates."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from kernels.cuda import kernel
from kernels.jit import jit
from kernels.ranking import Encoded
from kernels.transfer import to_device

MOST_FEATURES = 2048  # of one user

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _MOST_BLOCKS = 256, 16


class Terms(NamedTuple):
    """Compressed rows of each user's distinct features with their weights, and of the ads that they clicked."""

    offsets: np.ndarray
    features: np.ndarray
    weights: np.ndarray
    click_offsets: np.ndarray
    clicks: np.ndarray


def match_rows(terms: Terms, ads: Encoded, columns: range) -> Tensor:
    """The ads' numbers, then a weight for each of these columns of their ids, then 1 for an ad that was clicked.

    Each user has an equal share of the ads. The columns count features from 1, with 0 for none, and the first is the
    ad's own number.
    """
    (ids, numbers), words, users = ads, _pack(*terms), len(terms.offsets) - 1
    (rows, id_width), number_width, device = ids.shape, numbers.shape[1], ids.device
    matched = torch.empty((rows, number_width + len(columns) + 1), dtype=torch.float32, device=device)
    if device.type != "cuda":
        _match(words, users, ids.numpy(), columns.start, numbers.numpy(), matched.numpy())
        return matched
    share = rows // users
    grid = users, min(-(-share // _THREADS), _MOST_BLOCKS)
    layout = share, ids, id_width, columns.start, len(columns), numbers, number_width
    kernel(_SOURCE, "match_rows", device)(grid, (_THREADS,), to_device(words, device), *layout, matched)
    return matched


@jit()
def _pack(offsets, features, weights, click_offsets, clicks):  # type: ignore[no-untyped-def]
    """As `matching.cu` describes."""
    count = len(offsets)
    if np.diff(offsets).max() > MOST_FEATURES:
        raise ValueError("a user has too many features")
    first, middle = 2 * count, 2 * count + 2 * len(features)
    words, bits = np.empty(middle + len(clicks), np.int32), weights.view(np.int32)
    for user in range(count):
        words[user], words[count + user] = first + 2 * offsets[user], middle + click_offsets[user]
    for entry in range(len(features)):
        words[uint64(first + 2 * entry)], words[uint64(first + 2 * entry + 1)] = features[entry], bits[entry]
    for entry in range(len(clicks)):
        words[uint64(middle + entry)] = clicks[entry]
    return words


@jit(inline="always")
def _find(keys: np.ndarray, key: int) -> np.uint64:
    """The key's slot, or the empty one where it belongs."""
    last = uint64(len(keys) - 1)
    slot = uint64(key * 2654435761 >> 12) & last
    while (keys[slot] != key) & (keys[slot] != 0):
        slot = (slot + uint64(1)) & last
    return slot


@jit(nogil=True)
def _match(words, users, ids, first_column, numbers, matched):  # type: ignore[no-untyped-def]
    """A click is a feature too, whose key is negative."""
    share, number_width, floats = len(ids) // users, numbers.shape[1], words.view(np.float32)
    width = matched.shape[1] - number_width - 1
    for user in range(users):
        start, end, clicks = words[user], words[user + 1], words[words[users + 1 + user] : words[users + 2 + user]]
        size = 16
        while size < 2 * (end - start) + 4 * len(clicks):
            size *= 2
        keys, weights = np.zeros(size, np.int32), np.zeros(size, np.float32)
        for at in range(start, end, 2):
            slot = _find(keys, words[at] + 1)
            keys[slot], weights[slot] = words[at] + 1, floats[at + 1]
        for ad in clicks:
            slot = _find(keys, -1 - ad)
            keys[slot], weights[slot] = -1 - ad, 1
        for row in range(uint64(user * share), uint64((user + 1) * share)):
            for column in range(uint64(number_width)):
                matched[row, column] = numbers[row, column]
            for column in range(width):
                found = _find(keys, ids[row, uint64(first_column + column)])
                matched[row, uint64(number_width + column)] = weights[found]
            matched[row, uint64(number_width + width)] = weights[_find(keys, -ids[row, uint64(first_column)])]
