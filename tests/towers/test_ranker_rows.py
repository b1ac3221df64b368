import numpy as np
import pyarrow as pa

from tests.towers.logs import log_of
from towers.log.clicks import Joiner, read_clicks
from towers.progress import silent
from towers.ranker.rows import LABEL, RankerRows


def rows_of(events):
    joiner = Joiner(log_of(events))
    source = RankerRows(joiner, read_clicks(joiner, silent))
    (part,) = joiner.events()
    return source, pa.concat_tables(source.tables(part, np.arange(len(events)))).to_pylist()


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
    assert "user_id" not in [field.name for field in source.fields]
