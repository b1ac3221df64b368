"""Inputs that are not plain rows: bags of varying length, [tables, batch], and float64."""

import pytest
import torch
from torch import nn

from kernels import dpiframe
from tests.kernels.dpiframe.checks import Function, assert_same, left_to_pytorch, move, reference
from tests.kernels.dpiframe.emulator import emulate

TABLE_ROWS = 11


def ragged(rows, dtype=torch.int64, closed=False):
    """Ids and offsets of bags with up to nine ids, or none."""
    lengths = torch.randint(10, (rows,))
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return torch.randint(TABLE_ROWS, (int(bounds[-1]),), dtype=dtype), bounds[: rows + closed].to(dtype)


class Bags(nn.Module):
    """As the reference DLRM takes them, with every kind of pooling."""

    def __init__(self):
        super().__init__()
        kinds = [(16, "sum", None), (16, "sum", None), (6, "mean", 0), (8, "max", 3), (5, "mean", None)]
        self.bags = nn.ModuleList(nn.EmbeddingBag(TABLE_ROWS, n, mode=mode, padding_idx=pad) for n, mode, pad in kinds)
        self.weighted = nn.EmbeddingBag(TABLE_ROWS, 4, mode="sum", include_last_offset=True)
        self.top = nn.Linear(58, 24)

    def forward(self, numbers, offsets, ids, more, bounds, weights):
        pooled = [bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags)]
        hidden = self.top(torch.cat([numbers, *pooled, self.weighted(more, bounds, weights)], 1))
        return hidden, hidden[:, :16] * self.bags[0](ids[1], offsets[1])


def bag_inputs(rows, stacked=True):
    ids, offsets = map(list, zip(*(ragged(rows) for _ in range(5)), strict=True))
    more, bounds = ragged(rows, torch.int32, closed=True)
    return torch.randn(rows, 3), torch.stack(offsets) if stacked else offsets, ids, more, bounds, torch.randn(len(more))


@pytest.mark.parametrize(("example_rows", "stacked"), [(2, False), (5, True)], ids=["lists", "as many rows as tables"])
def test_bags_of_any_length(example_rows, stacked, device):
    model = Bags().to(device)
    fast = dpiframe.compile(model, move(bag_inputs(example_rows, stacked), device))
    assert not left_to_pytorch(fast.plan)
    for rows in (1, 13, 13, 2100 if device.type == "cpu" else 33_000):
        given = bag_inputs(rows, stacked)
        assert_same(fast(*move(given, device)), reference(model, given))
    assert [x.shape for x in fast(*move(bag_inputs(0, stacked), device))] == [(0, 24), (0, 16)]


def test_bags_as_cuda_source():
    model, given = Bags(), bag_inputs(19)
    assert_same(emulate(model, bag_inputs(2))(*given), reference(model, given))


def test_ids_in_one_matrix_and_the_same_offsets_for_every_table(device):
    bags = nn.ModuleList(nn.EmbeddingBag(TABLE_ROWS, 8) for _ in range(3))

    def forward(m, ids, offsets):
        return torch.cat([bag(own, offsets[k]) for k, (bag, own) in enumerate(zip(m.bags, ids, strict=True))], 1)

    def draw(rows):
        return torch.randint(TABLE_ROWS, (3, 2 * rows), device=device), [torch.arange(rows, device=device) * 2] * 3

    model = Function(forward, bags=bags).to(device)
    fast, given = dpiframe.compile(model, draw(3)), draw(7)
    assert "bag in 3 tables" in str(fast.plan)
    assert_same(fast(*given), reference(model, given))


def test_a_shared_bag_is_pooled_once(device):
    model = Function(lambda m, *x: m.bag(*x[:2]) * m.bag(*x[2:]), bag=nn.EmbeddingBag(TABLE_ROWS, 8)).to(device)
    user, given = (torch.tensor([4, 2, 7]), torch.tensor([0])), ragged(9)
    fast = dpiframe.compile(model, move((*user, *ragged(4)), device), shared=("inputs[0]", "inputs[1]"))
    assert "once: bag in 1 table" in str(fast.plan)
    assert_same(fast(*move((*user, *given), device)), reference(model, (*user, *given)))


BAD_BAGS = {
    "id": ([1, 2, TABLE_ROWS, 3], [0, 2, 3], [False, True, False]),
    "negative id": ([1, 2, -1, 3], [0, 2, 3], [False, True, False]),
    "falling offsets": ([1, 2, 3, 4], [0, 3, 2], [False, True, False]),
    "negative offset": ([1, 2, 3, 4], [0, -1, 2], [True, True, False]),
    "offset past the ids": ([1, 2, 3, 4], [0, 2, 2**40], [False, True, True]),
}


