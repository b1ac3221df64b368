"""Seeded random graphs over [n, length, width]: attention, products within a row, and compressed interactions.

They start from a history, a ragged bag, ids with the batch second, and numbers in float64.
"""

import random

import torch
from torch import nn
from torch.nn import functional

CLICKS, TABLES, NUMBERS, TABLE_ROWS = 21, 9, 12, 13
WIDTHS = (4, 8, 10, 16, 32, 33)
LENGTHS = (5, 8, 17, 40)


def _attention(heads, masked, by_operator):
    def attend(a, b):
        count = heads if a.shape[2] % heads == 0 else 1
        # PyTorch's GPU kernel refuses a slice whose rows do not start on 16 bytes.
        q, k = (x.contiguous().unflatten(2, (count, -1)).transpose(1, 2) for x in (a, b))
        shown = torch.arange(b.shape[1], device=b.device) % 3 != 1 if masked else None
        if by_operator:
            mixed = functional.scaled_dot_product_attention(q, k, k.flip(3), shown[None] if masked else None)
        else:
            scores = q @ k.mT / q.shape[3]
            mixed = (scores.masked_fill(~shown, -1e9) if masked else scores).softmax(3) @ k
        return mixed.transpose(1, 2).flatten(2)

    return attend


# Each keeps values near 1. The operands of a binary one have the same width.
UNARY = [
    torch.tanh,
    lambda x: x.mT,
    lambda x: x[:, 1:] if x.shape[1] > 4 else x,
    lambda x: functional.layer_norm(x, x.shape[2:], eps=0.1),
    lambda x: x.softmax(1) @ x.mT[:, :, :11].tanh(),
]
BINARY = [
    *(_attention(heads, masked, by_operator) for heads, masked in [(1, True), (2, False)] for by_operator in (0, 1)),
    _attention(4, True, True),
    lambda a, b: a @ b.mT / a.shape[2],
    lambda a, b: torch.cat([a, b], 1)[:, -70:],
    lambda a, b: a + b.mean(1, keepdim=True),
]


class RandomSequenceModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        width, mode = choose.choice(WIDTHS), choose.choice(["sum", "mean", "max"])
        self.table = nn.Embedding(TABLE_ROWS, width)
        self.bag = nn.EmbeddingBag(TABLE_ROWS, width, mode=mode, padding_idx=choose.choice([None, 0]))
        self.layers, self.steps = nn.ModuleList(), []
        values = self.front(*sequence_inputs(2))
        for _ in range(choose.randint(4, 8)):
            a, b = choose.randrange(max(0, len(values) - 3), len(values)), choose.randrange(len(values))
            kind = choose.choice(["unary", "binary", "binary", "binary", "linear", "linear", "outer"])
            detail = choose.randrange(len(UNARY if kind == "unary" else BINARY))
            if kind == "linear":
                detail, linear = len(self.layers), nn.Linear(values[a].shape[2], choose.choice(WIDTHS))
                self.layers.append(nn.Sequential(linear, choose.choice([nn.ReLU, nn.Identity, nn.Sigmoid])()))
            elif kind == "outer":
                detail = len(self.layers)
                self.layers.append(nn.Conv1d(values[a].shape[1] * values[b].shape[1], choose.choice(LENGTHS), 1))
            self.steps.append((kind, a, b, detail))
            values.append(self.step(values, *self.steps[-1]))
        self.outputs = [len(values) - 1, *choose.sample(range(1, len(values)), 2)]

    def front(self, history, fields, ids, offsets, numbers):
        scales = numbers.to(self.table.weight.dtype)[..., None] / 3
        vectors = torch.stack([self.table(fields[k]) for k in range(TABLES)], 1)
        return [self.table(history), vectors, scales * self.bag(ids, offsets).tanh()[:, None] + vectors[:, :1]]

    def step(self, values, kind, a, b, detail):
        if kind == "unary":
            return UNARY[detail](values[a])
        if kind == "linear":
            return self.layers[detail](values[a])
        width = min(values[a].shape[2], values[b].shape[2])
        left, right = values[a][..., :width], values[b][..., -width:]
        if kind == "outer":
            return self.layers[detail]((left[:, :, None] * right[:, None]).flatten(1, 2))
        return BINARY[detail](left, right)

    def forward(self, history, fields, ids, offsets, numbers):
        values = self.front(history, fields, ids, offsets, numbers)
        for step in self.steps:
            values.append(self.step(values, *step))
        return [values[place] for place in self.outputs]


def sequence_inputs(rows):
    lengths = torch.randint(7, (rows,))
    history, fields, ids = (torch.randint(TABLE_ROWS, x) for x in [(rows, CLICKS), (TABLES, rows), (lengths.sum(),)])
    return history, fields, ids, lengths.cumsum(0) - lengths, torch.randn(rows, NUMBERS, dtype=torch.float64)
