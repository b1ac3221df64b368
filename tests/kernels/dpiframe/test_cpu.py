"""What only a CPU does: its own products, and blocks of rows among threads."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from kernels import dpiframe
from kernels.dpiframe import run_cpu
from tests.kernels.dpiframe.checks import Function, assert_same, left_to_pytorch, reference


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_products_of_awkward_sizes(capability, monkeypatch):
    run_cpu._library_lanes()  # which must see the real processor
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise([13, 641, 64, 1301, 17, 65])))
    x = torch.randn(200, 13)
    fast, expected = dpiframe.compile(model, (x,)), reference(model, (x,))
    for rows in (1, 5, 6, 7, 97, 200):
        assert_same(fast(x[:rows]), expected[:rows])


@pytest.mark.parametrize("openmp", [True, False])
def test_a_row_has_one_answer_whatever_the_batch_and_the_threads(openmp, monkeypatch):
    layers = {"first": nn.Linear(24, 96), "second": nn.Linear(48, 40)}
    model = Function(lambda m, x: m.second(m.first(x).sort(1).values.view(-1, 2, 48)).tanh(), **layers)
    x = torch.randn(700, 24)
    fast = dpiframe.compile(model, (x,))
    assert len(left_to_pytorch(fast.plan)) == 1
    alone = torch.cat([fast(row[None]) for row in x])
    assert_same(alone, reference(model, (x,)))
    monkeypatch.setattr(run_cpu, "_THREAD_NUMBERS", 1)
    if not openmp:
        monkeypatch.setattr(run_cpu, "_torch_symbol", lambda name: None)
    for threads in (1, 2, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(fast(x.roll(threads, 0)), alone.roll(threads, 0))
