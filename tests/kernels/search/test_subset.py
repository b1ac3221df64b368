import numpy as np
import pytest

from kernels.device import CPU
from kernels.search.subset import Subset


@pytest.mark.parametrize("size", [0, 1, 2, 255, 256, 5000])
@pytest.mark.parametrize("stride", [1, 7, 1 << 16])
def test_a_subset_finds_what_a_dict_does(size, stride):
    random = np.random.default_rng(size)
    columns = np.sort(random.permutation(3 * size)[:size]) * stride
    wanted = np.r_[np.arange(3 * size + 2) * stride, random.integers(2**31, size=100)]
    positions = {column: position for position, column in enumerate(columns.tolist())}
    subset = Subset(columns, CPU)
    assert len(subset) == size
    assert subset.find(wanted).tolist() == [positions.get(column, -1) for column in wanted.tolist()]
