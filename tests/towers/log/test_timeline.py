import io

import numpy as np
import pytest

from tests.towers.logs import log_of, taste_events
from towers.log.clicks import Joiner, read_clicks
from towers.log.timeline import Timeline
from towers.progress import silent


@pytest.mark.parametrize("period", [30, 100, 10_000])
def test_events_come_back_as_a_stable_sort_gives_them(period):
    events = taste_events(users=10)
    joiner = Joiner(log_of(events, ads=250, part=64))
    timeline = Timeline(joiner, read_clicks(joiner, silent), io.BytesIO(), period=period)
    rows = sorted((row for row in events.to_pylist() if int(row["ad_id"][1:]) < 250), key=lambda row: row["time"])
    expected = [(row["user_id"], int(row["ad_id"][1:]), row["click"]) for row in rows]
    for _ in range(2):
        parts = [zip(part.table["user_id"].to_pylist(), part.ads, part.clicked, strict=True) for part in timeline]
        assert [row for part in parts for row in part] == expected
    assert len(parts) >= len(events) // period // 2


def test_one_crowded_moment_is_not_read_whole():
    events = taste_events(users=10).drop_columns("time").append_column("time", [np.zeros(300)])
    joiner = Joiner(log_of(events, part=10))
    parts = list(Timeline(joiner, read_clicks(joiner, silent), io.BytesIO(), period=10))
    assert max(len(part.ads) for part in parts) == 30
    assert [f"a{ad}" for part in parts for ad in part.ads] == events["ad_id"].to_pylist()
