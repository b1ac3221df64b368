import pyarrow as pa
import pyarrow.compute as pc

from tests.towers.logs import BRANDS, log_of, taste_events
from towers.clicks import Joiner, read_clicks
from towers.progress import silent
from towers.ranker_rows import LABEL, NEGATIVES, RankerRows


def rows_of(events):
    joiner = Joiner(log_of(events))
    source = RankerRows(joiner, read_clicks(joiner, silent), seed=0)
    return source, pa.concat_tables(source.tables(joiner.events())).to_pylist()


def test_a_row_joins_its_ad_its_profile_and_strictly_earlier_clicks():
    events = pa.table(
        {
            "user_id": ["person1"] * 5,
            "ad_id": ["a15", "a2", "a3", "a4", "a1"],
            "click": [1.0, 1, 1, 0, 1],
            "time": [9.0, 5, 5, 7, 1],
        }
    )
    source, rows = rows_of(events)
    assert [row["history"] for row in rows] == [["a1", "a2", "a3"], ["a1"], ["a1"], ["a1", "a2", "a3"], []]
    assert (rows[0]["brand"], rows[0]["country"], rows[3][LABEL]) == ("b5", "c1", 0)
    assert not source.sampled
    assert "user_id" not in [field.name for field in source.fields]


def test_clicks_alone_get_the_same_sampled_ads_each_time():
    events = taste_events(users=5)
    events = events.filter(pc.field("click") > 0)
    source, rows = rows_of(events)
    assert source.sampled
    assert [row[LABEL] for row in rows] == ([1] + [0] * NEGATIVES) * len(events)
    assert all(row["brand"] == f"b{int(row['ad_id'][1:]) % BRANDS}" for row in rows)
    assert rows == rows_of(events)[1]
