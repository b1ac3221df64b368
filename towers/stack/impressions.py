"""The signals' weights from held-out impressions."""

from dataclasses import dataclass

import numpy as np
import torch

from towers.calibration import check_calibration, sigmoid
from towers.encoder import UNKNOWN
from towers.log.moments import Moments
from towers.progress import Progress
from towers.stack.model import Stack
from towers.stack.regression import Impressions, Regression
from towers.stack.scorer import ALWAYS, CLICK_MODEL, DEPTH, FACTORS, ONE, REPEAT
from towers.stack.weighing import prior_of, terms_of

# The mean and the spread of the weight of the click model's term for the position. It is below 1, since that term
# also takes the credit for a ranker's having put the better ads first.
POSITION_PRIOR = (0.5, 0.2)

_MOST_NON_CLICKS = 40_000, 20_000  # of the held impressions, and of the earlier ones
_MOMENTS_AT_ONCE = 1024
# Of the spreads that suit a log of clicks. An impression says less, and the ads served lie beyond the log's signals.
_NARROWING, _CONDITIONS_NARROWING = 0.5, 0.2
_DEPTH_SPREAD = 0.15
_FIXED = 1e-6


@dataclass(frozen=True)
class Recent:
    """The latest impressions, in order of time: every click, and one non-click in each stride.

    The log of the stride is added to each logit. Weights in its place would pass the sampling's noise off as evidence.
    """

    moments: Moments
    strides: np.ndarray
    held: np.ndarray  # whether it is held out, as the latest are
    position_terms: np.ndarray

    @classmethod
    def of(cls, moments: Moments, held: np.ndarray, position_terms: np.ndarray) -> "Recent":
        strides = np.ones(len(moments), np.int64)
        for side, most in zip((held, ~held), _MOST_NON_CLICKS, strict=True):
            strides[side] = 1 + (side & ~moments.clicked).sum() // most
        kept = moments.clicked | (np.random.default_rng(0).integers(strides) == 0)
        return cls(moments[kept], strides[kept], held[kept], position_terms[kept])

    @property
    def counts(self) -> np.ndarray:
        """How many impressions each stands for."""
        return np.where(self.moments.clicked, 1, self.strides)


@dataclass(frozen=True)
class Weighing:
    weights: torch.Tensor
    spreads: np.ndarray  # of their priors, flattened
    position_weight: float
    not_calibrated: str | None  # the reason


def weigh_by_impressions(stack: Stack, recent: Recent, progress: Progress) -> Weighing:
    """Fit the weights to the earlier half of the held impressions, and check their click rates on the later one.

    `stack` is left with those weights, and their ads' effects. The answer has the weights of both halves.
    """
    scorer, moments, counts = stack.module, recent.moments[recent.held], recent.counts[recent.held]
    signals = signals_of(stack, moments, progress)
    scorer.fit_depths(signals)
    means, spreads = _prior(stack, float(signals[:, CLICK_MODEL].mean()))
    ads, places = np.unique(moments.ads, return_inverse=True)
    terms = np.column_stack([terms_of(scorer, signals).double(), recent.position_terms[recent.held]])
    rows = Impressions(terms, np.log(recent.strides[recent.held]), places, moments.clicked)

    half = int(counts.cumsum().searchsorted(counts.sum() // 2, "right"))
    earlier = Regression(rows.take(slice(half)), len(ads), means, spreads)
    scorer.weights.copy_(_weights(stack, earlier))
    ids = stack.click_ids(moments.joiner.ads.take(ads))
    stack.add_ad_effects(ids[ids > UNKNOWN], earlier.effects[ids > UNKNOWN])
    chances = sigmoid(earlier.logits(rows) - rows.offsets)
    reason = check_calibration(*(part[half:].repeat(counts[half:]) for part in (rows.clicked, chances)))
    whole = Regression(rows, len(ads), means, spreads)
    return Weighing(_weights(stack, whole), spreads[:-1], float(whole.weights[-1]), reason)


def signals_of(stack: Stack, moments: Moments, progress: Progress) -> torch.Tensor:
    """[moments, signals], each for its own ad."""
    ads, places = np.unique(moments.ads, return_inverse=True)
    encoded, parts = stack.encode_ads(moments.joiner.ads.take(ads)), []
    for first in range(0, len(moments), _MOMENTS_AT_ONCE):
        rows = slice(first, first + _MOMENTS_AT_ONCE)
        users = moments[rows].users(stack.retrieval.history_length)
        parts.append(stack.signals(users, encoded, places[rows, None], stack.retrieval.read(users))[:, 0])
        progress("ranker: scoring the latest impressions", first + len(users), len(moments))
    return torch.cat(parts)


def _prior(stack: Stack, mean_logit: float) -> tuple[np.ndarray, np.ndarray]:
    """The means and the spreads of the weights, flattened, and then the position's."""
    prior = prior_of(stack.module, retrieval=0.25, click_model=0.1, factors=0.7)
    means, spreads = (part.view_as(stack.module.weights).double().numpy() for part in prior)
    means[ALWAYS, ONE] = 0.2 * mean_logit
    spreads[ALWAYS, ONE + 1 :] *= _NARROWING
    spreads[[DEPTH, REPEAT], ONE + 1 :] *= _CONDITIONS_NARROWING
    spreads[DEPTH, ONE] = _DEPTH_SPREAD
    spreads[[DEPTH, REPEAT], FACTORS] = _FIXED  # the factor model is to carry the ads' effects, which never vary
    return np.append(means, POSITION_PRIOR[0]), np.append(spreads, POSITION_PRIOR[1])


def _weights(stack: Stack, fitted: Regression) -> torch.Tensor:
    return torch.from_numpy(fitted.weights[:-1]).float().view_as(stack.module.weights)
