import numpy as np
import pytest
import torch

from index.search import SearchIndex
from kernels.search.inverted_list import TILE
from kernels.search.threads import row_spans
from tests.index.search.brute_force import random_matrix, random_queries


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_the_number_of_threads_changes_no_bit(monkeypatch, threads):
    random, size = np.random.default_rng(0), 5 * TILE + 3
    vectors, matrix = random.standard_normal((size, 8), np.float32), random_matrix(random, size, 40_000)
    index, queries = (
        SearchIndex.from_arrays(vectors, matrix, torch.device("cpu")),
        random_queries(random, 5, 8, 4000, 400),
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = index.search(queries, 300, plan="exact")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    shared = index.search(queries, 300, plan="exact")
    assert len(row_spans(size, len(queries))) == min(threads, 6)
    assert torch.equal(alone.rows, shared.rows) and torch.equal(alone.scores, shared.scores)
