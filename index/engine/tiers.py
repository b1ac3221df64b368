"""Which of the overlay's parts to make again. Each part costs every query some time, and each merge costs its size.

The smallest part is made again with each edit until it is full. Above it, each part is `RATIO` times the size of all
smaller ones together. So 20,000 ads lie in three or four parts, and an ad is merged some `RATIO` times for each tier.
"""

from collections.abc import Sequence
from typing import NamedTuple

from index.ads import Ad

SMALL = 64  # making any part takes as long as 200 more ads in it, so half of this adds a sixth to an edit
RATIO = 16
FEW = 1_000  # more edits than this take turns with other such calls, and not with the small ones
_BYTES_AN_AD = 2_048


class Size(NamedTuple):
    """Of a part, as sums of `size_of`."""

    present: int
    total: int  # with the retired rows


def size_of(ad: Ad) -> int:
    """In ordinary ads: one with a long rule or many values takes as long to prepare as many."""
    return 1 + (len(ad.targeting or "") + len(ad.fields or "") + len(ad.features or "")) // _BYTES_AN_AD


def open_part(sizes: Sequence[Size]) -> int | None:
    """The number of the part that the next edit joins, if any has room."""
    smallest = min(range(len(sizes)), key=sizes.__getitem__, default=None)
    return smallest if smallest is not None and sizes[smallest].present < SMALL else None


def parts_to_merge(sizes: Sequence[Size]) -> list[int]:
    """The numbers of the parts that should become one. A part that is mostly retired rows may be the only one."""
    still_open = open_part(sizes)
    full = sorted((number for number in range(len(sizes)) if number != still_open), key=sizes.__getitem__)
    count = smaller = 0
    for rank, (present, total) in enumerate(sizes[number] for number in full):
        if present < RATIO * smaller or 2 * present < total:
            count = rank + 1
        smaller += present
    return full[:count]
