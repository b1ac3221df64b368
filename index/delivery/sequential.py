"""A group sequential permutation test of a canary against the active generation.

If the two are equal, their buckets are exchangeable, whatever the users' habits, the bids and the delay of clicks. So
each look has its stated error rate, and the looks' rates add up to a bound that needs no model of how they depend.
"""

import functools
import math
from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import BaseModel

from index.delivery.trials import BUCKETS, CLICKS, PREDICTED, REQUESTS, VALUE, canary_buckets

# Of each look. Over the eight, an equal model is called worse or miscalibrated in 2% of trials at most.
_VALUE_LEVEL = 0.002  # in each direction
_CALIBRATION_LEVEL = 0.0005  # in both together
_CALIBRATION_MARGIN = math.log(1.1)  # a canary's may be this much further from 1
# At the last look, weaker evidence is enough for doubt, which costs an equal model only the wait for the next training.
_DOUBTFUL_VALUE = 0.95  # of the active arm's: nearer to 10% worse than to equal
_DOUBT_VALUE_LEVEL, _DOUBT_CALIBRATION_LEVEL = 0.25, 0.05
_PERMUTATIONS = 9_999
Verdict = Literal["better", "worse", "miscalibrated", "doubtful", "undecided"]


class Arm(BaseModel):
    requests: int
    clicks: int
    value_per_request: float | None
    calibration: float | None  # predicted clicks over real ones

    @classmethod
    def of(cls, buckets: np.ndarray) -> "Arm":
        requests, value, clicks, predicted = buckets.sum(0)
        return cls(
            requests=round(requests),
            clicks=round(clicks),
            value_per_request=value / requests if requests else None,
            calibration=predicted / clicks if predicted and clicks else None,
        )


class Look(BaseModel):
    verdict: Verdict
    active: Arm
    canary: Arm


def look(sums: np.ndarray, share: float, *, last: bool) -> Look:
    """`sums` is [BUCKETS, FIGURES]. Before the `last` look, a canary that may be miscalibrated is not called better."""
    split = canary_buckets(share)
    found = Look(verdict="undecided", canary=Arm.of(sums[:split]), active=Arm.of(sums[split:]))
    if not (found.canary.requests and found.active.requests):
        return found
    splits = _splits(split)
    p_lower, p_higher = _p_values(sums[:, VALUE], sums[:, REQUESTS], splits)
    excess = _excess_miscalibration(found)
    if p_lower <= _VALUE_LEVEL:
        found.verdict = "worse"
    elif excess > 0 and _is_miscalibrated(sums, splits, split, excess, _CALIBRATION_LEVEL):
        found.verdict = "miscalibrated"
    elif p_higher <= _VALUE_LEVEL and (last or excess <= 0):
        found.verdict = "better"
    elif last:
        earns_less = p_lower <= _DOUBT_VALUE_LEVEL and _earns_much_less(sums[:split].sum(0), sums[split:].sum(0))
        if earns_less or (excess > 0 and _is_miscalibrated(sums, splits, split, excess, _DOUBT_CALIBRATION_LEVEL)):
            found.verdict = "doubtful"
    return found


@functools.lru_cache(1)
def _splits(canary: int) -> np.ndarray:
    """[1 + _PERMUTATIONS, BUCKETS], with 1 for a bucket of the canary. The first row is the real split.

    One draw does for every trial, since each hashes its users afresh.
    """
    splits = np.zeros((1 + _PERMUTATIONS, BUCKETS), np.uint8)
    splits[:, :canary] = 1
    np.random.default_rng(0).permuted(splits[1:], axis=1, out=splits[1:])
    return splits


def _p_values(numerators: np.ndarray, denominators: np.ndarray, splits: np.ndarray) -> tuple[float, float]:
    """That the canary's ratio of sums is the lower, and the higher.

    The statistic is Welch's, so that arms which differ only in their spread are not taken to differ in their mean.
    """
    residuals = _residuals(numerators, denominators)
    if not (scale := np.abs(residuals).max()):
        return 1.0, 1.0
    powers = np.stack([np.ones(BUCKETS), residuals / scale, (residuals / scale) ** 2], axis=1)
    canary = splits @ powers
    canary_mean, canary_variance = _mean_and_its_variance(canary)
    active_mean, active_variance = _mean_and_its_variance(powers.sum(0) - canary)
    statistics = (canary_mean - active_mean) / np.sqrt(canary_variance + active_variance + 1e-12)
    tie = 1e-9 * max(1.0, abs(statistics[0]))  # rounding must not break one
    return float(np.mean(statistics <= statistics[0] + tie)), float(np.mean(statistics >= statistics[0] - tie))


def _mean_and_its_variance(power_sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, total, squares = power_sums.T
    mean = total / count
    return mean, np.maximum(squares / count - mean**2, 0) / (count - 1)


def _residuals(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators - denominators * (numerators.sum() / denominators.sum())


def _earns_much_less(canary: np.ndarray, active: np.ndarray) -> bool:
    return canary[VALUE] / canary[REQUESTS] < _DOUBTFUL_VALUE * active[VALUE] / active[REQUESTS]


def _excess_miscalibration(found: Look) -> float:
    """By how much the canary's passes the active generation's and the margin, as a log. 0 if either is unknown."""
    if not (found.canary.calibration and found.active.calibration):
        return 0.0
    return abs(math.log(found.canary.calibration)) - abs(math.log(found.active.calibration)) - _CALIBRATION_MARGIN


def _is_miscalibrated(sums: np.ndarray, splits: np.ndarray, split: int, excess: float, level: float) -> bool:
    """The arms must differ by the exact test, and the excess must pass its own noise, by the delta method."""
    variance = 0.0
    for arm in (sums[:split], sums[split:]):
        variance += (_residuals(arm[:, CLICKS], arm[:, PREDICTED]) ** 2).sum() / arm[:, CLICKS].sum() ** 2
    differs = 2 * min(_p_values(sums[:, CLICKS], sums[:, PREDICTED], splits)) <= level
    return differs and excess > NormalDist().inv_cdf(1 - level) * math.sqrt(variance)
