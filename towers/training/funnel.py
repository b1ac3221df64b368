"""A retrieval model and a ranker, judged together as `/v1/recommend` runs them: retrieval's best ads, then the ranker.

Every ad is eligible, and only `recommend` reads the bids. Samples depend only on the moments, so two funnels meet the
same events.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch

from towers import metrics
from towers.encoder import Encoded
from towers.log import BID
from towers.log.clicks import spans
from towers.log.moments import Moments
from towers.options import DEFAULT_TRAINING
from towers.retrieval import RetrievalModel
from towers.retrieval.quality import full_scores, most_users
from towers.schema import User

CANDIDATES = 1000  # that `/v1/recommend` ranks by default,
SHOWN = 10  # that it returns,
RETRIEVED = 100  # and that `/v1/retrieve` returns
MOST_CLICKS = 1000  # whose ad is looked for in both lists
MOST_IMPRESSIONS = 20_000  # whose click rate is predicted

_RARE_REPEATS = 0.02  # of the clicks; below this, a caller would send the user's earlier ads in `exclude`
_RIVALS = 32  # of retrieval's first ads; an ad that ten of them beat is not returned, whatever the others score
_MOST_RANKED = 1000  # impressions that meet all the candidates
_ENOUGH_CLICKS = 100  # so many know their own rate to 10%
_LEAST_BID = 1e-9
_MOMENTS_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 24


class Ranks(Protocol):
    def encode_ads(self, table: pa.Table) -> Encoded: ...

    def chances(self, users: Sequence[User], ads: Encoded, places: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class ClickRanks:
    """Where each click's ad stood, from 0. One that is no candidate has the rank infinity."""

    moments: Moments
    retrieved: np.ndarray
    recommended: np.ndarray

    def figures(self, rows: Any = slice(None)) -> dict[str, float]:
        """In a log of impressions, these reward a list for repeating what the earlier system showed. A ranker of true
        click rates may then rightly score below retrieval."""
        values = {}
        for route, ranks in (("retrieve", self.retrieved[rows]), ("recommend", self.recommended[rows])):
            values[f"{route}_hit_rate_at_{SHOWN}"] = ranks < SHOWN
            values[f"{route}_ndcg_at_{SHOWN}"] = (ranks < SHOWN) / np.log2(ranks + 2)
        values[f"retrieve_hit_rate_at_{RETRIEVED}"] = self.retrieved[rows] < RETRIEVED
        values["candidate_recall"] = self.retrieved[rows] < CANDIDATES
        return {name: float(each.mean()) if len(each) else np.nan for name, each in values.items()}


@dataclass(frozen=True)
class Predictions:
    """Each impression's predicted click rate."""

    moments: Moments
    weights: np.ndarray  # how many of the log's impressions each stands for
    chances: np.ndarray
    returned: np.ndarray  # whether its ad is known to be among recommend's first `depth`
    depth: float

    def figures(self, rows: Any = slice(None)) -> dict[str, float]:
        clicked, chances, weights = self.moments.clicked[rows], self.chances[rows], self.weights[rows]
        losses = [weights[kind].sum() * metrics.logloss(clicked[kind], chances[kind]) for kind in _kinds(clicked)]
        returned = weights * self.returned[rows]
        return {
            "auc": metrics.auc(clicked, chances),
            "logloss": _ratio(sum(losses), weights.sum()),
            "calibration": _ratio(weights @ chances, weights @ clicked),
            "recommend_calibration": _ratio(returned @ chances, returned @ clicked),
        }


