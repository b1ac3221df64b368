import numpy as np
import pytest
import torch

from kernels.search.contents import Hits
from kernels.search.merge import merge_hits


def random_hits(random, count, device):
    """Three queries' hits, with ties, and with none, some and all of them padding."""
    scores = -np.sort(-np.float32(random.integers(-5, 5, (3, count))))
    scores[1, random.integers(count) :] = scores[2] = -np.inf
    rows = np.where(scores > -np.inf, random.integers(0, 1000, scores.shape), -1)
    return Hits(torch.from_numpy(rows).to(device), torch.from_numpy(scores).to(device))


@pytest.mark.parametrize(("count", "later_count", "k"), [(1, 1, 1), (5, 2, 100), (2, 300, 300), (1000, 1000, 1000)])
def test_merging_is_a_stable_sort_of_both(device, count, later_count, k):
    random = np.random.default_rng(k)
    hits, later = random_hits(random, count, device), random_hits(random, later_count, device)
    merged = merge_hits(hits, later, 5000, k)
    scores, order = torch.cat([hits.scores, later.scores], 1).sort(dim=1, descending=True, stable=True)
    rows = torch.cat([hits.rows, torch.where(later.rows < 0, -1, later.rows + 5000)], 1).gather(1, order)
    assert torch.equal(merged.scores, scores[:, :k]) and torch.equal(merged.rows, rows[:, :k])
