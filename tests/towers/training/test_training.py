import dataclasses
import json

import numpy as np
import pyarrow as pa
import pytest

from tests.towers.logs import BRANDS, SCHEMA, ads_table, log_of, taste_events
from towers.errors import InputError
from towers.options import TrainingOptions
from towers.retrieval.quality import full_scores
from towers.schema import Field, Schema, User
from towers.training.train import train

QUICK = TrainingOptions(dim=16, epochs=4)
BRIEF = TrainingOptions(dim=8, epochs=1)


def scores(model, user):
    return full_scores(model.embed_users([user]), *model.embed_ads(ads_table(300)))[0]


def best(model, user, k):
    return np.argsort(-scores(model, user))[:k]


def clicks_of(users, ads, **columns):
    ids = {"user_id": [f"person{n}" for n in users], "ad_id": [f"a{n}" for n in ads]}
    return pa.table({**ids, "click": np.ones(len(ads)), "time": 60.0 * np.arange(len(ads)), **columns})


def test_tastes_are_learned_and_clicked_ads_that_never_recur_sink(device):
    trained = train(log_of(taste_events()), options=QUICK, device=device)
    clicked = [3, 13, 23, 33]
    top = best(trained.retrieval, User({}, [f"a{n}" for n in clicked]), 15)
    assert (top % BRANDS == 3).all()
    assert not set(top) & set(clicked)
    assert trained.ranker.calibrated
    assert trained.report["recall_at_50"] > 0.7
    assert trained.report["auc"] > 0.6


def test_habits_are_learned_from_clicks_alone():
    random = np.random.default_rng(0)
    habits, users = random.integers(300, size=(100, 3)), random.integers(100, size=2000)
    events = clicks_of(users, habits[users, random.integers(3, size=2000)]).drop_columns(["click", "time"])
    trained = train(log_of(events, schema=dataclasses.replace(SCHEMA, label=None, time=None)), options=QUICK)
    assert set(best(trained.retrieval, User({}, ["a5", "a77", "a5", "a140", "a77"]), 3)) == {5, 77, 140}
    assert not trained.ranker.calibrated
    assert trained.report["calibration"] is None
    assert any("every event is a click" in warning for warning in trained.report["warnings"])


def test_the_very_latest_clicks_and_the_context_are_learned():
    random = np.random.default_rng(0)
    search = random.random(1500) < 0.5
    ads = np.r_[random.integers(20, size=1400) + 100 * search[:1400], [299] * 100]
    events = clicks_of(np.arange(1500) % 100, ads, placement=np.where(search, "search", "feed"))
    model = train(log_of(events), options=TrainingOptions(dim=32, epochs=10)).retrieval
    assert set(best(model, User({"placement": "feed"}), 21)) == {*range(20), 299}
    assert set(best(model, User({"placement": "search"}), 21)) == {*range(100, 120), 299}


def test_a_joined_table_with_no_user_ids_learns_from_its_history_field():
    random = np.random.default_rng(0)
    ads = random.integers(30, size=(800, 4)) * BRANDS + random.integers(BRANDS, size=(800, 1))
    events = clicks_of(range(800), ads[:, 0], seen=[[f"a{n}" for n in row[1:]] for row in ads]).drop_columns("user_id")
    schema = dataclasses.replace(SCHEMA, fields=(*SCHEMA.fields, Field("seen", "history", "user", "^")))
    model = train(log_of(events, schema=schema, users=0), options=QUICK).retrieval
    assert (best(model, User({"seen": "a7^a17"}), 20) % BRANDS == 7).all()
    np.testing.assert_array_equal(
        scores(model, User({"seen": "a7^a17"}, ["a17"])), scores(model, User({}, ["a7", "a17"]))
    )


def test_the_seed_decides_the_models():
    def answers(seed):
        events = taste_events(users=8)
        trained = train(log_of(events), options=dataclasses.replace(BRIEF, seed=seed))
        return scores(trained.retrieval, User({}, ["a1"])).tolist(), trained.ranker.predict(events).tolist()

    assert answers(1) == answers(1) != answers(2)


def test_what_could_not_be_joined_is_counted():
    events = pa.table(
        {
            "user_id": ["person0", "person0", "stranger", None, "person1", "person1"],
            "ad_id": ["a1", "gone", "a2", "a3", None, "a4"],
            "click": [1.0, 1, 1, 0, 0, 1],
            "time": [1.0, 2, 3, 4, 5, None],
        }
    )
    report = json.loads(json.dumps(train(log_of(events), options=BRIEF).report, allow_nan=False))
    assert [report[f"events_with_{what}"] for what in ("unknown_ad", "no_profile", "no_time")] == [2, 2, 1]
    assert "2 of 6 events name an unknown ad, and were left out" in report["warnings"]


@pytest.mark.parametrize(
    ("events", "schema", "ads"),
    [
        (clicks_of([0, 0], [0, 0]), SCHEMA, 1),
        (clicks_of([0] * 30, range(30)).drop_columns("time").append_column("time", [np.zeros(30)]), SCHEMA, 30),
        (clicks_of(range(9), range(9)).select(["ad_id"]), Schema(), 9),
    ],
    ids=["one ad", "one user at one moment", "ad ids alone"],
)
def test_the_barest_logs_give_finite_scores(events, schema, ads):
    trained = train(log_of(events, schema=schema, ads=ads), options=BRIEF)
    assert np.isfinite(scores(trained.retrieval, User({}, ["a0"], [5.0], 1e9))).all()
    assert np.isfinite(trained.ranker.predict(events)).all()


def test_a_log_whose_ids_do_not_match_is_refused_with_the_counts():
    with pytest.raises(InputError, match="3 are clicks, and 3 name an ad that is not among the 300 loaded"):
        train(log_of(clicks_of([1, 2, 3], [901, 902, 903])))


@pytest.mark.parametrize(
    "setting", [{"dim": 4}, {"epochs": 0}, {"history_length": 0}, {"seed": -1}, {"ranker": "gbdt"}]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(InputError, match=f"setting {next(iter(setting))} is"):
        TrainingOptions(**setting)
