"""The funnel benchmark's own arithmetic: its split, its figures, and its markets."""

import csv
import dataclasses
import json
import math

import numpy as np
import pytest

from benchmarks import funnel
from benchmarks.funnel import clicks, peers
from benchmarks.funnel.markets import SHAPES, Market

SMALL = dataclasses.replace(SHAPES["loyal"], ads=60, users=30, brands=12, impressions=11_200, slots=2, devices=2)


@pytest.fixture(scope="module")
def market():
    return Market(SMALL, seed=1)


def test_the_held_out_click_is_the_last_of_a_new_ad_and_nothing_later_is_trained_on():
    users, ads, times = np.random.default_rng(0).integers([[40], [6], [8]], size=(3, 200))
    kept, held = clicks.hold_out(users, ads, times)
    judged = dict(zip(users[held], held, strict=True))
    assert 20 < len(judged) == len(held) < len(set(users))
    for user in set(users):
        rows = np.flatnonzero(users == user)
        first_met = {ad: times[rows][ads[rows] == ad].min() for ad in ads[rows]}
        assert (user in judged) == (len(first_met) > 1)
        if user in judged:
            row = judged[user]
            assert times[row] == first_met[ads[row]] == max(first_met.values())
            rows = [other for other in rows if times[other] <= times[row] and ads[other] != ads[row]]
        assert list(kept[users[kept] == user]) == list(rows)


def test_the_order_of_a_file_does_not_choose_among_clicks_of_one_time():
    users, ads = np.divmod(np.arange(1200), 4)
    _, held = clicks.hold_out(users, ads, np.zeros(1200))
    assert np.bincount(ads[held], minlength=4).min() > 50


@pytest.mark.parametrize(("validation", "held", "earlier"), [(False, "c", ["a", "b"]), (True, "b", ["a"])])
def test_a_log_is_split_into_files_and_requests(tmp_path, validation, held, earlier):
    (tmp_path / "events.csv").write_text(
        "user_id,ad_id,click,time\n07,c,1,30\n07,a,1,4\n07,d,0,40\n07,b,1,20\n7,a,1,9\n"
    )
    split = clicks.split_log(tmp_path, tmp_path / "split", validation=validation)
    assert split == clicks.HeldOut([{"user": {"user_id": "07"}, "exclude": earlier, "k": 10}], [held])
    header, *rows = csv.reader((tmp_path / "split/events.csv").read_text().splitlines())
    assert header == ["user_id", "ad_id", "time"]
    assert [row[:2] for row in rows] == [*(["07", ad] for ad in earlier), ["7", "a"]]


def test_the_figures_of_ranks():
    held = clicks.HeldOut([], ["a", "a"])
    answers = {"retrieve": ["bca", "bcd"], "recommend": ["abc", "bca"]}
    ranks = {
        route: held.ranks([{"ads": [{"id": ad} for ad in ads]} for ads in each]) for route, each in answers.items()
    }
    assert clicks.figures([ranks]) == {
        "retrieve HR@10": 0.5,
        "retrieve NDCG@10": 0.25,
        "recommend HR@10": 1,
        "recommend NDCG@10": 0.75,
        "NDCG ratio": 3,
        "its error": pytest.approx(math.sqrt(2)),
    }


def test_a_log_follows_the_true_rates_and_its_seed(market):
    log = market.log
    rates = market.rates(log["user"], log["ad"], log["device"])
    first = log["position"] == 1
    for rows in (first & (rates < 0.05), first & (rates >= 0.05)):
        assert abs(log["click"][rows].sum() - rates[rows].sum()) < 3 * math.sqrt(rates[rows].sum())
    assert log["click"][~first].sum() < 0.8 * rates[~first].sum()
    assert log["click"].mean() == pytest.approx(0.05, rel=0.1)
    assert np.array_equal(Market(SMALL, seed=1).log["click"], log["click"])
    assert not np.array_equal(Market(SMALL, seed=2).log["click"], log["click"])


def test_predictions_are_judged_by_what_their_ten_ads_truly_earn(market):
    assert market.judge(2 * market.truth) == pytest.approx({"share": 1, "predicted/true": 2})
    values = market.truth * market.bids
    noise = np.random.default_rng(0).random(SMALL.ads)
    chosen = np.argsort(noise * market.bids)[-10:]
    assert market.judge(noise)["share"] == pytest.approx(values[:, chosen].sum() / np.sort(values)[:, -10:].sum())


def test_the_peers_learn(market):
    flat = market.judge(np.full(SMALL.ads, 0.05))["share"]
    own = market.judge(peers.own_rates(market))["share"]
    factors = market.judge(peers.factor_rates(market)[0])
    assert flat + 0.05 < own < factors["share"] - 0.05
    assert factors["predicted/true"] == pytest.approx(1, abs=0.25)


def test_a_failed_run_is_recorded_with_its_cause(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("raise SystemExit('the other tree')")
    (tmp_path / "events.csv").write_text("user_id,ad_id,time\n1,a,1\n1,b,2\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1 runs failed"):
        funnel.main(["clicks", "--data", "log=.", "--seeds", "1", "--checkout", ".", "--alone", "--json", "rows.json"])
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert "the other tree" in row["error"]
