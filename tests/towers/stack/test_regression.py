import numpy as np
import pytest
import scipy.optimize
import scipy.special

from towers.stack.regression import Curvature, Impressions, Regression

MEANS, SPREADS = np.array([0.0, 0.5, -1]), np.array([5.0, 0.3, 0.1])


def impressions(count, ads, spread, seed=0):
    random = np.random.default_rng(seed)
    terms, shown = np.c_[np.ones(count), random.normal(size=(count, 2))], random.integers(ads, size=count)
    offsets = random.normal(size=count)
    logits = terms @ [-2, 0.8, -1] + offsets + random.normal(0, spread, ads)[shown]
    return Impressions(terms, offsets, shown, random.random(count) < scipy.special.expit(logits))


@pytest.mark.parametrize("count", [0, 3, 900])
def test_the_fit_and_its_error_are_those_of_a_dense_regression(count):
    rows, others = impressions(count, 7, 0.5), impressions(40, 9, 0.5, seed=1)
    fitted = Regression(rows, 9, MEANS, SPREADS)
    design, wanted = (np.c_[each.terms, np.eye(9)[each.ads]] for each in (rows, others))
    means, spreads = np.r_[MEANS, np.zeros(9)], np.r_[SPREADS, [fitted.spread] * 9]

    def cost(weights):
        logits = design @ weights + rows.offsets
        return (np.logaddexp(0, logits) - rows.clicked * logits).sum() + (((weights - means) / spreads) ** 2).sum() / 2

    best = scipy.optimize.minimize(cost, means).x
    np.testing.assert_allclose(np.r_[fitted.weights, fitted.effects], best, atol=2e-3)

    chances = scipy.special.expit(design @ best + rows.offsets)
    covariance = np.linalg.inv(design.T * chances * (1 - chances) @ design + np.diag(spreads**-2))
    slopes = scipy.optimize.approx_fprime(best, lambda weights: np.log(scipy.special.expit(wanted @ weights).sum()))
    curvature = Curvature.at(rows, chances, SPREADS, spreads[3:])
    error = curvature.error(others.terms, others.ads, scipy.special.expit(wanted @ best))
    assert error == pytest.approx(np.sqrt(slopes @ covariance @ slopes), rel=1e-4)


@pytest.mark.parametrize("spread", [0.05, 0.6])
def test_the_spread_of_the_effects_follows_the_log(spread):
    assert Regression(impressions(60_000, 200, spread), 200, MEANS, SPREADS).spread == pytest.approx(spread, abs=0.1)
