import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import ndcg_score

from towers.retrieval.quality import judge


@pytest.mark.parametrize("ads", [7, 200])
def test_ndcg_is_scikit_learns(ads):
    random = np.random.default_rng(0)
    scores, wanted = random.random((300, ads), np.float32), random.random((300, ads)) < random.random((300, 1))
    wanted[:, 0] = True
    found = judge(lambda rows: scores[rows].copy(), scipy.sparse.csr_array(3 * wanted))
    assert found["ndcg_at_50"] == pytest.approx(ndcg_score(wanted, scores, k=50))
