import dataclasses
import math

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.metrics import log_loss, roc_auc_score

from kernels.search.contents import Queries
from tests.towers.logs import BRANDS, FIELDS, SCHEMA, log_of, taste_events
from towers.log.clicks import Joiner, read_clicks
from towers.log.moments import Moments
from towers.progress import silent
from towers.schema import Field
from towers.training import funnel
from towers.training.funnel import Funnel, judge_funnel, users_repeat

USERS, ADS = 100, 300


def numbers(users):
    return np.array([int(user.fields["user_id"].removeprefix("person")) for user in users])


class TableRetrieval:
    """Looks each user and ad up in a table of scores."""

    history_length = 1000

    def __init__(self, scores):
        self.scores = scores.astype(np.float32)

    def embed_ads(self, table):
        return self.scores.T, scipy.sparse.csr_array((ADS, 1), dtype=np.float32)

    def embed_users(self, users):
        vectors = np.eye(USERS, dtype=np.float32)[numbers(users)]
        return Queries(vectors, np.zeros(len(users) + 1, int), np.empty(0, int), np.empty(0, np.float32))


class TableRanker:
    """Looks each user and ad up in a table of click rates."""

    def __init__(self, rates):
        self.rates = rates

    def encode_ads(self, table):
        return np.array([int(ad[1:]) for ad in table["ad_id"].to_pylist()])

    def chances(self, users, ads, places):
        return self.rates[numbers(users)[:, None], ads[places]]


def moments_of(events, schema=SCHEMA):
    joiner = Joiner(log_of(events, schema=schema, part=len(events)))
    (part,) = joiner.events()
    columns = joiner.own_columns(part.table)
    return Moments(joiner, read_clicks(joiner, silent), part.users, part.times, columns, part.ads, part.clicked)


@pytest.fixture(scope="module")
def moments():
    return moments_of(taste_events())


@pytest.fixture(scope="module")
def retrieval():
    return TableRetrieval(true_rates() + np.random.default_rng(1).normal(0, 0.3, (USERS, ADS)))


def true_rates():
    return np.where(np.arange(USERS)[:, None] % BRANDS == np.arange(ADS) % BRANDS, 0.675, 0.075)


def plain_ranks(retrieval, ranker, moments, candidates, keep_repeats):
    """For each moment: its ad's rank in both lists, by sorting them."""
    users, ranks = moments.users(1000), []
    for user, number, ad in zip(users, numbers(users), moments.ads, strict=True):
        scores, rates = retrieval.scores[number], ranker.rates[number]
        offered = [other for other in range(ADS) if keep_repeats or f"a{other}" not in user.history]
        retrieved = sorted(offered, key=lambda other: -scores[other])[:candidates]
        recommended = sorted(retrieved, key=lambda other: -rates[other])
        ranks.append([found.index(ad) if ad in found else math.inf for found in (retrieved, recommended)])
    return np.array(ranks).T


@pytest.mark.parametrize(("candidates", "keep_repeats"), [(1000, False), (60, False), (60, True)])
def test_the_figures_match_lists_sorted_one_by_one(retrieval, moments, monkeypatch, candidates, keep_repeats):
    monkeypatch.setattr(funnel, "CANDIDATES", candidates)
    monkeypatch.setattr(funnel, "_ENOUGH_CLICKS", 1)
    ranker = TableRanker(np.random.default_rng(0).integers(1, 20, (USERS, ADS)) / 20)  # with many ties
    moments = moments[:600]
    found = judge_funnel(retrieval, ranker, moments, keep_repeats=keep_repeats)
    retrieved, recommended = plain_ranks(retrieval, ranker, moments, candidates, keep_repeats)
    clicked = moments.clicked
    for route, ranks in (("retrieve", retrieved[clicked]), ("recommend", recommended[clicked])):
        assert found[f"{route}_hit_rate_at_10"] == pytest.approx(np.mean(ranks < 10))
        gains = [1 / math.log2(rank + 2) if rank < 10 else 0 for rank in ranks]
        assert found[f"{route}_ndcg_at_10"] == pytest.approx(np.mean(gains))
    assert found["candidate_recall"] == pytest.approx(np.isfinite(retrieved[clicked]).mean())
    chances, shown = ranker.chances(moments.users(1), np.arange(ADS), moments.ads[:, None])[:, 0], recommended < 10
    assert found["auc"] == pytest.approx(roc_auc_score(clicked, chances))
    assert found["logloss"] == pytest.approx(log_loss(clicked, chances))
    assert found["calibration"] == pytest.approx(chances.sum() / clicked.sum())
    assert (found["recommend_calibration_depth"], found["judged_recommended_impressions"]) == (10, shown.sum())
    assert found["recommend_calibration"] == pytest.approx(chances[shown].sum() / clicked[shown].sum())


