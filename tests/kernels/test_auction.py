from collections import Counter

import numpy as np
import pytest
import torch

from index.query.messages import Query
from kernels.auction import NO_ADVERTISER, Candidates, run_auctions


def plainly(values, advertisers, query):
    shown, chosen = Counter(), []
    worthy = [at for at, value in enumerate(values) if value >= (query.min_value or 0)]
    for at in sorted(worthy, key=lambda at: -values[at]):
        shown[advertisers[at]] += 1
        if advertisers[at] == NO_ADVERTISER or shown[advertisers[at]] <= (query.per_advertiser or len(values)):
            chosen.append(at)
    return chosen[: query.k]


def any_query(random, width):
    return Query(
        route="recommend",
        candidates=int(random.choice([width, width + 3, random.integers(1, width + 1)])),
        k=int(random.choice([1, 10, random.integers(1, width + 5)])),
        per_advertiser=random.choice([None, 1, 2, 3, 10**30]),
        min_value=random.choice([None, 0.0, 0.5, 1.0]),
    )


@pytest.mark.parametrize(("width", "count"), [(1, 9), (2, 9), (40, 150), (513, 9), (1000, 32), (2049, 5), (10_000, 4)])
@pytest.mark.parametrize("advertiser_count", [3, 900])
def test_a_batch_of_auctions_agrees_with_sorting_each(device, width, count, advertiser_count):
    random, shape = np.random.default_rng(width), (count, width)
    ctr, bids = random.choice(np.float32([0, 0.25, 0.5, 0.7, np.nan]), shape), random.integers(0, 40, shape) / 10
    advertisers = (random.integers(0, advertiser_count, shape) - 1) << 40
    found = random.choice([0, width // 2, width, width, width], count)
    places = np.where(np.arange(width) < found[:, None], random.integers(2**40, size=shape), -1)
    scores, queries = random.random(shape, np.float32), [any_query(random, width) for _ in range(count)]
    candidates = Candidates(*(torch.from_numpy(own).to(device) for own in (places, scores, ctr, bids, advertisers)))
    winners = run_auctions(candidates, np.array([query.auction_terms for query in queries], float)).cpu().numpy()
    for q, query in enumerate(queries):
        chosen = plainly((ctr * bids)[q, : min(found[q], query.candidates)], advertisers[q], query)
        expected = np.stack([own[q, chosen] for own in (places, ctr * bids, ctr, bids, scores)], 1)
        np.testing.assert_array_equal(winners[q, : len(chosen)], expected)
        assert (winners[q, len(chosen) :, 0] == -1).all()
