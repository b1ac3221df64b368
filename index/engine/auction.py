"""From ranked candidates to the ads shown: value, the floor, and the cap on each advertiser."""

from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from index.query.requests import Recommend
from kernels.jit import jit

_FEW = 100  # up to this many are found faster by insertion than by sorting 1,000


class Columns(Protocol):
    def column(self, name: str, places: np.ndarray) -> list[Any]:
        """A stored column of these ads."""


class Ranked(NamedTuple):
    """One request's candidates, in the order of retrieval. An ad's value is its bid times its `ctr`."""

    places: np.ndarray
    scores: np.ndarray
    ctr: np.ndarray
    bids: np.ndarray

    def by_value(self, first: int | None = None, least: float | None = None) -> np.ndarray:
        """Positions by falling value: all that are worth at least `least`, or the `first` of those."""
        least = -np.inf if least is None else least
        if first is not None and first <= _FEW:
            return _best_few(self.ctr, self.bids, first, least)
        values = self.bids * self.ctr
        order = np.argsort(-values, kind="stable")
        return order[values[order] >= least][:first]

    def figures(self, positions: np.ndarray) -> np.ndarray:
        """A row for each: value, ctr, bid and score."""
        return _figures(self.scores, self.ctr, self.bids, positions)


def choose(view: Columns, ranked: Ranked, request: Recommend) -> np.ndarray:
    """The positions of the candidates to show, best first. Ads with no advertiser are under no cap."""
    if request.per_advertiser is None:
        return ranked.by_value(request.k, request.min_value)
    order = ranked.by_value(least=request.min_value)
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


@jit()
def _best_few(ctr: np.ndarray, bids: np.ndarray, first: int, least: float) -> np.ndarray:
    """Equal values keep their order. A value that is not a number is never shown."""
    order, values, count = np.empty(min(first, len(bids)), np.int64), np.empty(min(first, len(bids))), 0
    for position in range(len(bids)):
        value = bids[position] * ctr[position]
        if not value >= least or (count == len(order) and value <= values[-1]):
            continue
        count = min(count + 1, len(order))
        at = count - 1
        while at and values[at - 1] < value:
            order[at], values[at], at = order[at - 1], values[at - 1], at - 1
        order[at], values[at] = position, value
    return order[:count]


@jit()
def _figures(scores: np.ndarray, ctr: np.ndarray, bids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    figures = np.empty((len(positions), 4))
    for row, at in enumerate(positions):
        figures[row, 0], figures[row, 1] = bids[at] * ctr[at], ctr[at]
        figures[row, 2], figures[row, 3] = bids[at], scores[at]
    return figures
