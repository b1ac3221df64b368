"""Fitting a `FactorModel` by variational Bayes, on a bounded sample of the log.

Each weight has a mean and a variance, and each field a normal prior whose precision is learned with them. So a field
that says little is held near zero, with no search over penalties, and the fit runs on without overfitting.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from kernels.device import CPU
from towers.calibration import shift
from towers.ctr.embeddings import Slot
from towers.ctr.factor_likelihood import Likelihood
from towers.ctr.factors import WIDTH, FactorModel
from towers.ctr.sparse import Rows
from towers.ctr.spool import Spool
from towers.progress import Progress

_MOST_ROWS, _MOST_CELLS = 400_000, 8_000_000  # of the sample; a cell is one column of one row
_READ_AT_ONCE = 8192
_STEPS = 40
_FIXED_PRIOR_STEPS = 10  # the vectors must grow before their size says anything
_MOMENTUM, _LONGEST_STEP = 0.8, 0.05
_SLOWING, _QUICKENING = 0.7, 1.1  # of the rate: after a step that overshot, and after each step
_INITIAL_SPREAD = 0.1
# Where each field's prior starts. That of the vectors is weak, since a factor that has shrunk to zero never returns.
_BIAS_PRECISION, _VECTOR_PRECISION = 10.0, 5.0
_FEW_FIELDS = 10  # more are summed into longer vectors, so their prior starts stronger in proportion
_START_WEIGHT = 3.0  # that start counts as so many well-known weights


class Sample(NamedTuple):
    features: scipy.sparse.csr_array  # [rows, features]
    labels: Tensor
    offset: float  # what leaving non-clicks out adds to each logit


class FactorFit:
    """Making one learns from all but the `held` latest rows, which gives `unseen`. `finish` starts over with all.

    The spool's fifth input has an id for each of the `positions`, whose biases are learned and then left out. Both
    models are shifted to predict the clicks of the held rows, so that one can take the other's place.
    """

    def __init__(
        self, spool: Spool, slots: Sequence[Slot], positions: Sequence[Slot], held: int, seed: int, progress: Progress
    ) -> None:
        self._spool, self._slots, self._progress = spool, slots, progress
        self._held = range(spool.rows - held, spool.rows)
        self._random = np.random.default_rng(seed)
        self._rows = Rows([*slots, *positions])
        self._fields = torch.repeat_interleave(torch.tensor(self._rows.sizes))  # of each feature
        self._is_ad = torch.tensor([slot.ad for slot in (*slots, *positions)])[self._fields]
        self.unseen = self._fit(range(self._held.start))

    def finish(self) -> FactorModel:
        return self._fit(range(self._spool.rows))

    def _fit(self, rows: range) -> FactorModel:
        """Only the features that the sample has take part, the user's first. The others get zeros."""
        sample = self._sample(rows)
        used = torch.from_numpy(np.unique(sample.features.indices)).long()
        used = used[self._is_ad[used].argsort(stable=True)]
        sides = [sample.features[:, used[self._is_ad[used] == ad].numpy()] for ad in (False, True)]
        means, intercept = self._ascend(Likelihood(sides, sample.labels), self._fields[used], sample.offset)
        return self._model(torch.zeros(len(self._fields), WIDTH).index_copy_(0, used, means), intercept)

    def _ascend(self, likelihood: Likelihood, fields: Tensor, offset: float) -> tuple[Tensor, float]:
        """The means and the intercept, by Newton's steps with momentum. `fields` has the field of each feature."""
        field_count = len(self._rows.sizes)
        free = torch.ones(len(fields), WIDTH)
        free[fields >= len(self._slots), 1:] = 0  # a position has only a bias
        means = free * torch.from_numpy(self._random.normal(0, _INITIAL_SPREAD, free.shape)).float()
        means[:, 0] = 0
        variances, velocity = torch.zeros_like(means), torch.zeros_like(means)
        start = _first_prior(len(self._slots))
        priors = start.repeat(field_count, 1)
        intercept = math.log(self._spool.clicks / (self._spool.rows - self._spool.clicks))
        rate = 1.0
        for step in range(_STEPS):
            gradient, curvature, intercept_step = likelihood.slopes(means, variances, intercept + offset)
            precisions = priors[fields]
            variances = free / (precisions + curvature)
            gradient = free * (gradient - precisions * means)
            if (gradient * velocity).sum() < 0:
                velocity.zero_()
                rate *= _SLOWING
            rate = min(rate * _QUICKENING, 1.0)
            # All fields move at once and their steps add up in the logit, so each takes its share.
            newton = gradient / (precisions + field_count * curvature)
            velocity = _MOMENTUM * velocity + (rate * newton).clamp(-_LONGEST_STEP, _LONGEST_STEP)
            means += velocity
            intercept += intercept_step / field_count
            if step >= _FIXED_PRIOR_STEPS:
                priors = _next_priors(priors, start, fields, means, curvature * variances)
            self._progress("ranker: factor model", step + 1, _STEPS)
        return means, intercept

    def _sample(self, rows: range) -> Sample:
        """The latest rows. Where all do not fit, non-clicks are left out until the clicks are half of the sample."""
        room = min(_MOST_ROWS, _MOST_CELLS // len(self._rows.fields))
        click_rate = self._spool.clicks / self._spool.rows
        share_that_fits = (room / len(rows) - click_rate) / (1 - click_rate)
        kept_share = min(max(share_that_fits, click_rate / (1 - click_rate)), 1.0)
        parts, labels = [], []
        for end in range(len(rows), 0, -_READ_AT_ONCE):
            block = rows[max(end - _READ_AT_ONCE, 0) : end]
            for inputs, clicked in self._spool.batches(block, _READ_AT_ONCE, CPU):
                kept = (clicked > 0) | torch.from_numpy(self._random.random(len(clicked)) < kept_share)
                parts.append(self._features(*(part[kept] for part in inputs)))
                labels.append(clicked[kept])
                room -= len(labels[-1])
            if room <= 0:
                break
        return Sample(scipy.sparse.vstack(parts, format="csr"), torch.cat(labels), -math.log(kept_share))

    def _features(
        self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor, positions: Tensor
    ) -> scipy.sparse.csr_array:
        features, weights = self._rows(torch.cat([user_ids, positions], 1), user_numbers, ad_ids, ad_numbers)
        weights = self._rows.pooled(weights)
        present = weights != 0
        places = present.nonzero()[:, 0].int().numpy(), features[present].numpy()
        return scipy.sparse.csr_array((weights[present].numpy(), places), shape=(len(weights), len(self._fields)))

    @torch.no_grad()
    def _model(self, means: Tensor, intercept: float) -> FactorModel:
        tables = means.split(self._rows.sizes)[: len(self._slots)]
        weights = {f"embeddings.tables.{number}.weight": table.clone() for number, table in enumerate(tables)}
        model = FactorModel.of(self._slots, weights | {"bias": torch.tensor([intercept])})
        batches = self._spool.batches(self._held, _READ_AT_ONCE, CPU)
        scored = [torch.stack([model.logits(*inputs[:4]), labels]) for inputs, labels in batches]
        model.intercept().data += shift(*torch.cat([torch.empty(2, 0), *scored], 1))
        return model


def _first_prior(field_count: int) -> Tensor:
    vector_precision = _VECTOR_PRECISION * max(1.0, field_count / _FEW_FIELDS)
    return torch.tensor([_BIAS_PRECISION] + [vector_precision] * (WIDTH - 1))


def _next_priors(priors: Tensor, start: Tensor, fields: Tensor, means: Tensor, known: Tensor) -> Tensor:
    """Each field's precisions, halfway to MacKay's estimate: one for its biases, and one for the rest.

    `known` is the share of each weight's precision that the log gave.
    """

    def by_field(values: Tensor) -> Tensor:
        totals = torch.zeros_like(priors).index_add_(0, fields, values)
        totals[:, 1:] = totals[:, 1:].sum(1, keepdim=True)
        return totals

    estimate = (by_field(known) + _START_WEIGHT) / (by_field(means**2) + _START_WEIGHT / start)
    return (priors * estimate).sqrt()
