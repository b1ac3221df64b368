import numpy as np
import pytest
import torch

from kernels.masks.bits import pack
from kernels.masks.sampling import sample_rows


def sampled(flags, wanted, random, device):
    masks, totals = sample_rows(torch.from_numpy(np.stack([*map(pack, flags)])).to(device), wanted, random)
    assert totals.tolist() == flags.sum(1).tolist()
    return np.unpackbits(masks.cpu().numpy().view(np.uint8), 1, bitorder="little")[:, : flags.shape[1]].astype(bool)


@pytest.mark.parametrize("size", [1, 32, 33, 1000, 70_001])
def test_a_sample_has_as_many_of_the_masks_rows_as_were_wanted(device, size):
    random = np.random.default_rng(size)
    flags = random.random((40, size)) < random.choice([0, 0.001, 0.3, 1], (40, 1))
    wanted = random.choice([0, 1, 16, 500], 40)
    kept = sampled(flags, wanted, random, device)
    assert not (kept & ~flags).any()
    assert kept.sum(1).tolist() == np.minimum(wanted, flags.sum(1)).tolist()


def test_all_rows_are_equally_likely_however_they_lie(device):
    flags = np.zeros((4000, 300), bool)
    flags[:, [*range(64), 95, 200, 299]] = True
    shares = sampled(flags, np.full(4000, 16), np.random.default_rng(0), device).mean(0)
    np.testing.assert_allclose(shares, flags[0] * 16 / 67, atol=0.03)
