import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from index.engine.auction import Ranked
from index.engine.listing import RECOMMENDED, RETRIEVED, Listing
from index.engine.pipeline import answer_json
from towers.names import pack_texts

finite = st.floats(allow_nan=False, allow_infinity=False)
ads = st.tuples(
    st.text() | st.text('"\\\n\x1f,]', max_size=3),
    st.tuples(finite, finite, finite, finite),
    st.dictionaries(st.text(max_size=2), st.text(max_size=2) | st.integers() | st.just(10**30), max_size=2),
)


@given(st.lists(ads, max_size=4), st.sampled_from([RETRIEVED, RECOMMENDED]), st.booleans())
def test_a_listing_is_the_json_of_its_records(ads, names, with_fields):
    figures = np.array([own[: len(names)] for _, own, _ in ads]).reshape(-1, len(names))
    listing = Listing(pack_texts(ad[0] for ad in ads), names, figures, [ad[2] for ad in ads] if with_fields else None)
    assert json.loads(answer_json({"ads": listing}))["ads"] == [
        {"id": text, **dict(zip(names, own, strict=False)), **({"fields": fields} if with_fields else {})}
        for text, own, fields in ads
    ]


@given(st.integers(0, 300), st.none() | st.integers(1, 150), st.sampled_from([None, 0.0, 0.5, 9.0]))
def test_candidates_come_by_falling_value_with_ties_in_order(count, first, least):
    random = np.random.default_rng(count)
    ctr, bids = np.float32(random.integers(0, 5, count) / 4), random.integers(0, 4, count) / 1.0
    expected = sorted(range(count), key=lambda at: -bids[at] * ctr[at])
    expected = [at for at in expected if least is None or bids[at] * ctr[at] >= least][:first]
    assert Ranked(np.arange(count), np.zeros(count), ctr, bids).by_value(first, least).tolist() == expected
