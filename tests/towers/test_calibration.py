import numpy as np
import pytest

from towers.calibration import check_calibration, shift


def impressions(rows, seed=0, spread=0.7):
    """Labels, and their true chances, near 5%."""
    random = np.random.default_rng(seed)
    chances = 1 / (1 + np.exp(3.1 - spread * random.normal(size=rows)))
    return random.random(rows) < chances, chances


@pytest.mark.parametrize("rows", [300, 5000])
def test_true_chances_nearly_always_pass(rows):
    assert sum(check_calibration(*impressions(rows, seed)) is not None for seed in range(300)) <= 6


@pytest.mark.parametrize(("factor", "passes"), [(0.8, False), (0.95, True), (1.05, True), (1.2, False)])
def test_a_long_log_allows_the_tolerance_and_no_more(factor, passes):
    labels, chances = impressions(400_000)
    reason = check_calibration(labels, chances * factor)
    assert reason is None if passes else f"{labels.sum():,} happened: over 10% off" in reason


def test_the_highest_predictions_are_checked_where_the_mean_is_right():
    labels, chances = impressions(50_000)
    noisy = chances * np.random.default_rng(1).lognormal(0, 0.6, len(chances))
    assert "5,000 held-out impressions with the highest" in check_calibration(
        labels, noisy * labels.sum() / noisy.sum()
    )


def test_what_cannot_be_checked_does_not_pass():
    assert "too few clicks" in check_calibration(*impressions(60))
    assert "too few clicks" in check_calibration([], [])
    assert "not numbers" in check_calibration([1] * 20, [np.nan] * 20)
    assert "15 clicks were predicted and 0 happened" in check_calibration([0] * 300, [0.05] * 300)
    assert "0 clicks were predicted and 20 happened" in check_calibration([1] * 20, [0] * 20)


def test_the_shift_matches_the_clicks_and_is_bounded():
    assert shift(np.zeros(100), np.arange(100) < 20) == pytest.approx(np.log(20 / 80), abs=1e-4)
    assert shift([-1e4, 0], [0, 0]) == pytest.approx(-3, abs=1e-4)
    assert shift([], []) == 0
