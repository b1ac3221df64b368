"""Queries that stay on a GPU, and the small index, against float64."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
import torch

from index.search import SearchIndex, build_index
from kernels.search.small import MOST_COLUMNS, MOST_ROWS, SmallIndex, SmallRows
from kernels.search.subset import Subset
from tests.index.search.brute_force import check_hits, pack_mask, random_matrix, random_queries, true_scores


def as_made(queries, device):
    """As the device's user tower leaves them."""
    return queries.on_gpu(device) if device.type == "cuda" else queries


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dim"), [(3_000, 5), (40_000, 70)])
def test_they_find_what_the_host_s_find(tmp_path, size, dim):
    random, device = np.random.default_rng(dim), torch.device("cuda", 0)
    vectors, matrix = random.standard_normal((size, dim), np.float32), random_matrix(random, size, 3_000)
    order = build_index(tmp_path, vectors, matrix, device).order
    index, boost = SearchIndex.load(tmp_path, device), random.standard_normal(size, np.float32)
    for count, scale in ((1, 1), (3, 1e-12), (32, 1e12), (150, 1), (2, 0)):
        queries = random_queries(random, count, dim, 3_000, 2_000)
        weights = random.random(count, np.float32) * np.float32(scale)
        queries = dataclasses.replace(queries, vectors=queries.vectors * np.float32(scale), boost_weights=weights)
        eligible = random.random((count, size)) < 0.3
        options = {"mask": pack_mask(eligible, device), "boost": torch.from_numpy(boost).to(device)}
        for plan in ("exact", "faiss"):
            ours, theirs = (index.search(own, 100, plan=plan, **options) for own in (queries.on_gpu(device), queries))
            check_hits(ours, 100, *true_scores(vectors[order], matrix[order], queries, boost), eligible)
            assert torch.equal(ours.rows, theirs.rows) and ours.plans == theirs.plans
            torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("size", "columns"), [(1, 1), (70, 300), (MOST_ROWS, MOST_COLUMNS)])
@pytest.mark.parametrize("small", [True, False])
def test_an_index_of_some_features_merges_its_best_rows(device, size, columns, small):
    random, dim, k = np.random.default_rng(size), 9, 50
    vectors, matrix = random.standard_normal((size, dim), np.float32), random_matrix(random, size, columns)
    used, boost = np.sort(random.choice(3 * columns, columns, replace=False)), random.random(size, np.float32)
    whole = scipy.sparse.csr_array((matrix.data, used[matrix.indices], matrix.indptr), (size, 3 * columns))
    index = (
        SmallIndex(SmallRows.of(vectors, matrix), device) if small else SearchIndex.from_arrays(vectors, matrix, device)
    )
    nothing = SearchIndex.from_arrays(vectors[:0], whole[:0], device)
    for count, masks in ((1, 1), (5, 1), (40, 40)):
        queries = random_queries(random, count, dim, 3 * columns, 2_000)
        queries = dataclasses.replace(queries, boost_weights=random.random(count, np.float32))
        made, eligible = as_made(queries, device), random.random((masks, size)) < 0.7
        scope = (pack_mask(eligible, device), torch.from_numpy(boost).to(device))
        hits = index.merge_into(nothing.search(made, k, plan="exact"), 0, Subset(used, device).select(made), *scope)
        assert check_hits(hits, k, *true_scores(vectors, whole, queries, boost), eligible) == 1
