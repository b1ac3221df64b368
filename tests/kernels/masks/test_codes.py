import numpy as np
import pytest
import torch

from kernels.masks import CodeColumn, full_mask, pack_mask
from tests.index.rules.cases import unpacked

SIZES = [0, 1, 31, 32, 33, 255, 257, 2049]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("lists", [False, True])
def test_codes_match_as_numpy_matches_them(device, size, lists):
    random = np.random.default_rng(size)
    rows = np.repeat(np.arange(size, dtype=np.int32), random.integers(0, 4, size) if lists else 1)
    codes = random.integers(0 if lists else -1, 40, len(rows), np.int32)
    column = CodeColumn.from_arrays(size, codes, rows if lists else None, device)
    for low, end in [(0, 40), (0, 1), (7, 9), (39, 99), (5, 5), (9, 3)]:
        wanted = np.isin(np.arange(size), rows[(low <= codes) & (codes < end)])
        assert np.array_equal(unpacked(column.between(low, end), size)[0], wanted)
    for listed in [[], [0], [39], [3, 3], [30, 4, 12], [8, 15, 16], list(range(0, 99, 2))]:
        wanted = np.isin(np.arange(size), rows[np.isin(codes, listed)])
        assert np.array_equal(unpacked(column.among(np.array(listed, np.int64)), size)[0], wanted)


@pytest.mark.parametrize("size", SIZES)
def test_packed_and_full_masks_leave_spare_bits_clear(device, size):
    flags = np.random.default_rng(size).random(size) < 0.5
    assert np.array_equal(unpacked(pack_mask(torch.from_numpy(flags).to(device)), size)[0], flags)
    assert unpacked(full_mask(size, device), size).sum() == size
