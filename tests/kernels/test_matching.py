import numpy as np
import pytest
import torch

from kernels.matching import MOST_FEATURES, match_rows
from kernels.search.contents import Queries


def terms_of(weights, clicks):
    def offsets(rows):
        return np.cumsum([0, *map(len, rows)])

    features = np.array([feature for own in weights for feature in own], np.int64)
    values = np.array([value for own in weights for value in own.values()], np.float32)
    queries = Queries(np.ones((len(weights), 3), np.float32), offsets(weights), features, values)
    return queries, (offsets(clicks), np.concatenate(clicks))


@pytest.mark.parametrize(("users", "share", "numbers"), [(1, 1, 0), (5, 300, 2), (2, 5000, 0), (40, 1, 1)])
def test_each_ad_gets_its_own_user_s_weights(device, users, share, numbers):
    random = np.random.default_rng(users)
    sizes = [MOST_FEATURES, 0, *random.integers(500, size=users)][:users]
    # Multiples of a power of two, which a poor hash would pile up.
    weights = [{4096 * f: float(f % 7 - 2.5) for f in random.permutation(3000)[:size].tolist()} for size in sizes]
    clicks = [4096 * random.integers(3000, size=size) for size in sizes]
    ids = 4096 * random.integers(3000, size=(users * share, 7), dtype=np.int32) + 1
    ids[random.random(ids.shape) < 0.2] = 0
    own = random.random((len(ids), numbers), np.float32)
    ads = torch.from_numpy(ids).to(device), torch.from_numpy(own).to(device)
    found = match_rows(*terms_of(weights, clicks), ads, range(2, 6)).cpu().tolist()
    for row, features in enumerate((ids[:, 2:6] - 1).tolist()):
        user = row // share
        hits = [weights[user].get(feature, 0) for feature in features]
        assert found[row] == [*own[row], *hits, features[0] in clicks[user]]


@pytest.mark.gpu
def test_more_features_than_the_table_holds_are_refused():
    device = torch.device("cuda", 0)
    terms = terms_of([dict.fromkeys(range(MOST_FEATURES + 1), 1.0)], [np.zeros(0, np.int64)])
    ads = torch.ones(1, 1, dtype=torch.int32, device=device), torch.ones(1, 0, device=device)
    with pytest.raises(ValueError, match="too many features"):
        match_rows(*terms, ads, range(1))
