"""Merging one index's rows into other hits is a stable sort of both."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
import torch

from index.search import Hits, Queries, SearchIndex
from kernels.search.small import MOST_ROWS, SmallIndex, SmallRows
from tests.index.search.brute_force import pack_mask, random_matrix, random_queries

FIRST_ROW = 2**33


@pytest.fixture(params=["large", "small"])
def index_of(request, device):
    def make(vectors, matrix):
        if request.param == "large":
            return SearchIndex.from_arrays(vectors, matrix, device)
        kept = slice(MOST_ROWS)
        return SmallIndex(SmallRows.of(vectors[kept], matrix[kept]), device)

    return make


def check_merge(index, device, queries, earlier_scores, eligible):
    earlier_scores = -np.sort(-np.float32(earlier_scores))
    earlier_rows = np.where(earlier_scores > -np.inf, np.arange(earlier_scores.shape[1]), -1)
    earlier = Hits(*(torch.from_numpy(array).to(device) for array in (earlier_rows, earlier_scores)))
    merged = index.merge_into(earlier, FIRST_ROW, queries, pack_mask(eligible, device))

    scores = np.hstack([earlier_scores, np.where(eligible, index.scores(queries).cpu().numpy(), -np.inf)])
    rows = np.hstack([earlier_rows, np.where(eligible, FIRST_ROW + np.arange(eligible.shape[1]), -1)])
    best = np.argsort(-scores, kind="stable")[:, : earlier_rows.shape[1]]
    np.testing.assert_array_equal(merged.rows.cpu(), np.take_along_axis(rows, best, 1))
    np.testing.assert_array_equal(merged.scores.cpu(), np.take_along_axis(scores, best, 1))


@pytest.mark.parametrize(("size", "k"), [(0, 3), (1, 1), (2, 300), (300, 5), (2000, 1000), (40_000, 10_000)])
@pytest.mark.parametrize("dim", [0, 12])
def test_earlier_hits_that_are_better_worse_tied_or_few(device, index_of, size, k, dim):
    random, count = np.random.default_rng(size), 35
    index = index_of(random.standard_normal((size, dim), "f"), random_matrix(random, size, 9))
    queries = random_queries(random, count, dim, 9)
    own = np.hstack([index.scores(queries).cpu().numpy(), np.zeros((count, 1), "f")])
    size = own.shape[1] - 1
    earlier = np.take_along_axis(own, random.integers(size + 1, size=(count, k)), 1)
    earlier += random.choice([0, 0, -100, 2, 100], (count, 1))
    earlier[np.arange(k) >= random.choice([0, k // 2, k, k, k], (count, 1))] = -np.inf
    check_merge(
        index, device, queries, earlier, random.random((count, size)) < random.choice([0, 0.3, 1, 1], (count, 1))
    )


@pytest.mark.parametrize("scale", [1e-41, 1e-20, 1e30])
@pytest.mark.parametrize("earlier_scale", [-1e38, -1e-40, 0, 1e-42, 1e38])
def test_scores_of_any_size(device, index_of, scale, earlier_scale):
    index = index_of(np.float32([[3], [-1], [-80], [1]]), scipy.sparse.csr_array((4, 0)))
    queries = Queries(np.float32([[scale]]), np.zeros(2, int), np.zeros(0, int), np.zeros(0))
    check_merge(index, device, queries, [np.array([1, 1.5, 2, 3]) * earlier_scale], np.ones((1, 4), bool))


def test_the_boost_counts_and_the_plans_are_kept(device):
    index = SearchIndex.from_arrays(np.float32([[1], [2]]), scipy.sparse.csr_array((2, 0)), device)
    queries = Queries(np.float32([[1]]), np.zeros(2, int), np.zeros(0, int), np.zeros(0), np.float32([10]))
    earlier = Hits(*(torch.tensor(values, device=device) for values in ([[7, 8]], [[20.0, 5.0]], [2])))
    merged = index.merge_into(earlier, 100, queries, boost=torch.tensor([1.0, 0.0], device=device))
    assert (merged.rows.tolist(), merged.scores.tolist(), merged.plans) == ([[7, 100]], [[20, 11]], ["faiss"])
    with pytest.raises(ValueError, match=r"the earlier scores must be torch\.float32"):
        index.merge_into(dataclasses.replace(earlier, scores=earlier.scores.double()), 100, queries)
