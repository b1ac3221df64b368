"""The signals' weights from held-out impressions, and the check of the click rates that they give."""

import numpy as np
import torch
from torch.nn import functional

from towers.calibration import check_calibration
from towers.log.moments import Moments
from towers.progress import Progress
from towers.stack.model import Stack
from towers.stack.scorer import ALWAYS, CLICK_MODEL, ONE
from towers.stack.weighing import Choices, prior_of, solve, terms_of

_MOST_NON_CLICKS = 40_000
_MOMENTS_AT_ONCE = 1024


def weigh_by_impressions(
    stack: Stack, held: Moments, position_terms: np.ndarray, progress: Progress
) -> tuple[torch.Tensor, str | None]:
    """Fit the weights to the earlier half of `held`, and check their click rates on the later one.

    Gives the weights of both halves, and why the rates cannot be called calibrated, or None.
    """
    stride = -(-int((~held.clicked).sum()) // _MOST_NON_CLICKS)
    rows = np.flatnonzero(held.clicked | (np.random.default_rng(0).integers(stride, size=len(held)) == 0))
    scorer, moments, half = stack.module, held[rows], int(rows.searchsorted(len(held) // 2))
    stands_for = np.where(moments.clicked, 1, stride)
    clicked, counts = torch.from_numpy(moments.clicked), torch.from_numpy(stands_for).float()
    signals = _signals(stack, moments, progress)
    scorer.fit_depths(signals)
    prior = prior_of(scorer, retrieval=0.25, click_model=0.1, factors=0.7)
    prior.means.view_as(scorer.weights)[ALWAYS, ONE] = 0.2 * signals[:, CLICK_MODEL].mean()
    signs = torch.where(clicked, 1.0, -1.0)[:, None]
    terms, offsets = terms_of(scorer, signals) * signs, torch.from_numpy(position_terms[rows])[:, None] * signs
    choices = Choices(torch.stack([terms, torch.zeros_like(terms)], 1), functional.pad(offsets, (0, 1)), counts)

    earlier, later = slice(half), slice(half, None)
    weights = solve(choices.take(earlier), prior)
    scorer.weights.copy_(weights.view_as(scorer.weights))
    chances = (choices.take(later).logits(weights)[:, 0] * signs[later, 0]).sigmoid().numpy()
    reason = check_calibration(*(part.repeat(stands_for[later]) for part in (moments.clicked[later], chances)))
    return solve(choices, prior).view_as(scorer.weights), reason


def _signals(stack: Stack, moments: Moments, progress: Progress) -> torch.Tensor:
    ads, places = np.unique(moments.ads, return_inverse=True)
    encoded, parts = stack.encode_ads(moments.joiner.ads.take(ads)), []
    for first in range(0, len(moments), _MOMENTS_AT_ONCE):
        rows = slice(first, first + _MOMENTS_AT_ONCE)
        users = moments[rows].users(stack.retrieval.history_length)
        parts.append(stack.signals(users, encoded, places[rows, None], stack.retrieval.read(users))[:, 0])
        progress("ranker: scoring held-out impressions", first + len(users), len(moments))
    return torch.cat(parts)
