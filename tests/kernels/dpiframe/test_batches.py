"""Operators whose effect depends on the batch size, though at 3 and 5 rows it does not seem to."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from kernels import dpiframe
from tests.kernels.dpiframe.checks import Function, assert_same, left_to_pytorch, move, reference
from tests.kernels.dpiframe.test_operators import inputs, model_of


def places(x):
    return torch.arange(len(x), device=x.device)


def zeroes(part):
    def function(m, ids, x):
        y = x * 2
        part(y).zero_()
        return y

    return function


DEPENDENT = {
    "split": lambda m, ids, x: x.split(8)[0],
    "split with the batch second": lambda m, ids, x: x.T.split(8, -1)[0],
    "split by sizes": lambda m, ids, x: torch.cat([x, x + 1]).split([1, len(x), len(x) - 1])[1],
    "split of a row by the batch size": lambda m, ids, x: x[:, :3].split(len(x), 1)[0],
    "number of parts": lambda m, ids, x: x * len(x.split(8)),
    "length of a part": lambda m, ids, x: x.new_ones(len(x[:8]), 2),
    "uneven chunks": lambda m, ids, x: x.repeat(7, 1).chunk(8)[0],
    "uneven sections": lambda m, ids, x: torch.tensor_split(x.repeat(7, 1), sections=8)[0],
    "sections at an index": lambda m, ids, x: x.tensor_split([8])[0],
    "last part": lambda m, ids, x: x.split(8)[-1],
    "narrow": lambda m, ids, x: torch.cat([x, x + 1]).narrow(0, 1, len(x)),
    "slice to a growing end": lambda m, ids, x: x.repeat(2, 1)[: 3 * len(x) - 3],
    "write past the probes": zeroes(lambda y: y[8:]),
    "write past a row": zeroes(lambda y: y[:, 60 - 3 * len(y) :]),
    "write to a diagonal": zeroes(lambda y: y.diagonal(-8)),
    "roll by 15 rows": lambda m, ids, x: x.roll(15, 0),
    "roll of everything": lambda m, ids, x: x.roll(15 * 24),
    "roll of a row by the batch size": lambda m, ids, x: x.roll(len(x), 1),
    "roll by a number near the batch size": lambda m, ids, x: x.roll(4 * len(x) - 15, 0),
    "diagonal": lambda m, ids, x: x[:, :1].expand(-1, 24).diagonal(),
    "triangle": lambda m, ids, x: x.triu(-25),
    "wide convolution": lambda m, ids, x: functional.conv1d(x.T[None], m.cube.permute(2, 1, 0), None, 1, 25, 25),
    "ids of other rows": lambda m, ids, x: torch.isin(ids + 5, ids.repeat(1, 8)),
    "comparison with the size": lambda m, ids, x: ids < len(x) + 1,
    "bound by the size": lambda m, ids, x: x.clamp(max=45 - len(x)),
    "index of rows": lambda m, ids, x: x[places(x) % 8],
    "index of rows from 3": lambda m, ids, x: torch.cat([x, x + 1])[places(x) - 3],
    "index of a column": lambda m, ids, x: x[:, torch.tensor([len(x) % 24], device=x.device)],
    "gather by position": lambda m, ids, x: x.gather(1, places(x)[:, None] // 8),
    "mask of late rows": lambda m, ids, x: x * (places(x) < 8)[:, None],
    "running count": lambda m, ids, x: x * (x.new_ones(len(x), 1).cumsum(0) < 8),
    "count of rows": lambda m, ids, x: x * (x.new_ones(len(x)).sum() < 8),
    "filled with the size": lambda m, ids, x: x + x.new_full((len(x), 1), len(x)),
    "filled with its inverse": lambda m, ids, x: x + torch.full((len(x), 1), 1 / len(x), device=x.device),
    "list of the size": lambda m, ids, x: x + x.new_tensor([len(x)] * len(x))[:, None],
    "matrix scaled by the size": lambda m, ids, x: x[:, None].bmm((m.cube[0] * len(x)).expand(len(x), -1, -1)),
    "constant triangle": lambda m, ids, x: x * x.new_ones(len(x), 24).triu(-8),
    "offsets that stop": lambda m, ids, x: m.bag(ids.flatten(), (places(x) * 4).clamp(max=32)),
    "division of the size": lambda m, ids, x: x * (len(x) // 8),
    "least of the size": lambda m, ids, x: x + x.new_ones(min(len(x), 8), 1).sum(0),
    "parity": lambda m, ids, x: x[:, x.shape[0] % 2],
    "slice by a division": lambda m, ids, x: x[:, x.size(0) // 16 :],
    "ids past their table": lambda m, ids, x: m.table(ids + len(x) // 64 * 1_000),
    "branch for many rows": lambda m, ids, x: x.sin() if x.numel() > 1_000 else x.cos(),
    "one more step for a padded batch": lambda m, ids, x: x + 1 if len(x) % 4 else (x + 1).tanh(),
    "one step fewer": lambda m, ids, x: x + 1 if len(x) > 8 else (x + 1).tanh(),
    "keyword": lambda m, ids, x: functional.gelu(x, approximate="tanh" if len(x) > 8 else "none"),
    "constant from a division": lambda m, ids, x: x + x.new_tensor([len(x) // 8]),
    "NumPy's division": lambda m, ids, x: x + torch.from_numpy(np.float32([len(x)]) // 8).to(x.device),
    "typed constant": lambda m, ids, x: x + torch.LongTensor([len(x) // 8]).to(x.device),
    "list of late rows": lambda m, ids, x: x * x.new_tensor([[row < 8] for row in range(len(x))]),
    "list of late numbers": lambda m, ids, x: x * x.new_tensor([[1.5 + row // 8] for row in range(len(x))]),
    "listed offsets that stop": lambda m, ids, x: m.bag(
        ids.flatten(), ids.new_tensor([min(4 * row, 32) for row in range(len(x))])
    ),
}
INDEPENDENT = {
    "halves of two batches": lambda m, ids, x: m.linear(torch.cat([x, x * 2])).chunk(2),
    "parts of two batches": lambda m, ids, x: torch.cat([x, x * 2]).split([len(x), len(x)]),
    "second of two batches": lambda m, ids, x: (torch.cat([x, x * 2])[len(x) :], torch.cat([x, x * 2])[-len(x) :]),
    "all rows": lambda m, ids, x: (x[: len(x)], x.narrow(0, 0, len(x)), x.chunk(1), x[places(x), 2]),
    "every other half row": lambda m, ids, x: x.view(-1, 12)[1::2],
    "within a row": lambda m, ids, x: (x.roll(15, 1), x.split(7, 1), x.chunk(5, -1), x[:, :1].squeeze(1)),
    "initial state": lambda m, ids, x: x + m.cube[0, :, 0].expand(len(x), -1).tanh() + m.linear.weight.sum(0),
    "list for each row": lambda m, ids, x: x[:, :2] * x.new_tensor([1, 2] * len(x)).view(-1, 2),
    "offsets": lambda m, ids, x: (
        m.bag(ids.flatten(), places(x) * 4),
        m.bag(ids.flatten(), ids.new_tensor(range(0, 4 * len(x), 4))),
        m.bag(ids.flatten(), ids.new_full((len(x),), 4).cumsum(0) - 4),
    ),
    "a statistic that is not returned": lambda m, ids, x: (x.mean(0), x[0], x * 2)[2],
}


def check(function, device, sizes=(1, 4, 13, 45)):
    model = model_of(function).to(device)
    fast = dpiframe.compile(model, move(inputs(4), device))
    for given in map(inputs, sizes):
        assert_same(fast(*move(given, device)), reference(model, given))
    return fast.plan


@pytest.mark.parametrize("name", DEPENDENT)
def test_what_depends_on_the_batch_is_left_to_pytorch(name, device):
    (left,) = left_to_pytorch(check(DEPENDENT[name], device, (2, 4, 13, 45)))
    assert left.startswith("the whole model")


def test_what_names_the_batch_but_keeps_rows_apart_compiles(device):
    plan = check(lambda *given: [function(*given) for function in INDEPENDENT.values()], device)
    assert not left_to_pytorch(plan) and not plan.one_row_reason


ONE_ROW_APART = {
    "branch": lambda m, ids, x: x * 2 if len(x) > 1 else x * 3,
    "greatest of the size": lambda m, ids, x: x.new_ones(max(len(x), 2), 2),
    "bare": lambda m, ids, x: m.linear(x).sum(1, keepdim=True).squeeze().sigmoid(),
    "named": lambda m, ids, x: x.squeeze(0),
    "in place": lambda m, ids, x: (x * 2).T.squeeze_((0, 1)),
    "changes a later dimension": lambda m, ids, x: m.table(ids).squeeze().softmax(1).reshape(-1, 24),
    "of a constant": lambda m, ids, x: x[:, 0] + x.new_ones(len(x), 1, 2).squeeze()[..., 0],
}


@pytest.mark.parametrize("name", ONE_ROW_APART)
def test_a_model_that_treats_one_row_apart_compiles_for_the_other_sizes(name, device):
    plan = check(ONE_ROW_APART[name], device)
    assert not left_to_pytorch(plan) and "a batch of one row is left to PyTorch" in str(plan)


def test_one_squeezed_row_is_checked_and_may_be_shared(device):
    model = Function(lambda m, user, ad: functional.relu(user + ad).sum(1, keepdim=True).squeeze())
    user, ads = torch.randn(1, 4, device=device), torch.randn(6, 4, device=device)
    fast = dpiframe.compile(model, (user, ads), shared="inputs[0]")
    fast.warm(1, 6)
    for rows in (1, 6):
        assert_same(fast(user, ads[:rows]), reference(model, (user, ads[:rows])))
    with pytest.raises(ValueError, match=r"inputs\[1\] has shape \[1, 1\]"):
        fast(user, ads[:1, :1])


def test_one_squeezed_bag(device):
    model = Function(lambda m, *bags: m.bag(*bags).squeeze(), bag=nn.EmbeddingBag(9, 4)).to(device)
    ids, offsets = torch.tensor([4, 2, 7], device=device), torch.tensor([0, 2], device=device)
    fast = dpiframe.compile(model, (ids, offsets))
    for given in ((ids, offsets[:1]), (ids[:1], offsets.clamp(max=1))):
        assert_same(fast(*given), reference(model, given))
