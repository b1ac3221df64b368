import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kernels.transfer import fill, to_device, to_host


def round_trip(seed, device, longest):
    random = np.random.default_rng(seed)
    shapes = [(3,), (0, 4), (2, int(random.integers(longest))), *[(5,)] * 40]
    arrays = [random.integers(-(2**31), 2**31, shape).astype(random.choice(["i4", "i8", "f4"])) for shape in shapes]
    tensors = [to_device(array, device) for array in arrays]
    return [*arrays, arrays[2].T], to_host([*tensors, tensors[2].T])


@pytest.mark.parametrize("longest", [1000, 1_000_000])
def test_arrays_come_back_as_they_went_and_stay_so(device, longest):
    with ThreadPoolExecutor(3) as threads:
        trips = list(threads.map(lambda seed: round_trip(seed, device, longest), range(6)))
    for sent, returned in trips:
        for array, own in zip(sent, returned, strict=True):
            np.testing.assert_array_equal(own, array, strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (7,), (1_500_001, 2)])
def test_a_tensor_is_filled_piece_by_piece(device, shape):
    array = np.random.default_rng(0).random(shape, np.float32)
    tensor = fill(torch.empty(shape, device=device), io.BytesIO(array.tobytes()).readinto)
    np.testing.assert_array_equal(tensor.cpu(), array)
