import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from tests.towers.logs import log_of, taste_events
from towers.log.clicks import read_clicks
from towers.log.holdout import Holdout
from towers.progress import silent

EVENTS = taste_events(users=20, ads=120, each=25)


def earlier_rows(holdout):
    return pa.concat_tables(holdout.earlier.events()).to_pylist()


@pytest.mark.parametrize("keep_repeats", [False, True])
def test_recall_by_user_matches_a_plain_count(keep_repeats):
    events = pa.concat_tables([EVENTS, taste_events(users=20, ads=120, each=23, seed=1)])
    holdout = Holdout(log_of(events, ads=120), keep_repeats=keep_repeats)
    recalls, kept = [], []
    for user in range(20):
        rows = sorted((row for row in events.to_pylist() if row["user_id"] == f"person{user}"), key=lambda r: r["time"])
        kept += rows[:38]
        met = set() if keep_repeats else {row["ad_id"] for row in rows[:38]}
        wanted = {row["ad_id"] for row in rows[38:] if row["click"]} - met
        offered = [f"a{ad}" for ad in range(120) if f"a{ad}" not in met][:50]
        recalls += [len(wanted.intersection(offered)) / len(wanted)] if wanted else []
    found = holdout.judge(lambda rows: np.tile(-np.arange(120, dtype=np.float32), (rows.stop - rows.start, 1)))
    assert found["recall_at_50"] == pytest.approx(np.mean(recalls))
    assert sorted(map(str, earlier_rows(holdout))) == sorted(map(str, kept))


def test_a_split_by_time_cuts_between_two_moments():
    holdout = Holdout(log_of(EVENTS), split="time")
    assert max(row["time"] for row in earlier_rows(holdout)) < EVENTS["time"].to_numpy()[holdout.held].min()
    assert holdout.held.mean() == pytest.approx(0.2, abs=0.02)


def test_users_with_one_event_at_one_moment_are_split_in_the_order_of_rows():
    events = pa.table({"user_id": list("abcde"), "ad_id": ["a1"] * 5, "click": [1.0] * 5, "time": [0.0] * 5})
    holdout = Holdout(log_of(events))
    assert (holdout.split, holdout.held.tolist()) == ("time", [False] * 4 + [True])


@pytest.mark.parametrize("split", ["user", "time"])
def test_no_interaction_is_learned_that_is_as_late_as_a_held_out_event(split):
    bought = pa.concat_tables([EVENTS, taste_events(users=22, ads=120, each=60, seed=1)]).drop_columns("click")
    log = dataclasses.replace(log_of(EVENTS), interactions=lambda: iter([bought[:300], bought[300:]]))
    holdout = Holdout(log, split=split)
    assert earlier_rows(holdout) == earlier_rows(Holdout(log_of(EVENTS), split=split))
    held = EVENTS.filter(holdout.held[: len(EVENTS)]).to_pylist()

    def is_late(row):
        return any(row["time"] >= e["time"] and (split == "time" or row["user_id"] == e["user_id"]) for e in held)

    learned = pa.concat_tables(holdout.earlier.interactions()).to_pylist()
    assert learned == [row for row in bought.to_pylist() if not is_late(row)]
    events, clicks = holdout.moments(read_clicks(holdout.joiner, silent))
    assert (len(events), len(clicks)) == (len(held), sum(row["click"] for row in held) + len(bought) - len(learned))
    assert all(max(user.times, default=-1) < time for user, time in zip(events.users(1000), events.times, strict=True))