def test_noise_that_is_right_on_average_is_too_high_on_the_ads_returned(retrieval, moments):
    noise = np.random.default_rng(0).uniform(0.55, 1.45, (USERS, ADS))
    true, noisy = (judge_funnel(retrieval, TableRanker(true_rates() * each), moments) for each in (1, noise))
    assert noisy["calibration"] == pytest.approx(1, abs=0.05)
    assert noisy["recommend_calibration"] > 1.2 > 1.05 > true["recommend_calibration"]


def test_weights_undo_the_sampling_of_impressions(moments, monkeypatch):
    ranker = TableRanker(true_rates())
    whole = judge_funnel(None, ranker, moments)
    monkeypatch.setattr(funnel, "MOST_IMPRESSIONS", 1600)
    sampled = judge_funnel(None, ranker, moments)
    assert (whole["judged_impressions"], sampled["judged_impressions"], sampled["judged_clicks"]) == (3000, 1600, 0)
    for name in ("auc", "logloss", "calibration"):
        assert sampled[name] == pytest.approx(whole[name], rel=0.04)


def test_clicks_alone_say_nothing_of_click_rates(retrieval, moments):
    found = judge_funnel(retrieval, TableRanker(np.ones((USERS, ADS))), moments[moments.clicked][:200])
    assert found["recommend_ndcg_at_10"] == found["retrieve_ndcg_at_10"] > 0
    assert all(math.isnan(found[name]) for name in ("auc", "logloss", "calibration", "recommend_calibration"))
    assert math.isnan(judge_funnel(retrieval, TableRanker(true_rates()), moments[:0])["recommend_ndcg_at_10"])


def test_an_ad_whose_rate_is_not_a_number_is_never_returned(retrieval, moments):
    ranker = TableRanker(np.full((USERS, ADS), np.nan))
    assert judge_funnel(retrieval, ranker, moments[:200])["recommend_hit_rate_at_10"] == 0


def test_repeats_are_offered_only_where_users_make_them(retrieval, moments):
    events = taste_events()
    again = events.set_column(3, "time", pa.array(events["time"].to_numpy() + 1))
    twice = moments_of(pa.concat_tables([events, again]))
    assert (users_repeat(moments[moments.clicked]), users_repeat(twice[twice.clicked])) == (False, True)
    later = twice[3000:3200]
    later, judge = later[later.clicked], Funnel(retrieval, TableRanker(true_rates()), moments.joiner.ads)
    assert [len(judge.rank_clicks(later, keep_repeats=keep).moments) for keep in (False, True)] == [0, len(later)]


def test_no_ranker_is_told_the_position_that_a_request_cannot_know():
    schema = dataclasses.replace(SCHEMA, fields=(*FIELDS, Field("position", "numeric", "context")))
    events = taste_events(users=2)
    (user,) = moments_of(events.append_column("position", [np.ones(len(events))]), schema)[:1].users(10)
    assert set(user.fields) == {"user_id", "placement", "country", "age", "interests"}
