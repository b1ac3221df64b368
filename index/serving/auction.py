"""From ranked candidates to the ads shown: value, the floor, and the cap on each advertiser."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from index.serving.requests import Recommend


class Columns(Protocol):
    def column(self, name: str, places: np.ndarray) -> list[Any]:
        """A stored column of these ads."""


@dataclass(frozen=True)
class Ranked:
    """One request's candidates, in the order of retrieval."""

    places: np.ndarray
    scores: np.ndarray
    ctr: np.ndarray
    bids: np.ndarray

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self.bids * self.ctr

    def by_value(self, first: int | None = None) -> np.ndarray:
        """Positions by falling value: all of them, or at least the `first`."""
        if first is None or first >= len(self.values):
            return np.argsort(-self.values, kind="stable")
        best = (self.values >= np.partition(self.values, -first)[-first]).nonzero()[0]
        return best[(-self.values[best]).argsort(kind="stable")]


def choose(view: Columns, ranked: Ranked, request: Recommend) -> np.ndarray:
    """The positions of the candidates to show, best first. Ads with no advertiser are under no cap."""
    order = ranked.by_value(request.k if request.per_advertiser is None else None)
    if request.min_value is not None:
        order = order[ranked.values[order] >= request.min_value]
    if request.per_advertiser is None:
        return order[: request.k]
    shown: Counter[str] = Counter()
    chosen: list[int] = []
    step = 4 * request.k  # advertisers are read only as far as needed
    for first in range(0, len(order), step):
        part = order[first : first + step]
        for position, advertiser in zip(part.tolist(), view.column("advertiser", ranked.places[part]), strict=True):
            shown[advertiser] += 1
            if advertiser is None or shown[advertiser] <= request.per_advertiser:
                chosen.append(position)
        if len(chosen) >= request.k:
            break
    return np.array(chosen[: request.k], np.int64)
