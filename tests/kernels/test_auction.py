from collections import Counter

import numpy as np
import pytest
import torch

from kernels.auction import NO_OWNER, Candidates, CapTable, OwnCaps, run_auctions


def plainly(bids, ctr, owners, terms, limits):
    """The position and the price of each ad that is shown."""
    count, k, floor, cap, capped, reserve, first_price = terms
    values, by_advertiser, by_campaign, shown = (bids * ctr)[: int(count)].tolist(), Counter(), Counter(), []
    ranked = sorted((at for at, value in enumerate(values) if value == value), key=lambda at: -values[at])
    for rank, at in enumerate(ranked):
        advertiser, campaign = owners[at]
        full = cap and advertiser != NO_OWNER and by_advertiser[advertiser] >= cap
        if (
            len(shown) == k
            or values[at] < floor
            or full
            or (capped and by_campaign[campaign] >= limits.get(campaign, k))
        ):
            continue
        by_advertiser[advertiser] += 1
        by_campaign[campaign] += 1
        below = (ranked[later] for later in range(rank + 1, len(ranked)))
        rival = next((other for other in below if advertiser == NO_OWNER or owners[other][0] != advertiser), None)
        matching = 0 if rival is None or not ctr[at] else values[rival] / float(ctr[at])
        shown.append((at, bids[at] if first_price else min(bids[at], max(reserve, matching))))
    return shown


def any_terms(random, width):
    counts, ks = [width, width + 3, random.integers(1, width + 1)], [1, 10, random.integers(1, width + 5)]
    options = (counts, ks, [-np.inf, 0, 0.5, 1], [0, 0, 1, 2, 300], [0, 1, 1], [0, 0.01, 2], [0, 0, 0, 1])
    return [random.choice(own) for own in options]


def any_limits(random, campaigns, least):
    keys = np.sort(random.choice(campaigns, random.integers(len(campaigns) + 1), replace=False))
    return dict(zip(keys.tolist(), random.integers(least, 4, len(keys)).tolist(), strict=True))


@pytest.mark.parametrize(("width", "count"), [(1, 9), (2, 9), (40, 150), (513, 19), (1000, 32), (2049, 9), (10_000, 6)])
@pytest.mark.parametrize(("owner_count", "capped"), [(3, True), (900, True), (20, False)])
def test_a_batch_of_auctions_agrees_with_sorting_each(device, width, count, owner_count, capped):
    random, shape = np.random.default_rng(width), (count, width)
    ctr, bids = random.choice(np.float32([0, 0.25, 0.5, 0.7, np.nan]), shape), random.integers(0, 40, shape) / 10
    owners = (random.integers(0, owner_count, (*shape, 2)) - 1) << 40
    found = random.choice([0, width // 2, width, width, width], count)
    places = np.where(np.arange(width) < found[:, None], random.integers(2**40, size=shape), -1)
    scores, terms = random.random(shape, np.float32), np.array([any_terms(random, width) for _ in range(count)], float)
    campaigns = np.setdiff1d((np.arange(owner_count) - 1) << 40, [NO_OWNER])[: None if capped else 0]
    common, left = any_limits(random, campaigns, 1), [any_limits(random, campaigns, 0) for _ in range(count)]
    table = CapTable(np.array([*common][::-1], int), np.array([*common.values()][::-1], int), device)
    pairs = np.array([pair for own in left for pair in own.items()], int).reshape(-1, 2).T.copy()
    own_caps = OwnCaps(np.cumsum([0, *map(len, left)]), *pairs) if capped else None
    candidates = Candidates(*(torch.from_numpy(own).to(device) for own in (places, scores, ctr, bids, owners)))
    winners = run_auctions(candidates, terms, table, own_caps).cpu().numpy()
    for q, size in enumerate(found):
        shown = plainly(bids[q, :size], ctr[q, :size], owners[q].tolist(), terms[q], common | left[q])
        chosen, prices = [at for at, _ in shown], [price for _, price in shown]
        expected = np.stack([*(own[q, chosen] for own in (places, ctr * bids, ctr, bids, scores)), prices], 1)
        np.testing.assert_array_equal(winners[q, : len(chosen)], expected)
        assert (winners[q, len(chosen) :, 0] == -1).all()