class Funnel:
    """With no retrieval model, as where ads bring their own vectors, only the ranker's click rates are judged."""

    def __init__(self, retrieval: RetrievalModel | None, ranker: Ranks, ads: pa.Table) -> None:
        self._retrieval, self._ranker = retrieval, ranker
        self._ads = len(ads)
        self._bids = ads[BID].to_numpy() if BID in ads.column_names else np.ones(len(ads))
        self._encoded = ranker.encode_ads(ads)
        self._embedded = retrieval.embed_ads(ads) if retrieval else None

    def judge(
        self, moments: Moments, *, clicks: Moments | None = None, keep_repeats: bool | None = None
    ) -> dict[str, float]:
        """A figure that the moments leave undefined is NaN, as are all on click rates where every moment is a click.

        `clicks` are looked for in the lists, in place of the clicked moments. Interactions beside impressions belong
        only there, since they say nothing of click rates. By default, the clicks decide whether repeats are kept.
        """
        clicks = moments[moments.clicked] if clicks is None else clicks
        keep_repeats = users_repeat(clicks) if keep_repeats is None else keep_repeats
        ranks = self.rank_clicks(clicks, keep_repeats=keep_repeats)
        predictions = self.predict(moments[:0] if moments.clicked.all() else moments, keep_repeats=keep_repeats)
        return {
            **ranks.figures(),
            **predictions.figures(),
            "recommend_calibration_depth": predictions.depth,
            "judged_clicks": len(ranks.moments),
            "judged_impressions": len(predictions.moments),
            "judged_recommended_impressions": int(predictions.returned.sum()),
        }

    def rank_clicks(self, clicks: Moments, *, keep_repeats: bool, most: int = MOST_CLICKS) -> ClickRanks:
        """Unless repeats are kept, an ad that the user has clicked before is neither offered nor counted."""
        most = min(most, most_users(self._ads)) if self._retrieval else 0
        clicks = clicks[_sample(np.arange(len(clicks)), most)]
        if not keep_repeats:
            clicks = clicks[~_is_repeat(clicks)]
        retrieved, recommended, _ = self._ranks(clicks, CANDIDATES, keep_repeats)
        return ClickRanks(clicks, retrieved, recommended)

    def predict(self, impressions: Moments, *, keep_repeats: bool) -> Predictions:
        """Clicks are rare, so the sample holds more than their share of them, and weights make up for it.

        Ranking every impression's candidates would take minutes. So each ad first meets a few strong rivals, and only
        those that do best meet them all.
        """
        impressions, weights = _weighted_sample(impressions)
        screened = min(len(impressions), most_users(self._ads)) if self._retrieval else 0
        _, beaten_by, chances = self._ranks(impressions[:screened], _RIVALS, keep_repeats)
        chances = np.concatenate([chances, self.chances(impressions[screened:])])
        wanted = min(max((beaten_by < SHOWN).sum(), screened // 10), np.isfinite(beaten_by).sum(), _MOST_RANKED)
        best = np.argsort(beaten_by, kind="stable")[:wanted]
        ranks = np.full(len(impressions), np.inf)
        ranks[best] = self._ranks(impressions[best], CANDIDATES, keep_repeats)[1]
        depth = _depth(ranks, chances, max(SHOWN, min(CANDIDATES, self._ads) // 10))
        return Predictions(impressions, weights, chances, ranks < depth, depth)

    def chances(self, moments: Moments) -> np.ndarray:
        """The click rate predicted for each moment's own ad."""
        found = np.empty(len(moments))
        for rows, part, users in self._batches(moments, _MOMENTS_AT_ONCE):
            found[rows] = self._ranker.chances(users, self._encoded, part.ads[:, None])[:, 0]
        return found

    def recommend(self, moments: Moments) -> np.ndarray:
        """The ads that each moment's user would get now, by bid x click rate, as [moments, SHOWN or fewer]."""
        assert self._retrieval and self._embedded
        log_bids, found = np.log(self._bids.clip(min=_LEAST_BID), dtype=np.float32), []
        for _, _, users in self._batches(moments, int(np.clip(_SCORES_AT_ONCE // self._ads, 1, _MOMENTS_AT_ONCE))):
            scores = full_scores(self._retrieval.embed_users(users), *self._embedded) + log_bids
            candidates = torch.from_numpy(scores).topk(min(CANDIDATES, self._ads)).indices.numpy()
            values = self._ranker.chances(users, self._encoded, candidates) * self._bids[candidates]
            found.append(np.take_along_axis(candidates, np.argsort(-values, kind="stable")[:, :SHOWN], 1))
        return np.concatenate(found)

    def _ranks(self, moments: Moments, rivals: int, keep_repeats: bool) -> np.ndarray:
        """Three rows, for each moment's ad: its rank in retrieval, how many of the first `rivals` candidates the ranker
        puts before it, and its click rate. Ads with equal click rates keep retrieval's order, as when served."""
        found = np.empty((3, len(moments)))
        step = int(np.clip(_SCORES_AT_ONCE // self._ads, 1, _MOMENTS_AT_ONCE))
        for rows, part, users in self._batches(moments, step):
            candidates, offered = self._candidates(part, users, keep_repeats)
            is_own = (candidates == part.ads[:, None]) & offered
            retrieved = np.where(is_own.any(axis=1), is_own.argmax(axis=1), np.inf)
            chances = self._ranker.chances(users, self._encoded, np.c_[part.ads, candidates[:, :rivals]])
            own, others = chances[:, :1], chances[:, 1:]
            earlier = np.arange(others.shape[1]) < retrieved[:, None]
            ahead = np.where(earlier, others >= own, others > own) & (offered & ~is_own)[:, :rivals]
            shown = np.isfinite(retrieved) & ~np.isnan(own[:, 0])
            found[:, rows] = retrieved, np.where(shown, ahead.sum(axis=1), np.inf), own[:, 0]
        return found

    def _candidates(self, moments: Moments, users: list[User], keep_repeats: bool) -> tuple[np.ndarray, np.ndarray]:
        """Retrieval's best ads in order, and which of them are offered: a small catalogue may have too few."""
        assert self._retrieval and self._embedded
        scores = full_scores(self._retrieval.embed_users(users), *self._embedded)
        if not keep_repeats:
            scores[_earlier_clicks(moments)] = -np.inf
        best = torch.from_numpy(scores).topk(min(CANDIDATES, self._ads))
        return best.indices.numpy(), best.values.numpy() > -np.inf

    def _batches(self, moments: Moments, step: int) -> Iterator[tuple[slice, Moments, list[User]]]:
        history_length = (self._retrieval or DEFAULT_TRAINING).history_length
        for first in range(0, len(moments), step):
            rows = slice(first, first + step)
            part = moments[rows]
            yield rows, part, part.users(history_length)


def judge_funnel(
    retrieval: RetrievalModel | None,
    ranker: Ranks,
    moments: Moments,
    *,
    clicks: Moments | None = None,
    keep_repeats: bool | None = None,
) -> dict[str, float]:
    """`Funnel.judge`, over the ads of the moments' log."""
    return Funnel(retrieval, ranker, moments.joiner.ads).judge(moments, clicks=clicks, keep_repeats=keep_repeats)


def users_repeat(clicks: Moments) -> bool:
    """Whether users come back to an ad often enough for it to be offered to them again."""
    repeats = _is_repeat(clicks[_sample(np.arange(len(clicks)), MOST_CLICKS)])
    return bool(repeats.sum() > _RARE_REPEATS * len(repeats))


def _earlier_clicks(moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a moment's number and an ad that its user had clicked."""
    starts, ends = moments.earlier(len(moments.clicks.ads))
    return np.arange(len(moments)).repeat(ends - starts), moments.clicks.ads[spans(starts, ends)]


def _is_repeat(moments: Moments) -> np.ndarray:
    each = zip(moments.ads, *moments.earlier(len(moments.clicks.ads)), strict=True)
    return np.array([ad in moments.clicks.ads[start:end] for ad, start, end in each], bool)


def _sample(rows: np.ndarray, most: int) -> np.ndarray:
    """In random order, so that its start is a fair sample too."""
    return np.random.default_rng(0).choice(rows, min(most, len(rows)), replace=False)


def _weighted_sample(impressions: Moments) -> tuple[Moments, np.ndarray]:
    clicks, others = np.flatnonzero(impressions.clicked), np.flatnonzero(~impressions.clicked)
    kept_clicks = _sample(clicks, max(MOST_IMPRESSIONS // 4, MOST_IMPRESSIONS - len(others)))
    kept_others = _sample(others, MOST_IMPRESSIONS - len(kept_clicks))
    sample = impressions[_sample(np.concatenate([kept_clicks, kept_others]), MOST_IMPRESSIONS)]
    weights = _ratio(len(clicks), len(kept_clicks)), _ratio(len(others), len(kept_others))
    return sample, np.where(sample.clicked, *weights)


def _depth(ranks: np.ndarray, chances: np.ndarray, deepest: int) -> float:
    """How far down recommend's list to go for enough clicks. It counts predicted ones, as real ones would bias it."""
    order = np.argsort(ranks)[: (ranks < deepest).sum()]
    if not len(order):
        return np.nan
    last = min(int(chances[order].cumsum().searchsorted(_ENOUGH_CLICKS)), len(order) - 1)
    return max(SHOWN, int(ranks[order[last]]) + 1)


def _kinds(clicked: np.ndarray) -> list[np.ndarray]:
    """The clicks and the non-clicks, where there are any. Within each, the weights are equal."""
    return [kind for kind in (clicked, ~clicked) if kind.any()]


def _ratio(above: float, below: float) -> float:
    return float(above / below) if below else np.nan
