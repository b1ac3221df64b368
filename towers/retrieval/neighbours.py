"""Which ads are clicked soon after which."""

import numba
import numpy as np

from towers.clicks import Clicks

NEIGHBOURS = 32  # kept for each ad
FOLDS = 4
AHEAD = 40
BEHIND = 20
BACK = 0.5
ALPHA = 0.5
SHRINK = 10.0
MAX_SOURCES = 2000


def neighbour_tables(clicks: Clicks, ads: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    owners = clicks.owners()
    tables = []
    for fold in range(FOLDS + 1):
        used = np.flatnonzero(owners % FOLDS != fold)
        by_ad = used[np.argsort(clicks.ads[used], kind="stable")]
        counts = np.bincount(clicks.ads[used], minlength=ads)
        starts = np.append(0, counts.cumsum())
        size = np.count_nonzero(counts) * NEIGHBOURS
        offsets, found, weights = np.zeros(ads + 1, np.int64), np.empty(size, np.int32), np.empty(size, np.float32)
        scale = (counts + SHRINK) ** -ALPHA
        _link(
            clicks.ads,
            owners,
            by_ad,
            starts,
            scale,
            AHEAD,
            BEHIND,
            BACK,
            np.zeros(ads),
            np.empty(ads, np.int32),
            offsets,
            found,
            weights,
        )
        tables.append((offsets, found[: offsets[-1]], weights[: offsets[-1]]))
    return tables


@numba.njit(nogil=True, cache=True)
def _link(ads, owners, by_ad, starts, scale, ahead, behind, back, sums, touched, offsets, found, weights):
    for ad in range(len(scale)):
        count = 0
        for click in by_ad[starts[ad] : starts[ad + 1]]:
            for other in range(max(click - behind, 0), min(click + ahead + 1, len(ads))):
                if owners[other] == owners[click] and ads[other] != ad:
                    if sums[ads[other]] == 0:
                        touched[count] = ads[other]
                        count += 1
                    sums[ads[other]] += (
                        1 - (other - click - 1) / ahead if other > click else back * (1 - (click - other - 1) / behind)
                    )
        first, size = offsets[ad], 0
        for other in touched[:count]:
            weight, sums[other] = sums[other] * scale[ad] * scale[other], 0.0
            if size == NEIGHBOURS and weight <= weights[first + size - 1]:
                continue
            size = min(size + 1, NEIGHBOURS)
            place = first + size - 1
            while place > first and weights[place - 1] < weight:
                found[place], weights[place] = found[place - 1], weights[place - 1]
                place -= 1
            found[place], weights[place] = other, weight
        offsets[ad + 1] = first + size
