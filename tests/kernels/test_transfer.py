from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernels.transfer import to_device, to_host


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
