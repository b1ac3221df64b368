"""A slice of an index is the index of those rows."""

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks.shards import index_bytes
from index.search import Queries, SearchIndex, build_index
from index.search.arrange import invert
from index.shards.slicing import Shard, write_search
from tests.workspaces import CPU

ADS, DIM, FEATURES, K = 36_000, 16, 400, 50


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Lists, three tiles, both forms of postings, and one vector far longer than the rest."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("whole")
    vectors = (random.normal(size=(60, DIM))[random.integers(60, size=ADS)] + random.normal(0, 0.2, (ADS, DIM))).astype(
        np.float32
    )
    vectors[0] *= 8
    matrix = scipy.sparse.csr_array(random.random((ADS, FEATURES), np.float32) < np.geomspace(0.3, 1e-5, FEATURES))
    order = build_index(folder, vectors, matrix, CPU).order
    weights = random.normal(0, 0.3, 8 * FEATURES).astype(np.float32)
    queries = Queries(vectors[1:9], np.arange(9) * FEATURES, np.tile(np.arange(FEATURES), 8), weights)
    return folder, matrix[order], queries


@pytest.mark.parametrize("size", [2, 3])
def test_slices_score_as_the_whole_in_their_share_of_its_memory(whole, tmp_path, device, size):
    folder, matrix, queries = whole
    index = SearchIndex.load(folder, device)
    scores = index.scores(queries).cpu()
    owners = np.array([Shard(0, size).owner(f"a{row}") for row in range(ADS)])
    proposed = []
    for rank in range(size):
        rows = np.flatnonzero(owners == rank)
        write_search(folder, tmp_path / str(rank), rows)
        part = SearchIndex.load(tmp_path / str(rank), device)
        stored = SearchIndex.load(tmp_path / str(rank), CPU).contents.postings  # a GPU reorders its own
        assert torch.equal(stored.words, invert(matrix[rows], CPU).words)
        assert torch.equal(part.scores(queries).cpu(), scores[:, rows])
        assert index_bytes(part.contents) <= 1.2 / size * index_bytes(index.contents)
        lists, vectors = part.contents.lists, part.contents.vectors
        offsets = vectors.decode(slice(len(rows)), vectors.unit) - lists.centroids[lists.owners(), :DIM]
        torch.testing.assert_close(offsets.norm(dim=1), lists.radii)
        hits = part.search(queries, K, plan="faiss")
        assert set(hits.plans) == {"faiss"}
        proposed.append(hits.scores.cpu())
    assert (torch.cat(proposed, 1) >= scores.topk(K).values[:, -1:]).sum() >= 0.98 * K * len(queries)
