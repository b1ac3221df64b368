import numpy as np
import pyarrow as pa
import pytest

from tests.towers.logs import log_of
from towers.log.clicks import Joiner, read_clicks
from towers.log.samples import latest_clicks, latest_impressions
from towers.progress import silent

EVENTS = 30_000


def read(times, clicked):
    """A log with no user ids and no context."""
    joiner = Joiner(log_of(pa.table({"ad_id": ["a1"] * EVENTS, "click": 1.0 * clicked, "time": 1.0 * times}), users=0))
    return joiner, read_clicks(joiner, silent)


def test_the_latest_tenth_is_found_in_a_log_in_any_order():
    times = np.random.default_rng(0).permutation(EVENTS)
    log = read(times, times % 3 == 0)
    impressions = latest_impressions(*log)
    assert sorted(impressions.times) == list(range(27_000, EVENTS))
    assert (impressions.clicked == (impressions.times % 3 == 0)).all()
    assert len(impressions.users(10)) == 3000
    assert sorted(latest_clicks(*log).times) == list(range(27_000, EVENTS, 3))


@pytest.mark.parametrize("times", [np.arange(EVENTS), np.zeros(EVENTS)])
def test_a_log_sorted_by_its_label_still_gives_its_click_rate(times):
    impressions = latest_impressions(*read(times, np.arange(EVENTS) >= 0.8 * EVENTS))
    assert impressions.clicked.mean() == pytest.approx(0.2, abs=0.03)