@pytest.mark.parametrize("name", BAD_BAGS)
def test_a_bad_bag_is_never_read(name, device):
    ids, offsets, spoilt = BAD_BAGS[name]
    fast = dpiframe.compile(nn.EmbeddingBag(TABLE_ROWS, 4).to(device), move(ragged(3), device))
    given = torch.tensor(ids, device=device), torch.tensor(offsets, device=device)
    if device.type == "cpu":
        with pytest.raises(IndexError, match="offsets fall or pass the end"):
            fast(*given)
    else:
        assert fast(*given).isnan().all(1).tolist() == spoilt


def test_wrong_inputs_of_bags_are_named(device):
    fast = dpiframe.compile(Bags().to(device), move(bag_inputs(2), device))
    numbers, offsets, ids, more, bounds, weights = given = move(bag_inputs(4), device)
    fast(*given)
    with pytest.raises(ValueError, match=r"offsets has shape \[5, 3\], and must have \[5, 4\]: numbers has 4 rows"):
        fast(numbers, offsets[:, :3], ids, more, bounds, weights)
    with pytest.raises(ValueError, match=r"bounds has shape \[4\], and must have \[5\]"):
        fast(numbers, offsets, ids, more, bounds[:4], weights)
    with pytest.raises(TypeError, match=r"more is torch\.float32"):
        fast(numbers, offsets, ids, weights, bounds, weights)
    with pytest.raises(TypeError, match=r"ids\[4\] must be a tensor"):
        fast(numbers, offsets, [*ids[:4], None], more, bounds, weights)
    with pytest.raises(TypeError, match="arranged as in the example"):
        fast(numbers, offsets, ids[:4], more, bounds, weights)


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("applies remainder", lambda m, ids, offsets: m.bag(ids % 5, offsets)),
        ("applies unsqueeze", lambda m, ids, offsets: m.bag(ids, offsets) * offsets[:, None]),
    ],
)
def test_other_uses_of_a_bags_inputs_are_right_and_say_why(reason, function, device):
    model, given = Function(function, bag=nn.EmbeddingBag(TABLE_ROWS, 4)).to(device), move(ragged(7), device)
    fast = dpiframe.compile(model, move(ragged(2), device))
    assert reason in left_to_pytorch(fast.plan)[0]
    assert_same(fast(*given), reference(model, given))


@pytest.mark.parametrize("example_rows", [2, 4, 6])
@pytest.mark.parametrize("with_numbers", [False, True])
def test_ids_with_the_batch_second(example_rows, with_numbers, device):
    def forward(m, ids, *numbers):
        return torch.cat([*(table(ids[k]) for k, table in enumerate(m.tables)), *numbers], 1)

    def draw(rows):
        return move((torch.randint(9, (6, rows)), torch.randn(rows, 4))[: 1 + with_numbers], device)

    model = Function(forward, tables=nn.ModuleList(nn.Embedding(9, 4) for _ in range(6))).to(device)
    fast = dpiframe.compile(model, draw(example_rows))
    assert "lookup in 6 tables" in str(fast.plan)
    for given in map(draw, (6, 6, 2100)):
        assert_same(fast(*given), reference(model, given))


def test_a_model_that_takes_one_batch_size_is_right_and_says_so():
    model, x = Function(lambda m, x: x.view(4, 2, 3).sum(1)), torch.randn(4, 6)
    fast = dpiframe.compile(model, (x,))
    assert "fails at another batch size" in str(fast.plan) and "inputs[0] is [4, 6]" in str(fast.plan)
    assert_same(fast(x), reference(model, (x,)))


def casts(m, price, counts):
    columns = torch.cat([price[:, None], counts[:, 1:]], 1)
    return m.linear(columns.to(m.linear.weight.dtype)), counts.to(m.linear.weight.dtype)


def test_float64_that_is_cast_at_once(device):
    model = Function(casts, linear=nn.Linear(24, 40)).to(device)
    given = torch.randn(9, dtype=torch.float64, device=device), torch.randn(9, 24, dtype=torch.float64, device=device)
    fast = dpiframe.compile(model, given)
    assert not left_to_pytorch(fast.plan)
    assert_same(fast(*given), reference(model, given))
    assert torch.equal(fast(*given)[1], given[1].float())


@pytest.mark.parametrize(
    "function",
    [lambda m, x: (x - 2**25).float(), lambda m, x: x.long(), lambda m, x: x > 2**25, lambda m, x: x[:, None]],
)
def test_float64_that_would_lose_digits_is_left_to_pytorch(function):
    x = torch.tensor([2**25 + 1, 3], dtype=torch.float64)
    fast = dpiframe.compile(Function(function), (x,))
    assert "float64" in left_to_pytorch(fast.plan)[0] and torch.equal(fast(x), function(None, x))
