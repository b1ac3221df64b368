"""How well scores put users' later clicks among their first fifty ads."""

from collections.abc import Callable

import numpy as np
import scipy.sparse
import torch

from kernels.search.contents import Queries

TOP = 50
_SCORES_AT_ONCE = 1 << 24
_MOST_SCORES = 1 << 30

Scorer = Callable[[slice], np.ndarray]
"""Gives a fresh float32 array, users x ads, for a range of the users."""


def most_users(ads: int) -> int:
    """How many users can be judged, against every ad, in seconds."""
    return int(np.clip(_MOST_SCORES // ads, 200, 20_000))


def incidence(users: np.ndarray, ads: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """How often each user met each ad. A pair with a negative number is left out."""
    kept = (users >= 0) & (ads >= 0)
    return scipy.sparse.csr_array((np.ones(kept.sum(), np.float32), (users[kept], ads[kept])), shape=shape)


def full_scores(queries: Queries, vectors: np.ndarray, matrix: scipy.sparse.csr_array) -> np.ndarray:
    """Users x ads: the inner product plus HitMatch."""
    present, columns = np.unique(queries.features, return_inverse=True)
    weights = np.zeros((len(present), len(queries.vectors)), np.float32)
    weights[columns, np.arange(len(queries.vectors)).repeat(np.diff(queries.offsets))] = queries.weights
    return queries.vectors @ vectors.T + (matrix[:, present] @ weights).T


def judge(
    scorer: Scorer, wanted: scipy.sparse.csr_array, barred: scipy.sparse.csr_array | None = None
) -> dict[str, float]:
    """Recall and NDCG, averaged over the rows of `wanted`, none of which may be empty. `barred` ads are not offered."""
    (users, ads), recalls, gains = wanted.shape, [], []
    discounts, step = 1 / np.log2(np.arange(min(TOP, ads)) + 2), int(np.clip(_SCORES_AT_ONCE // ads, 1, 256))
    for first in range(0, users, step):
        rows = slice(first, min(first + step, users))
        scores, targets = scorer(rows), wanted[rows].astype(bool)
        if barred is not None:
            scores[barred[rows].nonzero()] = -np.inf
        best = torch.from_numpy(scores).topk(len(discounts)).indices.numpy()
        hits, counts = np.take_along_axis(targets.toarray(), best, axis=1), np.diff(targets.indptr)
        recalls.append(hits.sum(axis=1) / counts)
        gains.append(hits @ discounts / discounts.cumsum()[counts.clip(max=len(discounts)) - 1])
    return {
        f"{name}_at_{TOP}": float(np.concatenate(values).mean()) if users else np.nan
        for name, values in (("recall", recalls), ("ndcg", gains))
    }
