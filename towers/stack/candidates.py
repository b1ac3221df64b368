"""The signals' weights from clicks alone: each held-out click against the ads that retrieval offered in its place."""

import numpy as np
import torch
from torch import Tensor

from towers.log.moments import Moments
from towers.progress import Progress
from towers.retrieval.quality import full_scores
from towers.stack.model import Stack
from towers.stack.weighing import Choices, prior_of, solve, terms_of

MOST_CLICKS = 6000
RIVALS = 95  # of each click
_MOST_ADS = 100_000  # that they are drawn from
_SHOWN = 10
_SURE = 2.0  # standard errors
_SCORES_AT_ONCE = 1 << 23


def weigh_by_candidates(stack: Stack, held: Moments, random: np.random.Generator, progress: Progress) -> bool:
    """Fit the weights, and say whether they improve on retrieval. If that is in doubt, they keep its order.

    Each half of the users judges the weights of the other half. The scores are scaled to sum to about 1 over all ads.
    """
    scorer, prior = stack.module, prior_of(stack.module, retrieval=1.0)
    weights, improves = prior.means.clone(), False
    if len(held):
        signals, offsets = _draw(stack, held, random, progress)
        scorer.fit_depths(signals[:, 0])
        choices = Choices(terms_of(scorer, signals), offsets, torch.ones(len(held)))
        odd = torch.from_numpy(held.keys % 2 == 1)
        logits = torch.empty_like(offsets)
        for half in (odd, ~odd):
            logits[half] = choices.take(half).logits(solve(choices.take(~half), prior))
        if improves := _improves(logits, choices.logits(weights), offsets, signals[:, :, -1] > 0):
            weights = solve(choices, prior)
        total = choices.logits(weights).logsumexp(1).quantile(0.9)
    else:
        total = torch.tensor(len(held.joiner.ads)).log()
    scorer.weights.copy_(weights.view_as(scorer.weights))
    scorer.intercept().sub_(total)
    return improves


def _draw(stack: Stack, held: Moments, random: np.random.Generator, progress: Progress) -> tuple[Tensor, Tensor]:
    """The signals [clicks, options, signals], and the log of how many ads each option stands for.

    Rivals are a priority sample by retrieval's softmax: its best are certain, and the others stand for the rest, which
    a high bid can make candidates. Repeats have a softmax of their own, since a caller may exclude them.
    """
    clicks, ads = held.clicks, held.joiner.ads
    priority = np.bincount(clicks.ads, minlength=len(ads)) + random.random(len(ads))
    pool = np.union1d(np.argsort(-priority)[:_MOST_ADS], held.ads)
    table = ads.take(pool)
    encoded, embedded = stack.encode_ads(table), stack.retrieval.embed_ads(table)
    step, signals, offsets = int(np.clip(_SCORES_AT_ONCE // len(pool), 1, 256)), [], []
    for first in range(0, len(held), step):
        part = held[first : first + step]
        users, own = part.users(stack.retrieval.history_length), pool.searchsorted(part.ads)
        readings = stack.retrieval.read(users)
        scores = torch.from_numpy(full_scores(readings.queries.on_host(), *embedded))
        owners = np.arange(len(part)).repeat(np.diff(readings.offsets))
        places = pool.searchsorted(readings.clicks).clip(max=len(pool) - 1)
        repeats = owners[pool[places] == readings.clicks], places[pool[places] == readings.clicks]
        shares = _shares(scores, *map(torch.from_numpy, repeats))
        shares[np.arange(len(part)), own] = 0
        best = (shares / torch.from_numpy(1 - random.random(shares.shape, np.float32))).topk(min(RIVALS + 1, len(pool)))
        rivals, least = best.indices[:, :-1], best.values[:, -1:]
        counts = (least / shares.gather(1, rivals)).clamp(min=1)
        offsets.append(torch.nn.functional.pad(counts.log(), (1, 0)))
        signals.append(stack.signals(users, encoded, np.c_[own, rivals.numpy()], readings))
        progress("ranker: scoring held-out clicks", first + len(part), len(held))
    return torch.cat(signals), torch.cat(offsets)


def _shares(scores: Tensor, users: Tensor, repeats: Tensor) -> Tensor:
    """A softmax over each user's new ads, and another over their repeats."""
    known = scores[users, repeats].clamp(-60, 60).exp()
    totals = torch.zeros(len(scores)).index_add_(0, users, known)
    scores[users, repeats] = -1e4
    shares = scores.softmax(1)
    shares[users, repeats] = known / totals[users] / 4
    return shares.clamp_(min=1e-12)


def _improves(new: Tensor, old: Tensor, offsets: Tensor, repeats: Tensor) -> bool:
    """Whether the clicks are surely likelier, and stand no lower in the first ten: with repeats, and without."""
    gains = new.log_softmax(1)[:, 0] - old.log_softmax(1)[:, 0]
    if len(gains) < 2 or not gains.mean() > _SURE * gains.std() / len(gains) ** 0.5:
        return False

    def ndcg(logits: Tensor, offered: Tensor) -> float:
        scores = logits - offsets
        ranks = ((scores > scores[:, :1]) * offered * offsets.exp()).sum(1)
        return float((offered[:, 0] * (ranks < _SHOWN) / (ranks + 2).log2()).sum())

    return all(ndcg(new, offered) >= ndcg(old, offered) for offered in (torch.ones_like(repeats), ~repeats))
