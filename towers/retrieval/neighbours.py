"""Which ads are clicked soon after which.

Neighbours counted from a user's own clicks would foretell those clicks, and training would trust them too much. So
users fall into folds, and each user trains with a table that was made without their fold. Serving's is made from all.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from kernels.jit import jit
from towers.log.clicks import Clicks

NEIGHBOURS = 32  # kept for each ad
FOLDS = 4
AHEAD, BEHIND = 40, 20  # a click's weight as a neighbour falls to nothing over this many clicks
BACKWARD = 0.5  # the weight of the click just before; that of the next is 1
SHRINK = 10.0  # clicks added to each ad's count, so that one chance meeting of two rare ads does not make a link
_MOST_SOURCES = 1000  # an ad with more clicks is judged from a sample of about this many


class Neighbours(NamedTuple):
    """Compressed rows, best first: a table has a row for each ad, and several tables may follow one another."""

    offsets: np.ndarray
    ads: np.ndarray
    weights: np.ndarray


def find_neighbours(clicks: Clicks, ads: int) -> tuple[Neighbours, Neighbours]:
    """The table from all users, and those that leave out each fold. User `u` is in fold `u % FOLDS`."""
    owners, by_ad = clicks.owners(), np.argsort(clicks.ads, kind="stable")
    folds = owners[by_ad] % FOLDS

    def without(fold: int) -> Neighbours:
        return _table(clicks.ads, owners, by_ad[folds != fold], ads)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        whole, *tables = pool.map(without, range(-1, FOLDS))
    offsets = np.concatenate([[0], *(np.diff(table.offsets) for table in tables)]).cumsum()
    found, weights = (np.concatenate([table[part] for table in tables]) for part in (1, 2))
    return whole, Neighbours(offsets, found, weights)


def _table(clicked: np.ndarray, owners: np.ndarray, by_ad: np.ndarray, ads: int) -> Neighbours:
    counts = np.bincount(clicked[by_ad], minlength=ads)
    size = np.count_nonzero(counts) * NEIGHBOURS
    offsets, found, weights = np.zeros(ads + 1, np.int64), np.empty(size, np.int32), np.empty(size, np.float32)
    closeness = np.r_[BACKWARD * np.arange(1, BEHIND + 1) / BEHIND, 0, np.arange(AHEAD, 0, -1) / AHEAD]
    starts, scales = np.append(0, counts.cumsum()), (counts + SHRINK) ** -0.5
    scratch = np.zeros(ads), np.empty(ads, np.int32)
    _link(clicked, owners, by_ad, starts, scales, closeness, BEHIND, *scratch, offsets, found, weights)
    return Neighbours(offsets, found[: offsets[-1]].copy(), weights[: offsets[-1]].copy())


@jit(nogil=True)
def _link(  # type: ignore[no-untyped-def]
    clicked, owners, by_ad, starts, scales, closeness, behind, sums, touched, offsets, found, weights
):
    for ad in range(len(scales)):
        count, stride = 0, 1 + (starts[ad + 1] - starts[ad]) // _MOST_SOURCES
        for source in range(starts[ad], starts[ad + 1], stride):
            click = by_ad[source]
            for other in range(max(click - behind, 0), min(click - behind + len(closeness), len(clicked))):
                if owners[other] == owners[click] and clicked[other] != ad:
                    if sums[clicked[other]] == 0:
                        touched[count] = clicked[other]
                        count += 1
                    sums[clicked[other]] += stride * closeness[other - click + behind]
        first, size = offsets[ad], 0
        for other in touched[:count]:
            weight, sums[other] = sums[other] * scales[ad] * scales[other], 0.0
            if size == NEIGHBOURS and weight <= weights[first + size - 1]:
                continue
            size = min(size + 1, NEIGHBOURS)
            place = first + size - 1
            while place > first and weights[place - 1] < weight:
                found[place], weights[place] = found[place - 1], weights[place - 1]
                place -= 1
            found[place], weights[place] = other, weight
        offsets[ad + 1] = first + size
