"""Whole models give what they give in float64: on the CPU, on a GPU, and as CUDA source run on the CPU."""

import copy
from functools import partial

import pytest
import torch

from kernels import dpiframe
from kernels.dpiframe import Options
from tests.kernels.dpiframe import published
from tests.kernels.dpiframe.checks import SLOTS, USER, assert_same, left_to_pytorch, move, one_user, reference, trained
from tests.kernels.dpiframe.emulator import emulate
from tests.kernels.dpiframe.random_models import RandomModel, random_inputs
from tests.kernels.dpiframe.random_sequences import RandomSequenceModel, sequence_inputs
from towers.ctr import DCN, DCNv2, DeepFM, WideDeep, example_inputs

RANKERS = {
    "dcn": partial(DCN, hidden=(64, 32)),
    "dcnv2": partial(DCNv2, hidden=(64, 32), cross_layers=2),
    "widedeep": partial(WideDeep, hidden=(64, 32), batch_norm=True),
    "deepfm": partial(DeepFM, hidden=(50,), dim=10, activation="gelu"),
    "mixture": partial(DCNv2, hidden=(37,), dim=5, cross_layers=1, experts=3, structure="stacked_parallel"),
}
PUBLISHED = [published.XDeepFM, published.AutoInt, published.PNN, published.FiBiNet, published.DLRM, published.DIN]


@pytest.mark.parametrize("shared", [(), USER], ids=["rows", "shared"])
@pytest.mark.parametrize("name", RANKERS)
def test_rankers_at_any_batch_size(name, shared, device):
    model = trained(RANKERS[name](SLOTS)).to(device)
    fast = dpiframe.compile(model, move(example_inputs(SLOTS, 4), device), shared=shared)
    assert not left_to_pytorch(fast.plan)
    for rows in (1000, 0, 1, 2, 9, 2049 if device.type == "cpu" else 20_000):
        given, whole = one_user(example_inputs(SLOTS, rows, seed=rows), len(shared))
        assert_same(fast(*move(given, device)), reference(model, whole))


@pytest.mark.parametrize("name", RANKERS)
@pytest.mark.parametrize("own_products", [True, False])
@pytest.mark.gpu
def test_half_is_close(name, own_products):
    device, options = torch.device("cuda"), Options(own_products=own_products)
    model, inputs = trained(RANKERS[name](SLOTS)).to(device), move(example_inputs(SLOTS, 300), device)
    assert_same(dpiframe.compile(model, inputs, "half", options=options)(*inputs), reference(model, inputs), 1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-6), ("half", 2e-3)])
@pytest.mark.gpu
def test_products_that_loop_over_a_large_batch(precision, tolerance):
    """The second batch is in the first one's bucket, and leaves out its last tiles. Half rounds one row by 1.6e-3."""
    device, model = torch.device("cuda"), trained(RANKERS["dcnv2"](SLOTS))
    inputs = example_inputs(SLOTS, 12_288)
    expected, inputs = reference(model, inputs), move(inputs, device)
    fast = dpiframe.compile(model.to(device), inputs, precision)
    for rows in (12_288, 8193, 2049):
        assert_same(fast(*(x[-rows:] for x in inputs)), expected[-rows:], tolerance)


@pytest.mark.parametrize(
    ("name", "precision", "shared", "target"),
    [("dcn", "half", USER, "cuda"), ("dcnv2", "float32", USER, "hopper"), ("mixture", "half", (), "hopper")],
)
def test_rankers_as_cuda_source(name, precision, shared, target):
    model = trained(RANKERS[name](SLOTS))
    given, whole = one_user(example_inputs(SLOTS, 19), len(shared))
    answer = emulate(model, given, precision, shared, target)(*given)
    assert_same(answer, reference(model, whole), 1e-3 if precision == "half" else 5e-6)


@pytest.mark.parametrize(
    "options",
    [
        Options(merge_lookups=False),
        Options(fuse=False),
        Options(order="depth", graphs=False),
        Options(own_products=False),
    ],
)
def test_switches_change_no_answer(options, device):
    model, inputs = trained(RANKERS["dcnv2"](SLOTS)).to(device), move(example_inputs(SLOTS, 50), device)
    assert_same(dpiframe.compile(model, inputs, options=options)(*inputs), reference(model, inputs))


@pytest.mark.parametrize("kind", PUBLISHED)
def test_published_models_compile_unchanged(kind, device):
    model = trained(kind()).to(device)
    fast = dpiframe.compile(model, (published.published_ids(2).to(device),))
    assert not left_to_pytorch(fast.plan)
    assert "lookup in" in fast.plan.launches[0].summary
    for rows in (1, 77):
        ids = published.published_ids(rows)
        assert_same(fast(ids.to(device)), reference(model, (ids,)))


def check_random_model(seed, compiler, device):
    model, shared = trained(RandomModel(seed)).to(device), ("user_ids",) if seed % 2 else ()
    before = copy.deepcopy(model.state_dict())
    fast = compiler(model, move(random_inputs(3), device), shared=shared)
    assert all(summary.startswith(("aten.sort", "aten.sin")) for summary in left_to_pytorch(fast.plan))
    for rows in (1, 11):
        given, whole = one_user(random_inputs(rows), len(shared))
        assert_same(fast(*move(given, device)), reference(model, whole))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed, device):
    check_random_model(seed, dpiframe.compile, device)


@pytest.mark.parametrize("seed", range(100, 104))
def test_random_graphs_as_cuda_source(seed):
    check_random_model(seed, emulate, torch.device("cpu"))


def check_random_sequence_model(seed, compiler, device, sizes):
    model, shared = trained(RandomSequenceModel(seed)).to(device), ("history",) if seed % 2 else ()
    fast = compiler(model, move(sequence_inputs(3), device), shared=shared)
    assert not left_to_pytorch(fast.plan)
    for rows in sizes:
        given, whole = one_user(sequence_inputs(rows), len(shared))
        assert_same(fast(*move(given, device)), reference(model, whole))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_over_sequences(seed, device):
    check_random_sequence_model(seed, dpiframe.compile, device, (1, 27))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6, 30))
def test_more_random_graphs_over_sequences(seed):
    check_random_sequence_model(seed, dpiframe.compile, torch.device("cuda"), (1, 600))


def test_a_random_graph_over_sequences_as_cuda_source():
    check_random_sequence_model(100, emulate, torch.device("cpu"), (2,))
