"""Attention, products within a row, and compressed interactions, at sizes that fill no tile."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from kernels import dpiframe
from tests.kernels.dpiframe.checks import Function, assert_same, left_to_pytorch, move, one_user, reference, trained
from tests.kernels.dpiframe.emulator import emulate, gpu_plan

CLICKS, WIDTH = 19, 16


def inputs(rows):
    """Id 0 pads. The first click is always there."""
    history = torch.randint(5, (rows, CLICKS))
    history[:, 0] = 1
    return history, torch.randn(rows, CLICKS, WIDTH)


def model_of(function):
    layers = {
        "table": nn.Embedding(5, WIDTH),
        "project": nn.Linear(WIDTH, 3 * WIDTH),
        "odd": nn.Linear(WIDTH, 13),
        "other": nn.Linear(WIDTH, 9, bias=False),
        "heads": nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        "block": nn.TransformerEncoderLayer(WIDTH, 4, 24, batch_first=True),
        "unit": nn.Sequential(nn.Linear(4 * WIDTH, 36), nn.Sigmoid(), nn.Linear(36, 1)),
        "distance": nn.Parameter(torch.randn(2, CLICKS, CLICKS)),
        "maps": nn.ModuleList([nn.Conv1d(CLICKS * 5, 37, 1), nn.Conv1d(37 * 5, 7, 1, bias=False)]),
    }
    return trained(Function(function, **layers))


def split(m, x, heads=2):
    return m.project(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)


def written_out(m, ids, x):
    q, k, v = split(m, x)
    scores = q @ k.mT / 2 + m.distance
    return scores.masked_fill((ids == 0)[:, None, None], -1e9).softmax(-1) @ v


def by_einsum(m, ids, x):
    scores = torch.where((ids > 0)[:, None], torch.einsum("bid,bjd->bij", m.odd(x), x[..., 3:]), -torch.inf)
    return torch.einsum("bij,bjd->bid", (scores * 0.7).softmax(2), x[..., :5])


def between_clicks(m, ids, x):
    present = (ids > 0)[:, None]
    return functional.scaled_dot_product_attention(*split(m, x), present[..., None] & present[:, :, None])


def heads_along_the_batch(m, ids, x):
    q, k, v = (torch.cat(part.split(8, 2)) for part in m.project(x).chunk(3, 2))
    return torch.cat((torch.bmm(q, k.mT).softmax(2) @ v).chunk(2), 2)


def from_the_ad(m, ids, x):
    """As in DIN."""
    clicks, ad = m.table(ids), x[:, :1].expand_as(x)
    scores = m.unit(torch.cat([ad, clicks, ad - clicks, ad * clicks], 2)).mT
    return scores.masked_fill(ids[:, None] == 0, -1e9).softmax(2) @ clicks


def to_the_clicks(m, ids, x):
    _, k, v = split(m, m.table(ids))
    return functional.scaled_dot_product_attention(split(m, x)[0], k, v, (ids > 0)[:, None, None])


def interactions(m, ids, x):
    fields, hidden = x[:, :5, :10], m.table(ids)[..., :10]
    hidden = m.maps[0](torch.einsum("bhd,bmd->bhmd", hidden, fields).flatten(1, 2)).relu()
    return hidden.sum(2), m.maps[1]((fields[:, :, None] * hidden[:, None]).flatten(1, 2))


attend = functional.scaled_dot_product_attention
# Each with the operator that its plan must have.
CASES = {
    "written out": ("attention", written_out),
    "by einsum": ("attention", by_einsum),
    "heads along the batch": ("attention", heads_along_the_batch),
    "causal": ("attention", lambda m, ids, x: attend(*split(m, x, 4), is_causal=True)),
    "some queries see no key": ("attention", between_clicks),
    "more keys than registers hold": (
        "attention",
        lambda m, ids, x: attend(x[:, None, :9, :4], *[x.view(-1, 1, 76, 4)] * 2, scale=2),
    ),
    "PyTorch's layer": ("attention", lambda m, ids, x: m.heads(x, m.table(ids), x, key_padding_mask=ids == 0)),
    "PyTorch's block": ("attention", lambda m, ids, x: m.block(x, src_key_padding_mask=ids == 0)),
    "softmax over the queries": ("matmul x2", lambda m, ids, x: (x @ x.mT / 4).softmax(1) @ x),
    "no softmax": ("matmul x2", lambda m, ids, x: functional.silu(x @ m.table(ids).mT) @ x[..., :11] / 8),
    "one query": ("sum", lambda m, ids, x: attend(x[:, None, :1], *[m.table(ids)[:, None]] * 2)),
    "from the ad": ("matmul", from_the_ad),
    "layers on one operand": ("matmul", lambda m, ids, x: (m.odd(x).relu(), m.other(x).relu(), m.project(x))),
    "compressed interactions": ("37 x 5 -> 7", interactions),
}


def check(function, device, compiler=dpiframe.compile, shared=(), sizes=(1, 29), tolerance=5e-6, **settings):
    model = model_of(function).to(device)
    fast = compiler(model, move(inputs(2), device), shared=shared, **settings)
    assert not left_to_pytorch(fast.plan)
    for rows in sizes:
        given, whole = one_user(inputs(rows), len(shared))
        assert_same(fast(*move(given, device)), reference(model, whole), tolerance)
    return str(fast.plan)


def everything(*given):
    return [function(*given) for _, function in CASES.values()]


@pytest.mark.parametrize("name", CASES)
def test_each_form_compiles_whole(name, device):
    operator, function = CASES[name]
    assert operator in check(function, device)


@pytest.mark.parametrize("function", [from_the_ad, to_the_clicks])
def test_a_shared_history_is_multiplied_once(function, device):
    plan = check(function, device, shared=("inputs[0]",))
    assert any("once:" in line and "matmul" in line for line in plan.splitlines())


def test_as_cuda_source():
    names = ["written out", "some queries see no key", "more keys than registers hold", "layers on one operand"]
    functions = [CASES[name][1] for name in (*names, "compressed interactions")]
    check(lambda *given: [function(*given) for function in functions], torch.device("cpu"), emulate, sizes=(3,))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-6), ("half", 5e-3)])
def test_all_forms_in_large_batches(precision, tolerance):
    check(everything, torch.device("cuda"), sizes=(300, 2100), tolerance=tolerance, precision=precision)


@pytest.mark.parametrize("name", ["written out", "PyTorch's block", "compressed interactions"])
@pytest.mark.parametrize("precision", ["float32", "half"])
def test_a_nan_stays_in_its_row(name, precision, device):
    if (precision, device.type) == ("half", "cpu"):
        pytest.skip("a CPU has one precision")
    ids, x = move(inputs(5), device)
    fast = dpiframe.compile(model_of(CASES[name][1]).to(device), (ids, x), precision)
    x[3, 0, 7] = torch.nan
    answer = fast(ids, x)
    answer = answer[0] if isinstance(answer, tuple) else answer
    assert answer.flatten(1).isnan().any(1).tolist() == [False, False, False, True, False]


def test_interactions_outside_the_range_of_half(device):
    """Fields from 1e-9 to 1e9, each weighted so that all matter, in rows from 1e-6 to 1e6."""
    fields, rows = torch.logspace(-9, 9, 6)[:, None], torch.logspace(-6, 6, 4)[:, None, None]
    model = Function(
        lambda m, x: m.map((x[:, :, None] * x[:, None]).flatten(1, 2)), map=nn.Conv1d(36, 20, 1, bias=False)
    )
    model.map.weight.data /= (fields * fields.T).view(36, 1)
    x = torch.randn(4, 6, 8) * fields * rows
    fast = dpiframe.compile(copy.deepcopy(model).to(device), (x.to(device),))
    assert "6 x 6 -> 20" in str(fast.plan)
    assert_same(fast(x.to(device)).cpu() / rows**2, reference(model, (x,)) / rows**2)


def test_layers_take_turns_in_local_memory():
    def needed(layers):
        blocks = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True) for _ in range(layers)))
        (launch,) = gpu_plan(blocks.eval(), (inputs(2)[1],)).launches
        assert [buffer.place for buffer in launch.writes] == ["output"]
        return max(buffer.end for stage in launch.stages for buffer in stage.targets if buffer.place == "local")

    assert needed(4) < 1.2 * needed(1)


def test_what_outgrows_local_memory_goes_to_a_work_buffer(device):
    model = Function(lambda m, x: ((x @ x.mT).tanh() @ x).mean(2))
    x = torch.randn(3, 150, 8, device=device) / 2
    fast = dpiframe.compile(model, (x,))
    assert fast.plan.work and not left_to_pytorch(fast.plan)
    assert_same(fast(x), reference(model, (x,)))
