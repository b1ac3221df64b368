import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kernels.transfer import Change, fill, to_device, to_host, write_changes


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


@pytest.mark.parametrize("count", [0, 1, 700, None])
def test_changes_reach_their_items_and_no_others(device, count):
    random = np.random.default_rng(0)
    arrays = [
        random.integers(1_000, size=shape).astype(kind)
        for shape, kind in [((1, 99), "i4"), (500, "f4"), ((500, 1), "f8")]
    ]
    tensors, changes = [to_device(array.copy(), device) for array in arrays], []
    for array, tensor in zip(arrays, tensors, strict=True):
        places = None if count is None else random.integers(array.size, size=count)
        items = slice(None) if places is None else places
        array.reshape(-1)[items] = -random.random(array.size)[items] * 1e6
        changes.append(Change(tensor, places, array.reshape(-1)[items]))
    write_changes(changes)
    for array, own in zip(arrays, to_host(tensors), strict=True):
        np.testing.assert_array_equal(own, array, strict=True)
