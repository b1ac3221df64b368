"""The explicit and implicit branches that the click models are made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "leakyrelu": nn.LeakyReLU,
}


class Perceptron(NamedTuple):
    layers: nn.Sequential
    width: int  # of its output


def perceptron(
    width: int, hidden: Sequence[int], *, activation: str = "relu", batch_norm: bool = False, dropout: float = 0.0
) -> Perceptron:
    layers: list[nn.Module] = []
    for size in hidden:
        linear = nn.Linear(width, size)
        # The fields' vectors start small. Random biases would keep each ReLU to one side, where it learns no cross.
        nn.init.zeros_(linear.bias)
        layers.append(linear)
        if batch_norm:
            layers.append(nn.BatchNorm1d(size))
        layers.append(ACTIVATIONS[activation]())
        if dropout > 0:
            layers.append(nn.Dropout(dropout))
        width = size
    return Perceptron(nn.Sequential(*layers), width)


def fold_batch_norm(model: nn.Module) -> None:
    """Turn each `perceptron` of a model in eval mode into one without batch norm that gives the same answers."""
    for layers in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for place in reversed(range(1, len(layers))):
            linear, norm = layers[place - 1], layers[place]
            if isinstance(linear, nn.Linear) and isinstance(norm, nn.BatchNorm1d):
                layers[place - 1] = fuse_linear_bn_eval(linear, norm)
                del layers[place]


class VectorCross(nn.Module):
    """DCN's cross network: x <- x + x0 (w . x) + b."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.weights = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(layers))
        self.biases = nn.ParameterList(torch.zeros(width) for _ in range(layers))

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = x + (x0 * weight(x) + bias)
        return x


class MatrixCross(nn.Module):
    """DCNv2's cross network: x <- x + x0 * (W x + b)."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self.layers:
            x = x + x0 * layer(x)
        return x


class MixtureCross(nn.Module):
    """DCNv2's mixture of low-rank experts: x <- x + x0 * (b + sum of g_k U_k tanh(C_k tanh(V_k' x))).

    The experts lie side by side, so that `down` holds every V and `up` every U. All layers share one gate.
    """

    def __init__(self, width: int, layers: int, rank: int, experts: int) -> None:
        super().__init__()
        self.rank, self.experts = rank, experts
        self.gate = nn.Linear(width, experts, bias=False)
        self.down = nn.ModuleList(nn.Linear(width, experts * rank, bias=False) for _ in range(layers))
        self.mix = nn.ModuleList(nn.Linear(rank, rank, bias=False) for _ in range(layers * experts))
        self.up = nn.ModuleList(nn.Linear(experts * rank, width) for _ in range(layers))

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            shares = torch.softmax(self.gate(x), 1)  # [n, experts]
            low = torch.tanh(down(x))  # [n, experts * rank]
            parts = []
            for k in range(self.experts):
                mixed = self.mix[layer * self.experts + k](low[:, k * self.rank : (k + 1) * self.rank])
                parts.append(torch.tanh(mixed) * shares[:, k : k + 1])
            x = x + x0 * up(torch.cat(parts, 1))
        return x
