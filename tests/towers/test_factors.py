"""The factor model, against click rates that are known."""

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.special import expit
from torch.nn import functional

from towers.ctr import Slot, factor_fitting
from towers.ctr.factor_fitting import FactorFit
from towers.ctr.factor_likelihood import Likelihood
from towers.ctr.factors import WIDTH
from towers.ctr.spool import Spool
from towers.progress import silent

GROUPS, ADS, NOISE = 12, 30, 2000
SLOTS = [Slot(GROUPS + 1), Slot(NOISE + 1), Slot(ADS + 1, ad=True)]
PAIRS = np.indices((GROUPS, ADS)).reshape(2, -1)


def inputs_of(groups, noise, ads):
    none = np.empty((len(ads), 0), np.float32)
    return [np.c_[groups + 1, noise + 1].astype(np.int32), none, (ads + 1)[:, None].astype(np.int32), none]


def logits_of(model, noise=0):
    inputs = inputs_of(PAIRS[0], np.full(PAIRS.shape[1], noise), PAIRS[1])
    return model.logits(*map(torch.from_numpy, inputs)).view(GROUPS, ADS).numpy()


def fit_to(truth, rows, held, positions_of=np.zeros_like):
    """`truth` has the logit for each group of users and each ad. Each later position takes 1 from it."""
    random = np.random.default_rng(0)
    groups, noise, ads = (random.integers(size, size=rows) for size in (GROUPS, NOISE, ADS))
    positions = positions_of(ads)
    clicks = random.random(rows) < expit(truth[groups, ads] - positions)
    spool = Spool([2, 0, 1, 0, 1])
    spool.append([*inputs_of(groups, noise, ads), (positions + 1)[:, None].astype(np.int32)], clicks.astype(np.float32))
    with spool:
        fit = FactorFit(spool, SLOTS, [Slot(4)], held, 0, silent)
        return fit.unseen, fit.finish()


def tastes(level):
    random = np.random.default_rng(1)
    return level + random.normal(size=(GROUPS, 2)) @ random.normal(size=(2, ADS))


def test_the_slopes_are_those_of_the_log_likelihood():
    random = np.random.default_rng(0)
    sides = [random.normal(size=(50, size)) * (random.random((50, size)) < 0.4) for size in (5, 7)]
    labels, means = torch.tensor(random.random(50) < 0.3), torch.tensor(random.normal(0, 0.3, (12, WIDTH)))

    def loss(means):
        users, ads = torch.tensor(sides[0]) @ means[:5], torch.tensor(sides[1]) @ means[5:]
        logits = users[:, 0] + ads[:, 0] + torch.einsum("nk,nk->n", users[:, 1:], ads[:, 1:]) - 1
        return functional.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum")

    likelihood = Likelihood([scipy.sparse.csr_array(side.astype(np.float32)) for side in sides], labels.float())
    gradient, curvature, _ = likelihood.slopes(means.float(), torch.zeros(12, WIDTH), -1)
    np.testing.assert_allclose(gradient, -torch.autograd.functional.jacobian(loss, means), atol=1e-4)
    hessian = torch.autograd.functional.hessian(loss, means).view(means.numel(), -1)
    np.testing.assert_allclose(curvature.flatten(), hessian.diagonal(), atol=1e-4)


def test_it_learns_who_likes_what_and_ignores_a_field_of_noise():
    truth = tastes(-1.5)
    unseen, finished = fit_to(truth, 16_000, 10_000)
    errors = [np.std(logits_of(model) - truth) for model in (unseen, finished)]
    assert errors[1] < 0.8 * errors[0]
    assert errors[1] < 0.35  # 2,500 clicks leave about 0.25 in a model of the true rank; biases alone leave 0.79
    assert np.std([logits_of(finished, noise) - logits_of(finished) for noise in range(1, 40)]) < 0.05


def test_an_ad_gets_no_credit_for_its_position():
    def positions_of(ads):
        """The first half of the ads were mostly put on top."""
        return np.random.default_rng(2).binomial(2, np.where(ads < ADS // 2, 0.2, 0.8))

    logits = logits_of(fit_to(np.zeros((GROUPS, ADS)), 8000, 1000, positions_of)[1])
    assert abs(logits[:, : ADS // 2].mean() - logits[:, ADS // 2 :].mean()) < 0.2  # 1.2 in the log


@pytest.mark.parametrize("level", [-3.5, -1.0])
def test_a_long_log_is_sampled_and_its_rates_stay_true(level, monkeypatch):
    sizes = []

    def counted(sides, labels):
        sizes.append(len(labels))
        return Likelihood(sides, labels)

    monkeypatch.setattr(factor_fitting, "_MOST_ROWS", 6000)
    monkeypatch.setattr(factor_fitting, "_READ_AT_ONCE", 500)
    monkeypatch.setattr(factor_fitting, "Likelihood", counted)
    truth = tastes(level)
    for model in fit_to(truth, 40_000, 0):
        assert expit(logits_of(model)).mean() == pytest.approx(expit(truth).mean(), rel=0.1)
        assert np.corrcoef(logits_of(model).ravel(), truth.ravel())[0, 1] > 0.8
    assert all(5700 < size <= 6500 for size in sizes)
