import math
from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from towers.retrieval import crosses
from towers.retrieval.crosses import Histories, Links, tally

LONGEST_PAUSE = 50 * 3600.0


def links_of(ads):
    """Ad `n` has its id and one of three brands, and the next two ads as neighbours."""
    numbers, offsets = np.arange(ads, dtype=np.int32), np.arange(ads + 1) * 2
    features, neighbours = np.c_[numbers, ads + numbers % 3], np.c_[numbers + 1, numbers + 2] % ads
    weights = np.tile(np.float32([0.5, 0.25]), ads)
    return Links(offsets, features.ravel(), offsets, neighbours.ravel(), weights, np.arange(ads + 3, dtype=np.float32))


def tallied(histories, ads):
    """Each history is a list of (ad, hour or None), and the hour now."""
    ends = np.cumsum([len(clicks) for clicks, _ in histories])
    flat = np.array([click for clicks, _ in histories for click in clicks], float).reshape(-1, 2)
    nows, users = 3600 * np.array([now for _, now in histories], float), len(histories)
    spans = np.r_[0, ends[:-1]], ends, nows, np.full(users, LONGEST_PAUSE), np.zeros(users, np.int64)
    return tally(Histories(flat[:, 0].astype(np.int32), 3600 * flat[:, 1], *spans), links_of(ads))


def reference(clicks, now, ads):
    clicks = [(ad, hour) for ad, hour in clicks if ad >= 0]
    latest = max((hour for _, hour in clicks if hour is not None), default=None)
    timed = latest is not None
    age = pause = min(max(now - latest, 0), LONGEST_PAUSE / 3600) if timed and now is not None else 0
    rows, ages = defaultdict(lambda: np.zeros(crosses.COLUMNS)), defaultdict(set)
    for since, (ad, hour) in enumerate(reversed(clicks)):
        age = age if hour is None else pause + latest - hour
        fading = 0.5 ** (since / np.array(crosses.CLICK_HALF_LIVES))
        for feature in (ad, ads + ad % 3):
            row = rows[feature]
            if not row[crosses.COUNT]:
                row[crosses.CLICKS_SINCE], row[crosses.HOURS_SINCE] = since, age
            ages[feature].add(age if timed else since)
            row[crosses.COUNT], row[crosses.VISITS] = row[crosses.COUNT] + 1, len(ages[feature])
            row[crosses.RECENT : crosses.RECENT + 3] += fading
            row[crosses.FRESH : crosses.FRESH + 3] += timed * 0.5 ** (age / np.array(crosses.HOUR_HALF_LIVES))
        for step in (1, 2):
            rows[(ad + step) % ads][crosses.NEAR : crosses.NEAR + 3] += fading * 0.5**step
    for feature, row in rows.items():
        row[[crosses.LENGTH, crosses.PAUSE, crosses.TIMED, crosses.REACH]] = len(clicks), pause, timed, feature
    return rows


@st.composite
def histories(draw):
    ads = draw(st.lists(st.integers(-1, 7), max_size=12))
    hours = np.cumsum([draw(st.sampled_from([0, 1, 100])) for _ in ads]).tolist()
    clicks = [(ad, draw(st.sampled_from([hour, hour, None]))) for ad, hour in zip(ads, hours, strict=True)]
    return clicks, draw(st.none() | st.integers(0, 500))


@given(st.lists(histories(), min_size=1, max_size=3))
def test_tallies_match_a_plain_count(users):
    found = tallied(users, 8)
    for (clicks, now), start, end in zip(users, found.offsets, found.offsets[1:], strict=False):
        expected, features = reference(clicks, now, 8), found.features[start:end]
        assert sorted(features) == sorted(expected)
        for feature, row in zip(features, found.counts[start:end], strict=True):
            np.testing.assert_allclose(row, expected[feature], rtol=1e-5, atol=1e-6)


def test_a_long_history_keeps_its_newest_features():
    found = tallied([([(ad, ad) for ad in range(5000)], None)], 5000)
    assert sorted(found.features) == list(range(5003 - crosses.MAX_FEATURES, 5003))


def test_neighbours_have_limited_room_and_users_do_not_spill_into_each_other():
    long, short = [(ad, ad) for ad in range(5000)], [(7, 0), (9, 1)]
    together, alone = tallied([(long, None), (short, None)], 5000), tallied([(short, None)], 5000)
    np.testing.assert_array_equal(together.counts[together.offsets[1] :], alone.counts)
    ads, each = 2000, 32  # every clicked ad has neighbours of its own
    neighbours = (np.arange(ads * each) % ads).astype(np.int32)
    links = links_of(ads)._replace(
        neighbour_offsets=np.arange(ads + 1) * each, neighbours=neighbours, neighbour_weights=np.ones(ads * each, "f4")
    )
    spans = (np.array([value]) for value in (0, 20, np.nan, -1.0, 0))
    found = tally(Histories(np.arange(30, 50, dtype=np.int32), np.zeros(20), *spans), links)
    only_near = found.counts[:, crosses.COUNT] == 0
    assert only_near.sum() == crosses.MAX_NEIGHBOURS
    np.testing.assert_allclose(found.counts[only_near, crosses.NEAR], 0.5 ** (np.arange(400) // each / 1.5), rtol=1e-6)


def test_absurd_times_give_finite_inputs():
    found = tallied([([(0, -1e300), (1, math.inf), (2, 1e300), (3, -math.inf)], math.inf)], 8)
    assert np.isfinite(np.log(found.counts + crosses.FLOORS)).all()
