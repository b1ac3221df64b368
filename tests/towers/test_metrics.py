import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from towers import metrics


@pytest.mark.parametrize(("seed", "levels"), [(0, 2), (1, 3), (2, 10), (3, 1000)])
def test_metrics_match_scikit_learn(seed, levels):
    random = np.random.default_rng(seed)
    labels, groups = random.random(80) < 0.4, random.choice(list("abcdefghijkl"), 80)
    chances = (random.integers(levels, size=80) + 0.5) / levels
    mixed = [rows for rows in (groups == group for group in set(groups)) if len(set(labels[rows])) == 2]
    within = [roc_auc_score(labels[rows], chances[rows]) for rows in mixed]
    assert metrics.auc(labels, chances) == pytest.approx(roc_auc_score(labels, chances))
    assert metrics.gauc(labels, chances, groups) == pytest.approx(np.average(within, weights=np.sum(mixed, 1)))
    assert metrics.logloss(labels, chances) == pytest.approx(log_loss(labels, chances))


def test_edges():
    assert metrics.calibration([1, 0, 0, 1], [0.9, 0.5, 0.5, 0.3]) == pytest.approx(1.1)
    assert metrics.logloss([1, 0], [0.0, 1.0]) == pytest.approx(-math.log(1e-7))
    undefined = [metrics.auc([1, 1], [0.1, 0.2]), metrics.auc([], []), metrics.logloss([], [])]
    assert np.isnan([*undefined, metrics.calibration([0], [0.5]), metrics.gauc([0, 1], [0.1, 0.2], [1, 2])]).all()
