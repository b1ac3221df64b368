import numpy as np
import pytest
import torch

from kernels.cuda import Kernel

ADD = 'extern "C" __global__ void add(int* values, int step) { values[threadIdx.x] += step; }'


@pytest.mark.gpu
def test_a_kernel_runs_on_pytorchs_current_stream():
    """A launch on any other stream would run at once, and not be captured. CuPy's older way to do this warns."""
    device, graph = torch.device("cuda", 0), torch.cuda.CUDAGraph()
    add, values = Kernel(ADD, "add", device), torch.zeros(8, dtype=torch.int32, device=device)
    add((1,), (8,), values, np.int32(1))
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        add((1,), (8,), values, np.int32(10))
    assert values.tolist() == [1] * 8
    graph.replay()
    graph.replay()
    assert values.tolist() == [21] * 8
