import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.towers.logs import log_of, taste_events
from towers.options import TrainingOptions
from towers.training.evaluation import evaluate

QUICK = TrainingOptions(dim=16, epochs=4)


def test_both_models_beat_their_baselines():
    found = json.loads(json.dumps(evaluate(log_of(taste_events()), options=QUICK), allow_nan=False))
    assert found["recall_at_50"] > 0.8 > 0.4 > found["popularity_recall_at_50"]
    assert found["auc"] > found["ad_rate_auc"] + 0.05
    assert found["logloss"] < found["constant_logloss"]
    assert 0.85 < found["calibration"] < 1.15
    assert min(found["retrieve_hit_rate_at_10"], found["recommend_hit_rate_at_10"]) > 3 * 10 / 300
    assert 0.6 < found["recommend_calibration"] < 1.4


def test_interactions_are_judged_as_clicks_and_never_as_impressions():
    events, bought = taste_events(), taste_events(seed=1)
    bought = bought.filter(pc.field("click") > 0).drop_columns(["click", "placement"])
    both = dataclasses.replace(log_of(events), interactions=lambda: iter([bought]))
    found = evaluate(both, options=QUICK)
    assert found["judged_impressions"] == 600 < found["held_out_events"]
    assert found["judged_clicks"] > 1.3 * 0.2 * pc.sum(events["click"]).as_py()
    assert 0.8 < found["calibration"] < 1.2
    alone = evaluate(dataclasses.replace(both, events=lambda: iter(())), options=QUICK)
    assert (alone["judged_impressions"], alone["logloss"], alone["recommend_calibration"]) == (0, None, None)
    assert alone["auc"] > alone["ad_rate_auc"] + 0.1
    assert alone["retrieve_hit_rate_at_10"] > 3 * 10 / 300


def test_what_happens_only_in_the_held_out_events_is_not_learned():
    users, steps = np.divmod(np.arange(500), 10)
    ads = np.where(steps < 8, np.random.default_rng(0).integers(100, size=500), 299)
    events = pa.table(
        {
            "user_id": [f"person{n}" for n in users],
            "ad_id": [f"a{n}" for n in ads],
            "click": np.ones(500),
            "time": 1.0 * steps,
        }
    )
    found = evaluate(log_of(events), options=QUICK, keep_repeats=True)
    assert (found["recall_at_50"], found["most_clicked_recall_at_50"], found["judged_users"]) == (0, 0, 50)
    assert (found["calibrated"], found["calibration"], found["judged_clicks"]) == (False, None, 100)
    assert found["retrieve_hit_rate_at_10"] <= 0.5  # each user's second click on it is a repeat
