from unittest import mock

import pytest
import torch

from kernels import scratch as module
from kernels.scratch import one_batch, scratch


def batch(device, size):
    with one_batch(device):
        return [scratch((size,), torch.int32, device).fill_(number) for number in range(3)]


@pytest.mark.gpu
def test_a_batch_reuses_the_last_one_s_memory_and_goes_on_without_more(monkeypatch):
    device = torch.device("cuda", 0)
    monkeypatch.setattr(module, "_THREAD", type(module._THREAD)())
    batch(device, 1_000)
    first, second = batch(device, 1_000), batch(device, 1_000)
    assert [own.data_ptr() for own in first] == [own.data_ptr() for own in second]
    with mock.patch.object(module, "_Block", side_effect=torch.OutOfMemoryError):
        for size in (1_000, 10_000, 10_000):
            assert [own.unique().tolist() for own in batch(device, size)] == [[0], [1], [2]]
