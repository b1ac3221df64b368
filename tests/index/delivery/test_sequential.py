import itertools

import numpy as np
import pytest
import scipy.stats

from benchmarks.releases import Canary, trial
from index.delivery import sequential
from index.delivery.sequential import look
from index.delivery.trials import BUCKETS


@pytest.mark.parametrize(
    ("canary", "verdict"),
    [(Canary(0.9), "worse"), (Canary(1.1), "better"), (Canary(1), "undecided"), (Canary(1, 1.3), "miscalibrated")],
)
def test_simulated_trials_end_as_their_canary_deserves(canary, verdict):
    assert [trial(canary, 1_000_000, seed)[0] for seed in range(2)] == [verdict] * 2


def test_too_little_traffic_still_holds_back_most_worse_models_and_few_equal_ones():
    def promoted(clicks, requests):
        return sum(trial(Canary(clicks), requests, seed)[0] in ("better", "undecided") for seed in range(10))

    assert promoted(0.9, 100_000) <= 3
    assert promoted(1, 100_000) >= 7


def test_equal_arms_keep_the_error_rate_under_tails_that_break_a_t_test():
    random, splits = np.random.default_rng(0), sequential._splits(20)[:1000]
    found, by_t_test = [], []
    for _ in range(1000):
        requests = random.poisson(100, BUCKETS)
        values = requests * random.pareto(1.1, BUCKETS)
        found.append(sequential._p_values(values, requests, splits))
        rates = values / requests
        by_t_test.append(scipy.stats.ttest_ind(rates[:20], rates[20:], equal_var=False, alternative="less").pvalue)
    assert np.mean(np.array(found) <= 0.05, axis=0) == pytest.approx([0.05, 0.05], abs=0.02)
    assert np.mean(np.array(by_t_test) <= 0.05) > 0.15


def test_few_clicks_or_one_huge_bid_decide_nothing():
    sums = np.zeros((BUCKETS, 4))
    assert look(sums, 0.2, last=True).verdict == "undecided"
    for bucket, bid in itertools.product((0, BUCKETS - 1), (0, 1, 1e9)):
        sums[:] = (50, 0, 0, 0.1)
        sums[bucket] = (50, bid, 1, 0.1)
        assert look(sums, 0.2, last=True).verdict == "undecided"


@pytest.mark.parametrize(
    ("active", "canary", "verdict"),
    [(1.5, 1, "undecided"), (0.6, 1, "undecided"), (1, 1.08, "undecided"), (1, 0.7, "miscalibrated")],
)
def test_calibration_counts_only_against_a_canary_that_is_clearly_further_from_one(active, canary, verdict):
    clicks = np.random.default_rng(0).poisson(500, BUCKETS)
    predicted = 500 * np.where(np.arange(BUCKETS) < 40, canary, active)
    sums = np.column_stack([np.full(BUCKETS, 5000), clicks, clicks, predicted])
    assert look(sums, 0.2, last=True).verdict == verdict
