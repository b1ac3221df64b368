"""How good click probabilities are. A figure that the labels leave undefined is NaN."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

_SUREST = 1e-7  # float32 probabilities come no closer to 1


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a click outscores a non-click, ties counting half."""
    return gauc(labels, scores, np.zeros(np.shape(labels), np.int8))


def gauc(labels: ArrayLike, scores: ArrayLike, groups: ArrayLike) -> float:
    """The mean AUC within groups (users), weighted by their rows. Groups with one kind of label are left out."""
    scores, groups = np.asarray(scores), np.unique(np.asarray(groups), return_inverse=True)[1]
    if not len(scores):
        return math.nan
    order = np.lexsort((scores, groups))
    clicked, scores, groups = np.asarray(labels)[order] > 0, scores[order], groups[order]
    rows, clicks = np.bincount(groups), np.bincount(groups, clicked)
    starts = np.flatnonzero(np.r_[True, (scores[1:] != scores[:-1]) | (groups[1:] != groups[:-1])])
    tied = np.diff(np.r_[starts, len(scores)])
    ranks = np.repeat(starts + (tied + 1) / 2, tied) - (np.cumsum(rows) - rows)[groups]  # from 1 in each group
    wins = np.bincount(groups, ranks * clicked) - clicks * (clicks + 1) / 2
    pairs = clicks * (rows - clicks)
    mixed = pairs > 0
    return float(np.average(wins[mixed] / pairs[mixed], weights=rows[mixed])) if mixed.any() else math.nan


def logloss(labels: ArrayLike, probabilities: ArrayLike) -> float:
    chances = np.asarray(probabilities, np.float64).clip(_SUREST, 1 - _SUREST)
    return float(-np.log(np.where(np.asarray(labels) > 0, chances, 1 - chances)).mean()) if len(chances) else math.nan


def calibration(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Predicted clicks over real clicks: 1 is right, and 1.1 overpays by a tenth."""
    clicks = np.count_nonzero(np.asarray(labels) > 0)
    return float(np.sum(np.asarray(probabilities, np.float64)) / clicks) if clicks else math.nan


def figures(values: Mapping[str, float | None]) -> dict[str, float | None]:
    """As JSON can hold them: one that is undefined is None."""
    return {name: None if value is None or not math.isfinite(value) else value for name, value in values.items()}
