"""A logistic regression of impressions in which each ad has a random effect, with its posterior by Laplace's method.

A log that a ranker served shows few ads many times. Without their effects, each impression would count as fresh
evidence about every other ad.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from towers.calibration import sigmoid

_FIRST_SPREAD = 0.15  # of the ads' effects
_FIRST_WEIGHT = 5.0  # that start counts as so many well-known ads
_MOST_STEPS = 50
_LONGEST_STEP = 1.0  # in any impression's logit
_SETTLED = 1e-3


class Impressions(NamedTuple):
    terms: np.ndarray  # [impressions, weights]
    offsets: np.ndarray  # added to the logits
    ads: np.ndarray  # the number of each one's effect
    clicked: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Impressions":
        return Impressions(*(part[rows] for part in self))


class Curvature(NamedTuple):
    """Of the log of the posterior. The effects' block is diagonal, so they are eliminated first."""

    weights: np.ndarray  # [weights, weights], with the effects eliminated
    effects: np.ndarray  # [ads]
    cross: np.ndarray  # [ads, weights]

    @classmethod
    def at(cls, rows: Impressions, chances: np.ndarray, spreads: np.ndarray, ad_spreads: np.ndarray) -> "Curvature":
        """The spreads are those of the priors of the weights, and of the effects."""
        variances = chances * (1 - chances)
        places = rows.ads, np.arange(len(variances))
        by_ad = scipy.sparse.csr_array((variances, places), shape=(len(ad_spreads), len(variances)))
        effects = by_ad.sum(1) + ad_spreads**-2
        cross = by_ad @ rows.terms
        weights = (rows.terms.T * variances) @ rows.terms + np.diag(spreads**-2)
        return cls(weights - (cross.T / effects) @ cross, effects, cross)

    def error(self, terms: np.ndarray, ads: np.ndarray, chances: np.ndarray) -> float:
        """The standard deviation of the log of the clicks that these other impressions are predicted to get."""
        slopes = chances * (1 - chances) / chances.sum()
        by_weight = slopes @ terms
        by_effect = np.bincount(ads, slopes, len(self.effects))
        weights, effects = self.solve(by_weight, by_effect)
        return float(np.sqrt(by_weight @ weights + by_effect @ effects))

    def solve(self, by_weight: np.ndarray, by_effect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.linalg.solve(self.weights, by_weight - self.cross.T @ (by_effect / self.effects))
        return weights, (by_effect - self.cross @ weights) / self.effects


class Regression:
    """Constructing it fits it. The weights have a normal prior, and the spread of the `ads` effects is learned."""

    def __init__(self, rows: Impressions, ads: int, means: np.ndarray, spreads: np.ndarray) -> None:
        self.weights = means.copy()
        self.effects = np.zeros(ads)
        self.spread = _FIRST_SPREAD
        for _ in range(_MOST_STEPS):
            chances = sigmoid(self.logits(rows))
            errors = rows.clicked - chances
            by_weight = errors @ rows.terms - (self.weights - means) / spreads**2
            by_effect = np.bincount(rows.ads, errors, ads) - self.effects / self.spread**2
            curvature = Curvature.at(rows, chances, spreads, np.full(ads, self.spread))
            weights, effects = curvature.solve(by_weight, by_effect)
            longest = np.abs(rows.terms @ weights + effects[rows.ads]).max(initial=0)
            share = _LONGEST_STEP / max(longest, _LONGEST_STEP)
            self.weights += share * weights
            self.effects += share * effects
            if longest < _SETTLED:
                break
            self.spread = self._next_spread(curvature)

    def logits(self, rows: Impressions) -> np.ndarray:
        return rows.terms @ self.weights + rows.offsets + self.effects[rows.ads]

    def _next_spread(self, curvature: Curvature) -> float:
        """MacKay's estimate. `known` sums the share of each effect's precision that the log gave."""
        known = (1 - self.spread**-2 / curvature.effects).sum()
        squares = self.effects @ self.effects
        return float(np.sqrt((squares + _FIRST_WEIGHT * _FIRST_SPREAD**2) / (known + _FIRST_WEIGHT)))
