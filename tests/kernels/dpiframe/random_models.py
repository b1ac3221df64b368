"""Seeded random models: a front of lookups, then a random graph over matrices of awkward widths."""

import random

import torch
from torch import nn
from torch.nn import functional

ID_COLUMNS, NUMBERS, TABLE_ROWS = 7, 3, 19
WIDTHS = (1, 2, 5, 8, 12, 16, 33, 48, 160)

# Each keeps values near 1 and has a bounded slope, so that float32's own error stays under the tolerance.
UNARY = [
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    functional.gelu,
    functional.silu,
    functional.elu,
    functional.softplus,
    functional.leaky_relu,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1) / 4,
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: (x.abs() + 1).log(),
    lambda x: (x**2 + 1).rsqrt(),
    lambda x: 1 - x / 3,
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.amax(1, keepdim=True),
    lambda x: x.min(1, keepdim=True).values,
    lambda x: x.flip(1),
    lambda x: x[:, ::2],
    lambda x: x[:, x.shape[1] // 3 :],
    lambda x: x.repeat(1, 2)[:, :200],
    lambda x: x.clone().mul_(0.5).add_(0.1),
    lambda x: x.unflatten(1, (-1, 4)).mean(1) if x.shape[1] % 4 == 0 else -x,
    lambda x: x.unflatten(1, (2, -1)).mT.flatten(1) if x.shape[1] % 2 == 0 else x,
    lambda x: (x[:, :9, None] * x[:, None, :7]).tanh().mean(2),
    lambda x: x.sort(1).values,  # left to PyTorch, as is the next
    torch.sin,
]
BINARY = [
    lambda a, b: (a + b) / 2,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (b * b + 1),
    torch.maximum,
    lambda a, b: torch.where(a > b, a, b * 0.5 + a * 0.5),
    lambda a, b: torch.stack([a, b]).mean(0),
    lambda a, b: (a * b.sigmoid()).mean(1, keepdim=True),
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        dims = choose.choice([[8] * 4, [16] * 4, [choose.choice(WIDTHS[:6]) for _ in range(4)]])
        self.tables = nn.ModuleList(nn.Embedding(TABLE_ROWS, dim) for dim in dims[:3])
        mode, padding = choose.choice(["sum", "mean", "max"]), choose.choice([None, 0])
        self.bag = nn.EmbeddingBag(TABLE_ROWS, dims[3], mode=mode, padding_idx=padding)
        self.layers, self.steps = nn.ModuleList(), []
        values = self.front(*random_inputs(2))
        for _ in range(choose.randint(6, 16)):
            a, b = choose.randrange(max(0, len(values) - 3), len(values)), choose.randrange(len(values))
            kind = choose.choice(["unary", "unary", "binary", "binary", "cat", "linear", "linear", "norm"])
            detail = choose.randrange(len(UNARY if kind == "unary" else BINARY))
            if kind in ("linear", "norm"):
                width, detail = values[a].shape[1], len(self.layers)
                linear = nn.Linear(width, choose.choice(WIDTHS), bias=choose.random() < 0.8)
                self.layers.append(linear if kind == "linear" else nn.BatchNorm1d(width).eval())
            self.steps.append((kind, a, b, detail))
            values.append(self.step(values, *self.steps[-1]))
        self.outputs = [len(values) - 1, *choose.sample(range(len(values)), choose.randint(1, 3))]

    def front(self, user_ids, ids, numbers):
        vectors = [self.tables[0](user_ids[:, 0]), self.tables[1](ids[:, 0]), self.tables[2](ids[:, 1])]
        vectors.append(self.bag(user_ids[:, 1:]) / 2)
        return [*vectors, numbers, torch.cat([*vectors, numbers], 1), torch.cat(vectors, 1)]

    def step(self, values, kind, a, b, detail):
        if kind == "unary":
            return UNARY[detail](values[a])
        if kind == "binary":
            width = min(values[a].shape[1], values[b].shape[1])
            return BINARY[detail](values[a][:, :width], values[b][:, -width:])
        return torch.cat([values[a], values[b]], 1) if kind == "cat" else self.layers[detail](values[a])

    def forward(self, user_ids, ids, numbers):
        values = self.front(user_ids, ids, numbers)
        for step in self.steps:
            values.append(self.step(values, *step))
        return [values[place] for place in self.outputs]


def random_inputs(rows):
    ids = torch.randint(TABLE_ROWS, (rows, ID_COLUMNS + 2))
    return ids[:, 2:].contiguous(), ids[:, :2].contiguous(), torch.randn(rows, NUMBERS)
