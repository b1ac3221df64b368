"""Published click models, each written in another of the styles that people use. They take ids [n, fields]."""

from itertools import accumulate, combinations, pairwise

import torch
from torch import nn

SIZES = [11, 7, 23, 5, 40, 13]
FIELDS, DIM = len(SIZES), 8


def mlp(*widths, activation=nn.ReLU):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class OffsetTable(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.table = nn.Embedding(sum(SIZES), dim)
        self.offsets = [0, *accumulate(SIZES[:-1])]

    def forward(self, ids):
        return self.table(ids + ids.new_tensor(self.offsets).unsqueeze(0))


class NamedTables(nn.ModuleDict):
    def __init__(self):
        super().__init__({f"field{number}": nn.Embedding(size, DIM) for number, size in enumerate(SIZES)})

    def forward(self, ids):
        return [table(ids[:, number]) for number, table in enumerate(self.values())]


class XDeepFM(nn.Module):
    """Lian et al., 2018. The compressed interaction network is a convolution."""

    def __init__(self):
        super().__init__()
        self.vectors, self.linear, self.deep = OffsetTable(DIM), OffsetTable(1), mlp(FIELDS * DIM, 32, 1)
        self.maps = nn.ModuleList([nn.Conv1d(FIELDS * FIELDS, 10, 1), nn.Conv1d(FIELDS * 10, 10, 1)])
        self.head = nn.Linear(20, 1)

    def forward(self, ids):
        x = hidden = self.vectors(ids)
        pooled = []
        for convolution in self.maps:
            outer = torch.einsum("bhd,bmd->bhmd", hidden, x)
            hidden = torch.relu(convolution(outer.reshape(len(ids), -1, DIM)))
            pooled.append(hidden.sum(2))
        logit = self.linear(ids).sum(1) + self.head(torch.cat(pooled, 1)) + self.deep(x.view(-1, FIELDS * DIM))
        return torch.sigmoid(logit.squeeze(1))


class AutoInt(nn.Module):
    """Song et al., 2019, with PyTorch's attention layer, which puts the batch second."""

    def __init__(self):
        super().__init__()
        self.tables, self.up, self.head = NamedTables(), nn.Linear(DIM, 32), nn.Linear(FIELDS * 32, 1)
        self.attention, self.norm = nn.MultiheadAttention(32, 2), nn.LayerNorm(32)

    def forward(self, ids):
        x = self.up(torch.stack(self.tables(ids)))
        x = self.norm(x + self.attention(x, x, x, need_weights=False)[0]).relu()
        return self.head(x.transpose(0, 1).flatten(1)).sigmoid()


class PNN(nn.Module):
    """Qu et al., 2016, with a Python loop over the pairs."""

    def __init__(self):
        super().__init__()
        self.tables, self.deep = NamedTables(), mlp(FIELDS * DIM + 15, 40, 24, 1, activation=nn.PReLU)

    def forward(self, ids):
        vectors = self.tables(ids)
        products = [(a * b).sum(1, keepdim=True) for a, b in combinations(vectors, 2)]
        return torch.sigmoid(self.deep(torch.cat(vectors + products, 1))).view(-1)


class FiBiNet(nn.Module):
    """Huang et al., 2019, with index lists for the pairs."""

    def __init__(self):
        super().__init__()
        self.vectors, self.excite, self.bilinear = OffsetTable(DIM), mlp(FIELDS, 3, FIELDS), nn.Linear(DIM, DIM, False)
        self.deep = nn.Sequential(nn.Linear(30 * DIM, 32), nn.BatchNorm1d(32), nn.ReLU(True), nn.Dropout(), mlp(32, 1))

    def forward(self, ids):
        x = self.vectors(ids)
        left, right = map(list, zip(*combinations(range(FIELDS), 2), strict=True))
        both = (x, x * torch.sigmoid(self.excite(x.mean(-1))).unsqueeze(-1))
        return self.deep(torch.cat([self.bilinear(v)[:, left] * v[:, right] for v in both], 1).flatten(1)).sigmoid()


class DLRM(nn.Module):
    """Naumov et al., 2019, with bags of one id and the lower triangle of a batched product."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(size, DIM, mode="sum") for size in SIZES)
        self.bottom, self.top = mlp(FIELDS, 16, DIM), mlp(DIM + 21, 32, 1)

    def forward(self, ids):
        dense = self.bottom(torch.log1p(ids.to(self.top[0].weight.dtype)))
        offsets = torch.arange(ids.size(0), device=ids.device)
        x = torch.stack([dense] + [bag(column, offsets) for bag, column in zip(self.bags, ids.T, strict=True)], 1)
        rows, columns = torch.tril_indices(FIELDS + 1, FIELDS + 1, -1)
        return self.top(torch.cat([dense, torch.bmm(x, x.mT)[:, rows, columns]], 1)).sigmoid()


class DIN(nn.Module):
    """Zhou et al., 2018. The first id is the candidate and the rest its history, in which 0 pads."""

    def __init__(self):
        super().__init__()
        self.items, self.unit, self.deep = nn.Embedding(40, 16), mlp(64, 36, 1, activation=nn.Sigmoid), mlp(32, 40, 1)

    def forward(self, ids):
        target, history = self.items(ids[:, :1]), self.items(ids[:, 1:])
        query = target.expand_as(history)
        scores = self.unit(torch.cat([query, history, query - history, query * history], -1)).squeeze(-1)
        weights = scores.masked_fill(ids[:, 1:] == 0, -1e9).softmax(-1)
        return self.deep(torch.cat([weights.unsqueeze(1) @ history, target], -1)).sigmoid()[:, 0, 0]


def published_ids(rows):
    return torch.stack([torch.randint(size, (rows,)) for size in SIZES], 1)
