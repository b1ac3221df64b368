"""Whether predicted click rates are true, and the shift that makes their mean so."""

import math

import numpy as np
from numpy.typing import ArrayLike

FEWEST_CLICKS = 10
_NOISE = 3.0  # standard deviations; chance alone then fails about one true model in a hundred, over the three checks
_MEAN_TOLERANCE, _TOP_TOLERANCE = 0.1, 0.2
_SURE = 2.0  # standard deviations, which must lie inside the tolerance
_TOP_SHARES = (0.1, 0.01)
_LARGEST_SHIFT = 3.0  # a stretch of the log with no clicks at all must not silence a ranker


def check_calibration(labels: ArrayLike, chances: ArrayLike) -> str | None:
    """Why these predictions cannot be called calibrated, in words for users, or None if they can.

    The rows must be the latest impressions, which the model has not seen. The highest predictions are also checked
    by themselves: they are the ones served, and can be too high while the mean is right.
    """
    clicked, chances = np.asarray(labels) > 0, np.asarray(chances, np.float64)
    if not np.isfinite(chances).all():
        return "some predictions are not numbers"
    if max(clicked.sum(), chances.sum()) < FEWEST_CLICKS:
        return (
            f"the {len(clicked):,} held-out impressions have too few clicks to check the click rates: "
            f"{clicked.sum()}, where {FEWEST_CLICKS} are needed"
        )
    if gap := _gap(clicked, chances, _MEAN_TOLERANCE):
        return f"on the {len(clicked):,} held-out impressions, {gap}"
    for share in _TOP_SHARES:
        top = chances >= np.quantile(chances, 1 - share)
        if gap := _gap(clicked[top], chances[top], _TOP_TOLERANCE):
            return f"on the {top.sum():,} held-out impressions with the highest predictions, {gap}"
    return None


def check_precision(error: float) -> str | None:
    """The same, from the standard deviation of the log of the clicks that are predicted for the ads served."""
    doubt = math.expm1(_SURE * error)
    if doubt <= _MEAN_TOLERANCE:
        return None
    return (
        f"the log has too few clicks on ads like those that the ranker would return: their click rates may be "
        f"{doubt:.0%} off, where {_MEAN_TOLERANCE:.0%} is allowed"
    )


def shift(logits: ArrayLike, labels: ArrayLike) -> float:
    """What to add to the logits so that they predict as many clicks as there were, from -3 to 3, by bisection."""
    logits, clicks = np.asarray(logits, np.float64), np.asarray(labels, np.float64).sum()
    if not len(logits):
        return 0.0
    low, high = -_LARGEST_SHIFT, _LARGEST_SHIFT
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (low, middle) if sigmoid(logits + middle).sum() > clicks else (middle, high)
    return (low + high) / 2


def sigmoid(logits: ArrayLike) -> np.ndarray:
    """In float64, with no overflow."""
    return 0.5 + 0.5 * np.tanh(np.asarray(logits, np.float64) / 2)


def _gap(clicked: np.ndarray, chances: np.ndarray, tolerance: float) -> str | None:
    rows, clicks, predicted = len(clicked), int(clicked.sum()), float(chances.sum())
    # The binomial deviance is a squared z-score that also holds for a handful of clicks.
    counts = ((clicks, predicted), (rows - clicks, rows - predicted))
    deviance = 2 * sum(found * math.log(found / max(expected, 1e-12)) for found, expected in counts if found)
    if abs(predicted - clicks) <= tolerance * clicks or deviance <= _NOISE**2:
        return None
    return (
        f"{predicted:,.0f} clicks were predicted and {clicks:,} happened: over {tolerance:.0%} off, and not by chance"
    )
