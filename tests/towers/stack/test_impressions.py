import dataclasses

import numpy as np
import pyarrow as pa
import pytest
import torch

from index.engine.rankers import compile_ranker
from tests.kernels.dpiframe.emulator import emulate
from tests.towers.logs import SCHEMA, ads_table, log_of
from towers.errors import InputError
from towers.options import TrainingOptions
from towers.schema import Field, User
from towers.stack import load_any
from towers.stack.cut import NO_CUT, Sample, find_cut, refuse_organic
from towers.training.train import train

QUICK = TrainingOptions(dim=8, epochs=2)


def events_of(count, rates, start=0.0, seed=0):
    random = np.random.default_rng(seed)
    ids = {
        "user_id": [f"person{n}" for n in random.integers(400, size=count)],
        "ad_id": [f"a{n}" for n in random.integers(40, size=count)],
    }
    return pa.table({**ids, "click": 1.0 * (random.random(count) < rates), "time": start + np.arange(count)})


def rates_of(trained, **fields):
    users = [User(fields, [f"a{(n + step) % 40}" for step in range(n)]) for n in range(20)]
    return trained.ranker.chances(users, trained.ranker.encode_ads(ads_table(40)), np.tile(np.arange(40), (20, 1)))


def sample_of(clicked, times=None):
    times = np.arange(len(clicked), dtype=float) if times is None else times
    return Sample(times, np.arange(len(clicked), dtype=np.uint64), np.asarray(clicked, bool), 1)


def test_purchases_among_the_events_are_refused_and_as_interactions_leave_the_rates_true():
    purchases, impressions = events_of(4000, 1.0), events_of(5000, 0.03, start=4000.0, seed=1)
    with pytest.raises(InputError, match=r"4,00\d of the events' 4,1\d\d clicks.*--interactions"):
        train(log_of(pa.concat_tables([purchases, impressions]), ads=40), options=QUICK)
    log = dataclasses.replace(log_of(impressions, ads=40), interactions=lambda: iter([purchases.drop_columns("click")]))
    trained = train(log, options=QUICK)
    assert not trained.ranker.calibrated  # 150 clicks cannot vouch for it
    assert trained.report["interactions"] == 4000
    assert rates_of(trained).mean() == pytest.approx(0.03, rel=0.3)
    assert rates_of(trained).max() < 0.07


def test_rates_that_fail_on_the_latest_impressions_are_not_called_calibrated():
    trained = train(log_of(events_of(6000, np.r_[[0.3] * 5500, [0.02] * 500]), ads=40), options=QUICK)
    assert not trained.ranker.calibrated
    assert any("not known to be click rates: on the" in warning for warning in trained.report["warnings"])


def test_position_is_no_input():
    positions = np.random.default_rng(5).integers(1, 4, 4000)
    events = events_of(4000, 0.3 / positions**2).append_column("position", [positions.astype(float)])
    schema = dataclasses.replace(SCHEMA, fields=(*SCHEMA.fields, Field("position", "numeric", "context")))
    trained = train(log_of(events, ads=40, schema=schema), options=QUICK)
    assert "position" not in trained.ranker.input_names
    np.testing.assert_array_equal(rates_of(trained, position=3), rates_of(trained))
    assert rates_of(trained).mean() == pytest.approx(events["click"].to_numpy().mean(), rel=0.2)


@pytest.fixture(scope="module")
def by_country():
    """People click the ads whose number is as odd as their country's. Nearly all come once, so have no history."""
    random = np.random.default_rng(0)
    users, ads = random.integers(50_000, size=3000), random.integers(40, size=3000)
    events = events_of(3000, np.where(users % 2 == ads % 2, 0.3, 0.05), seed=1)
    columns = {"user_id": [f"person{n}" for n in users], "ad_id": [f"a{n}" for n in ads]}
    columns |= {"country": [f"c{n % 2}" for n in users], "click": events["click"], "time": events["time"]}
    return train(log_of(pa.table(columns), ads=40, users=0), options=QUICK)


def test_a_user_with_no_clicks_is_ranked_by_their_fields(by_country):
    stack, users = by_country.ranker, [User({"country": "c0"}), User({"country": "c1"})]
    rates = stack.chances(users, stack.encode_ads(ads_table(40)), np.tile(np.arange(40), (2, 1)))
    np.testing.assert_allclose(rates.reshape(2, 20, 2).mean(1), [[0.3, 0.05], [0.05, 0.3]], rtol=0.3)


def test_the_stored_and_compiled_ranker_of_impressions_equals_the_eager_one(by_country, device, tmp_path):
    stack, table, user = by_country.ranker, ads_table(45), User({"country": "c1", "age": 30}, ["a3", "a8"])
    wanted = stack.chances([user], stack.encode_ads(table), np.arange(45)[None])[0]
    stack.save(tmp_path)
    compiled = compile_ranker(load_any(tmp_path), device)
    np.testing.assert_allclose(compiled.for_rows(user, table.to_pylist()), wanted, rtol=2e-4)
    assert "left to PyTorch 0" in str(compiled._ranking.for_rows.plan)
    (tmp_path / "factors.safetensors").write_bytes(b"x")
    with pytest.raises(InputError, match=r"factors\.safetensors"):
        load_any(tmp_path)


def test_the_gpu_s_plan_leaves_nothing_to_pytorch(by_country):
    module, inputs = by_country.ranker.module, by_country.ranker.example_inputs(4)[1:]
    inputs[0][:, 0] = torch.arange(4)  # the country
    inputs[2][:, 0] = torch.arange(2, 6)  # the ad's id
    emulated = emulate(module, tuple(inputs))
    assert "left to PyTorch 0" in str(emulated.plan)
    with torch.no_grad():
        np.testing.assert_allclose(emulated(*inputs), module(*inputs), rtol=2e-4)


def test_a_log_with_no_field_of_the_user_s_has_true_rates():
    events = events_of(2000, 0.1).drop_columns("user_id")
    trained = train(log_of(events, ads=40, users=0, schema=dataclasses.replace(SCHEMA, fields=())), options=QUICK)
    stack = trained.ranker
    rates = stack.chances([User({})], stack.encode_ads(ads_table(40)), np.arange(40)[None])
    np.testing.assert_allclose(rates, 0.1, rtol=0.4)


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.5, 0.9])
def test_honest_logs_are_not_taken_for_organic_ones(rate):
    clicked = np.random.default_rng(0).random(50_000) < rate
    refuse_organic(sample_of(clicked))
    days = np.arange(50_000) // 5000  # each day's clicks first, as two exports joined would have them
    refuse_organic(sample_of(clicked[np.lexsort((~clicked, days))], days.astype(float)))
    if rate < 0.9:
        with pytest.raises(InputError, match="--interactions"):
            refuse_organic(sample_of(np.insert(clicked, 20_000, np.ones(9000, bool))))


def test_a_log_of_one_date_is_still_cut_and_a_tiny_one_is_not():
    sample = sample_of(np.arange(100_000) % 20 == 0, np.zeros(100_000))
    assert find_cut(sample, 5000).holds(sample.times, sample.users).mean() == pytest.approx(0.2, abs=0.001)
    assert find_cut(sample_of([1, 1, 0, 0]), 2) == NO_CUT
