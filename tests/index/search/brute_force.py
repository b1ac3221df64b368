"""Random indexes and queries, and the float64 answer that every plan is held to."""

import numpy as np
import scipy.sparse
import torch

from index.search import Queries


def random_matrix(random, size, columns, per_row=6):
    """Very uneven lists: the first column is in every row, and the last in none."""
    if columns < 2:
        return scipy.sparse.csr_array(np.ones((size, columns), np.float32))
    drawn = ((columns - 1) * random.random((size, per_row)) ** 4).astype(np.int64)
    drawn[:, 0] = 0
    rows = np.repeat(np.arange(size), per_row)
    matrix = scipy.sparse.csr_array((np.ones(drawn.size, np.float32), (rows, drawn.ravel())), shape=(size, columns))
    matrix.data[:] = 1
    return matrix


def random_queries(random, count, dim, columns, terms=20):
    features = [random.choice(columns, min(columns, random.integers(terms + 1)), replace=False) for _ in range(count)]
    offsets = np.cumsum([0, *map(len, features)])
    return Queries(
        random.standard_normal((count, dim), np.float32),
        offsets,
        np.concatenate([np.zeros(0, np.int64), *features]),
        random.standard_normal(offsets[-1], np.float32),
    )


def pack_mask(eligible, device):
    padded = np.pad(eligible, ((0, 0), (0, -eligible.shape[1] % 32)))
    return torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").copy().view(np.int32)).to(device)


def true_scores(vectors, matrix, queries, boost=None):
    """Scores in plain PyTorch and float64, and how far from them a reported score may be. Both [b, n]."""
    shape = (len(queries), matrix.shape[1])
    weights = scipy.sparse.csr_array((queries.weights.astype(float), queries.features, queries.offsets), shape=shape)
    weights = weights.copy()  # SciPy sorts indices in place
    users, ads = torch.tensor(queries.vectors).double(), torch.tensor(vectors).double()
    scores = (users @ ads.T).numpy() + (matrix @ weights.T).T.toarray()
    tolerance = 1e-3 * torch.outer(users.norm(dim=1), ads.norm(dim=1)).numpy() + 1e-5 * abs(weights).sum(1)[:, None]
    if boost is not None:
        term = np.outer(queries.boost_weights.astype(float), boost)
        scores, tolerance = scores + term, tolerance + 1e-6 * abs(term)
    return scores, tolerance + 2e-45


def check_hits(hits, k, scores, tolerance, eligible=None):
    """Assert all that holds on both plans. Returns the share of the rows that belong among the k best."""
    all_rows, all_scores = hits.rows.cpu().numpy(), hits.scores.cpu().numpy()
    assert all_rows.shape == all_scores.shape == (len(scores), k)
    assert len(hits.plans) == len(scores)
    allowed = np.broadcast_to(True if eligible is None else eligible, scores.shape)
    good = total = 0
    for q, (rows, reported) in enumerate(zip(all_rows, all_scores, strict=True)):
        count = min(k, allowed[q].sum())
        assert (rows[count:] == -1).all() and (reported[count:] == -np.inf).all()
        rows, reported = rows[:count], reported[:count]
        assert (rows >= 0).all() and allowed[q, rows].all() and len(np.unique(rows)) == count
        assert (abs(reported - scores[q, rows]) <= tolerance[q, rows]).all()
        assert (np.lexsort((rows, -reported)) == np.arange(count)).all()
        if count:
            kth = np.partition((scores[q] - tolerance[q])[allowed[q]], -count)[-count]
            belongs = (scores[q, rows] + tolerance[q, rows] >= kth).sum()
            if hits.plans[q] == "exact":
                left_out = np.delete(np.where(allowed[q], scores[q] - tolerance[q], -np.inf), rows)
                assert left_out.max(initial=-np.inf) <= reported[-1]
            good, total = good + belongs, total + count
    return good / total if total else 1.0
