import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from tests.towers.logs import log_of, taste_events
from towers.errors import InputError
from towers.log.clicks import Joiner, read_clicks
from towers.names import fingerprints
from towers.progress import silent

EVENTS = taste_events(users=12, each=40)


def test_histories_hold_the_latest_strictly_earlier_clicks():
    clicks, rows = read_clicks(Joiner(log_of(EVENTS, part=50)), silent), EVENTS.to_pylist()
    asked = [*rows, {"user_id": "stranger", "time": 1e9}]
    users, times = fingerprints(pa.array([row["user_id"] for row in asked])), np.array([row["time"] for row in asked])
    for row, start, end in zip(asked, *clicks.before(users, times, 5), strict=True):
        earlier = [r for r in rows if r["user_id"] == row["user_id"] and r["click"] and r["time"] < row["time"]]
        expected = [r["ad_id"] for r in sorted(earlier, key=lambda r: r["time"])[-5:]]
        assert [f"a{ad}" for ad in clicks.ads[start:end]] == expected


def test_past_the_limit_the_latest_clicks_stay():
    clicks = read_clicks(Joiner(log_of(EVENTS, part=20)), silent, limit=30)
    times = sorted(row["time"] for row in EVENTS.to_pylist() if row["click"])
    assert sorted(clicks.times) == times[-30:]
    assert fingerprints(clicks.columns(np.arange(30))["user_id"]).tolist() == clicks.users[clicks.owners()].tolist()
    assert clicks.counts["clicks"] == len(times)


def test_long_texts_are_held_once_and_come_back_as_they_were():
    pages = [None, *(f"page {number} " * 50 for number in range(3))]
    rows = [
        {"user_id": "u", "ad_id": "a1", "click": 1.0, "time": float(n), "placement": pages[n % 4]}
        | {"interests": pages[1 : n % 5] if n % 7 else None}
        for n in range(1000)
    ]
    events = pa.Table.from_pylist(rows)
    parts = [events.slice(500), events.slice(0, 1).drop_columns("placement"), events.slice(1, 499)]
    clicks = read_clicks(Joiner(dataclasses.replace(log_of(events), events=lambda: iter(parts))), silent)
    found = clicks.columns(np.arange(1000))
    assert found.equals(events.select(found.column_names)) and found.num_columns == 3
    assert clicks.coded.nbytes < events.nbytes / 20


def test_an_event_overrides_the_profile_where_it_has_a_value():
    events = pa.table({"user_id": ["person0", "person1", "stranger", None], "country": ["sent", None, None, "x"]})
    joined = Joiner(log_of(EVENTS)).user_columns(events)
    assert joined["country"].to_pylist() == ["sent", "c1", None, "x"]
    assert joined["age"].to_pylist() == [20, 21, None, None]


def test_events_with_no_user_share_no_history():
    events = pa.table({"user_id": [None, None, "u"], "ad_id": ["a1"] * 3, "click": [1.0] * 3, "time": [1.0, 2.0, 3.0]})
    assert read_clicks(Joiner(log_of(events, part=1)), silent).offsets.tolist() == [0, 1, 2, 3]


def test_of_two_ads_with_one_id_the_last_counts():
    ads = pa.table({"ad_id": ["a", "b", None, "a"], "brand": ["old", "x", "y", "new"]})
    assert Joiner(dataclasses.replace(log_of(EVENTS), ads=ads)).ads["brand"].to_pylist() == ["x", "new"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (log_of(EVENTS.drop_columns("click")), "no column click"),
        (log_of(EVENTS.slice(0, 0)), "no events"),
        (log_of(EVENTS, ads=0), "no ads"),
    ],
)
def test_what_is_lacking_is_named(log, cause):
    with pytest.raises(InputError, match=cause):
        read_clicks(Joiner(log), silent)
