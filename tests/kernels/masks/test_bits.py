import numpy as np
import pytest

from kernels.masks.bits import full_mask
from kernels.masks.filters import clear_rows
from tests.index.rules.cases import unpacked


@pytest.mark.parametrize("size", [1, 31, 32, 33, 255, 2049])
def test_rows_are_cleared_from_their_own_query_s_mask(device, size):
    random, masks = np.random.default_rng(size), full_mask(size, device).repeat(5, 1)
    assert unpacked(masks, size).all()
    queries, rows = random.integers(4, size=size), random.integers(-1, size, size)
    clear_rows(masks, queries, rows)
    expected = np.ones((5, size), bool)
    expected[queries[rows >= 0], rows[rows >= 0]] = False
    np.testing.assert_array_equal(unpacked(masks, size), expected)
