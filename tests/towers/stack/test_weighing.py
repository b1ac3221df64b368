import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch

from towers.stack.weighing import Choices, Prior, solve


@pytest.mark.parametrize(("count", "options"), [(0, 2), (3, 2), (700, 2), (600, 9)])
def test_newton_finds_what_a_float64_optimiser_finds(count, options):
    random = np.random.default_rng(count)
    terms, offsets = random.normal(size=(count, options, 4)) * [1, 1, 5, 0], random.normal(size=(count, options))
    terms[:, 0] += [1, -0.5, 20, 0]
    counts, means, spreads = random.integers(1, 4, count), np.array([1.0, 0, -2, 0.5]), np.array([0.4, 0.1, 10, 1])

    def cost(weights):
        misfit = -scipy.special.log_softmax(terms @ weights + offsets, axis=1)[:, 0] @ counts
        return misfit + (((weights - means) / spreads) ** 2).sum() / 2

    tensors = [torch.tensor(array, dtype=torch.float32) for array in (terms, offsets, counts, means, spreads)]
    found = solve(Choices(*tensors[:3]), Prior(*tensors[3:])).double().numpy()
    assert cost(found) < scipy.optimize.minimize(cost, means).fun + 0.02
