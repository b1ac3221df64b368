"""The two steps of a fit, what it claims of its click rates, and the position."""

import dataclasses
import math

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from torch import nn

from tests.towers.test_ranker import FIELDS, LATER, LOG, SMALL, TRUTH
from towers import metrics, ranker_training
from towers.ctr.average import Average
from towers.errors import InputError
from towers.log.position import is_position
from towers.ranker import Ranker
from towers.ranker_training import RankerFit, fit_ranker, train_flat
from towers.schema import Field


def test_the_held_rows_reach_only_the_finished_ranker():
    table = LOG.slice(0, 1500)
    late = pa.table({"brand": ["late"] * 150, "click": [1] * 150})
    table = pa.concat_tables([table, late], promote_options="default")
    fit = RankerFit(FIELDS, lambda: [table], "click", held=150, options=SMALL)
    rows = pa.table({"brand": ["late", "never seen"]})
    before = fit.unseen.predict(rows)
    assert before[0] == pytest.approx(before[1], abs=1e-6)
    assert fit.report["logloss"] == pytest.approx(metrics.logloss(late["click"], fit.unseen.predict(late)), rel=1e-4)
    after = fit.finish().predict(rows)
    assert after[0] > after[1] + 0.1
    np.testing.assert_array_equal(fit.unseen.predict(rows), before)
    assert not fit.position_terms(table).any()


def test_holding_out_half_costs_the_finished_ranker_nothing():
    table = LOG.slice(0, 1000)
    fit = RankerFit(FIELDS, lambda: [table], "click", held=500, options=SMALL)
    assert fit.report["validation_rows"] == 500
    whole = fit_ranker(FIELDS, lambda: [table], "click", options=SMALL)
    np.testing.assert_array_equal(fit.finish().predict(LATER), whole.predict(LATER))
    with pytest.raises(InputError, match="1,000 of a ranker's 1,000 rows"):
        RankerFit(FIELDS, lambda: [table], "click", held=1000)


@pytest.mark.parametrize(
    ("stretches", "reason"),
    [
        ([(3000, 0.03)], None),
        ([(200, 0.03)], "too few clicks"),
        ([(2700, 0.3), (300, 0.03)], "clicks were predicted"),
        ([(4000, 1), (1000, 0.02)], "sorted by click"),
    ],
)
def test_a_ranker_is_calibrated_only_if_its_latest_rows_say_so(stretches, reason, tmp_path):
    rates, random = np.concatenate([np.full(*stretch) for stretch in stretches]), np.random.default_rng(0)
    columns = {"brand": random.choice(list("abcde"), len(rates)), "click": random.binomial(1, rates)}
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "log.csv")
    warnings = []
    train_flat(tmp_path / "log.csv", label="click", options=SMALL, warn=warnings.append).save(tmp_path / "ranker")
    assert Ranker.load(tmp_path / "ranker").calibrated == (reason is None)
    assert [reason in warning for warning in warnings] == ([True] if reason else [])


@pytest.mark.parametrize(("kind", "long_log"), [("numeric", 10_000), ("categorical", 50_000)])
def test_an_ad_gets_no_credit_for_its_position(kind, long_log, monkeypatch, device):
    """The earlier system put ads on top for their quality, and more for no reason."""
    monkeypatch.setattr(ranker_training, "_LONG_LOG", long_log)
    random, rows = np.random.default_rng(0), 20_000
    quality, favour = random.normal(0, [[0.5], [0.8]], (2, 20))
    ads = random.integers(20, size=rows)
    position = (3 - 1.5 * (quality + favour)[ads] + random.normal(size=rows)).round().clip(1, 5).astype(int)
    effects = -1.2 * np.log(position)
    clicks = random.random(rows) < 1 / (1 + np.exp(0.3 - quality[ads] - effects))
    table = pa.table({"ad": ads, "Position": position, "click": clicks})
    fields = [Field("ad", "categorical", "ad"), Field("Position", kind, "context")]
    fit = RankerFit(fields, lambda: [table], "click", device=device)
    ranker = fit.finish()
    assert ranker.input_names == ("ad",) and ranker.calibrated

    def error(chances):
        return np.std(np.log(chances / (1 - chances)) - quality)

    assert error(np.bincount(ads, clicks) / np.bincount(ads)) > 0.35
    assert error(ranker.predict(pa.table({"ad": np.arange(20)}))) < 0.13
    assert ranker.predict(table).mean() == pytest.approx(clicks.mean(), rel=0.04)
    terms, served = fit.position_terms(table), fit.unseen.predict(table)
    assert np.std(terms - effects) < 0.1
    assert np.mean(1 / (1 + (1 / served - 1) * np.exp(-terms))) == pytest.approx(served.mean(), rel=0.02)
    assert not fit.position_terms(table.drop_columns("Position")).any()


def test_only_an_impressions_place_in_its_list_is_a_position():
    assert all(is_position(Field(name, "numeric", "context")) for name in ("POSITION", "Ad position", "listPosition"))
    assert not any(is_position(Field(name, "numeric", "context")) for name in ("banner_pos", "pos", "rank"))
    assert not is_position(Field("position", "categorical", "user"))


@pytest.mark.parametrize("model", ["dcnv2", "deepfm"])
def test_a_long_logs_batch_norm_is_folded_away(model, monkeypatch, tmp_path, device):
    monkeypatch.setattr(ranker_training, "_LONG_LOG", 1000)
    options = dataclasses.replace(SMALL, model=model, hidden=(16, 8))
    fit = RankerFit(FIELDS, lambda: [LOG], "click", options=options, device=device)
    held = LOG.slice(len(LOG) - fit.report["validation_rows"])
    assert metrics.logloss(held["click"], fit.unseen.predict(held)) == pytest.approx(fit.report["logloss"], rel=1e-4)
    fit.finish().save(tmp_path)
    ranker = Ranker.load(tmp_path)
    assert not any(isinstance(part, nn.BatchNorm1d) for part in ranker.module.modules())
    assert metrics.auc(LATER["click"], ranker.predict(LATER)) > metrics.auc(LATER["click"], TRUTH) - 0.03


def test_the_average_weighs_later_weights_more_and_gives_the_last_back():
    layer = nn.Linear(1, 1)
    layer.register_buffer("mask", torch.tensor(-torch.inf))
    average, steps = Average(layer), np.arange(1, 31)
    for step in steps:
        layer.weight.data.fill_(step)
        average.update()
    with average.applied():
        assert layer.weight.item() == pytest.approx(np.average(steps, weights=[math.comb(n + 5, 6) for n in steps]))
        assert layer.mask == -torch.inf
    assert layer.weight.item() == 30
