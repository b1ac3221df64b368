from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from index.engine.auction import NO_ADVERTISER, Candidates, choose
from index.query.batches import QueryBatch
from index.query.messages import Query

WIDTH = 40
options = st.fixed_dictionaries(
    {
        "k": st.integers(1, WIDTH + 5),
        "per_advertiser": st.none() | st.integers(1, 3) | st.just(10**30),
        "min_value": st.none() | st.sampled_from([0.0, 0.5, 1.0]),
    }
)


def plainly(values, advertisers, query):
    shown, chosen = Counter(), []
    worthy = [at for at, value in enumerate(values) if value >= (query.min_value or 0)]
    for at in sorted(worthy, key=lambda at: -values[at]):
        shown[advertisers[at]] += 1
        if advertisers[at] == NO_ADVERTISER or shown[advertisers[at]] <= (query.per_advertiser or WIDTH):
            chosen.append(at)
    return chosen[: query.k]


@settings(max_examples=200)
@given(st.lists(options, min_size=1, max_size=4), st.integers(0, 2**32))
def test_a_batch_of_auctions_agrees_with_sorting_each(asked, seed):
    random, shape = np.random.default_rng(seed), (len(asked), WIDTH)
    ctr = random.choice(np.float32([0, 0.25, 0.5, 0.7, np.nan]), shape)
    bids, advertisers = random.integers(0, 4, shape) * 1.0, random.integers(0, 5, shape).astype(np.uint64)
    counts, queries = random.integers(0, WIDTH + 1, len(asked)), [Query(route="recommend", **own) for own in asked]
    offsets, cells = choose(Candidates(counts, np.zeros(shape), ctr, ctr, bids, advertisers), QueryBatch(queries))
    for row, (query, count) in enumerate(zip(queries, counts, strict=True)):
        expected = plainly((ctr * bids)[row, :count], advertisers[row], query)
        assert (cells[offsets[row] : offsets[row + 1]] - row * WIDTH).tolist() == expected
