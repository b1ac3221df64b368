"""A filter's tests of the ads' bids. Bids change in place, so they have no stored codes as fields do."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from index.rules.filters import AnyOf
from index.rules.language import COMPARISONS, Rule, bounds_of, text_of
from kernels.masks import CodeColumn, pack_mask
from towers.values import as_number

BID = "bid"


class BidTests:
    """For one filter. A lone range is compared with the bids. For more, the bids are coded once, by ranges' ends."""

    def __init__(self, whole: AnyOf, bids: Tensor) -> None:
        self._ranges = {id(tests): _ranges(tests) for field, tests in whole.passes() if field == BID}
        self._bids = bids

    def test(self, tests: Sequence[Rule]) -> Tensor:
        """The rows that meet any test of one of the filter's passes."""
        ranges = self._ranges[id(tests)]
        if len(ranges) == 1:
            low, end = ranges[0].tolist()
            return pack_mask((self._bids >= low) & (self._bids < end))
        edges, codes = self._coded
        runs = edges.searchsorted(ranges, "right")
        opened, closed = (np.bincount(side, minlength=len(edges) + 1) for side in runs.T)
        return codes.flagged(np.cumsum(opened - closed) > 0)

    @functools.cached_property
    def _coded(self) -> tuple[np.ndarray, CodeColumn]:
        """The ends in order, and for each bid how many of them it reaches."""
        edges = np.unique(np.concatenate(list(self._ranges.values())))
        codes = torch.searchsorted(torch.from_numpy(edges).to(self._bids.device), self._bids, right=True)
        return edges, CodeColumn(len(codes), codes.to(torch.int32))


def _ranges(tests: Sequence[Rule]) -> np.ndarray:
    """[ranges, 2]: the least bid that each holds, and the least above it that it does not. None is empty."""
    listed = np.array([bid for test in tests for bid in map(_spelled_bid, test.get("in", ())) if bid is not None])
    bounded = np.array([_range(test) for test in tests if "in" not in test]).reshape(-1, 2)
    with np.errstate(over="ignore"):
        ranges = np.concatenate([np.column_stack([listed, np.nextafter(listed, np.inf)]), bounded])
    return ranges[ranges[:, 0] < ranges[:, 1]]


def _spelled_bid(value: object) -> float | None:
    """The one bid that a listed value equals, if there is one: `"1.10"` is text, and no bid."""
    if type(value) is float:
        return value
    text = text_of(value)
    return bid if text_of(bid := as_number(text)) == text else None


def _range(test: Rule) -> tuple[float, float]:
    low, high = math.nextafter(-math.inf, 0), math.nextafter(math.inf, 0)
    for key, bound in bounds_of(test).items():
        edge, inward = float(bound), math.inf if key in ("gt", "gte") else -math.inf
        if not COMPARISONS[key](edge, bound):
            edge = math.nextafter(edge, inward)
        low, high = (max(low, edge), high) if inward > 0 else (low, min(high, edge))
    return low, math.nextafter(high, math.inf)
