"""What most tests share: comparing a compiled model with the same model in float64."""

import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

from towers.ctr import Slot

TOLERANCE = 5e-6
USER = ("user_ids", "user_numbers")
SLOTS = [
    *(Slot(50), Slot(0), Slot(100, 50), Slot(9, 3, "sum"), Slot(30), Slot(0)),
    *(Slot(20 + field, ad=True) for field in range(6)),
    *(Slot(0, ad=True), Slot(7, 4, ad=True)),
]


class Function(nn.Module):
    """A module from a function of its layers and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(model, spread=0.1):
    """With no weight left at a neutral value, which would hide its omission."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2, generator=generator)
        elif tensor.is_floating_point() and (tensor.abs().max() < 0.01 or bool((tensor == 1).all())):
            tensor.add_(spread * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def move(inputs, device):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


def one_user(inputs, count):
    """The inputs with the first `count` as one row, and with that row repeated."""
    rows = len(inputs[-1])
    user = [x[:1] if rows else x.new_zeros(1, *x.shape[1:]) for x in inputs[:count]]
    return (*user, *inputs[count:]), (*(x.expand(rows, -1) for x in user), *inputs[count:])


def reference(model, inputs):
    doubled = pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, move(inputs, "cpu")
    )
    with torch.no_grad():
        return copy.deepcopy(model).cpu().double().eval()(*doubled)


def assert_same(answer, expected, tolerance=TOLERANCE):
    """Within `tolerance` of the largest value, or of 1."""
    answers, nesting = pytree.tree_flatten(answer)
    assert nesting == pytree.tree_structure(expected)
    for got, wanted in zip(answers, pytree.tree_leaves(expected), strict=True):
        assert got.dtype == (torch.float32 if wanted.is_floating_point() else wanted.dtype)
        size = max(1.0, float(wanted.double().abs().max())) if wanted.numel() else 1.0
        torch.testing.assert_close(got.cpu().double(), wanted.cpu().double(), rtol=0, atol=tolerance * size)


def kinds(plan):
    return [launch.kind for launch in plan.launches]


def left_to_pytorch(plan):
    return [launch.summary for launch in plan.launches if launch.kind == "torch"]
