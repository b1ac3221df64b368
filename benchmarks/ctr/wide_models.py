"""Published rankers with attention, compressed interactions or ragged bags, each in plain PyTorch.

All look their fields up in one table with offsets, which PyTorch does in one kernel.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 16
HISTORY = 50


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Fields(nn.Module):
    """From ids [..., fields] to vectors [..., fields, width]."""

    starts: Tensor

    def __init__(self, sizes: Sequence[int], width: int = WIDTH) -> None:
        super().__init__()
        self.table = nn.Embedding(sum(sizes), width)
        self.register_buffer("starts", torch.tensor([0, *accumulate(sizes[:-1])], dtype=torch.int32))

    def forward(self, ids: Tensor) -> Tensor:
        return self.table(ids + self.starts)


class Heads(nn.Module):
    """Self-attention, by PyTorch's fused operator or written out. Each peer is timed with both."""

    def __init__(self, inputs: int, width: int, heads: int, *, fused: bool, bias: bool) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, 3 * width, bias)
        self.heads, self.fused = heads, fused

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None if present is None else present[:, None, None]
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            scores = q @ k.mT / q.shape[-1] ** 0.5
            mixed = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v
        return mixed.transpose(1, 2).flatten(2)


class AutoInt(nn.Module):
    """Song et al., 2019: three layers with two heads of 16."""

    def __init__(self, sizes: Sequence[int], *, fused: bool) -> None:
        super().__init__()
        widths = (WIDTH, 32, 32)
        self.fields = Fields(sizes)
        self.layers = nn.ModuleList(Heads(width, 32, 2, fused=fused, bias=False) for width in widths)
        self.residuals = nn.ModuleList(nn.Linear(width, 32, bias=False) for width in widths)
        self.head = nn.Linear(len(sizes) * 32, 1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.fields(ids)
        for layer, residual in zip(self.layers, self.residuals, strict=True):
            x = (layer(x) + residual(x)).relu()
        return self.head(x.flatten(1)).sigmoid()


class BST(nn.Module):
    """Chen et al., 2019: one transformer block with four heads over the history and the ad, then an MLP.

    An item has two fields. `history` is [n, clicks, 2], in which item 0 pads.
    """

    def __init__(self, sizes: Sequence[int], item_sizes: Sequence[int], *, fused: bool) -> None:
        super().__init__()
        self.fields, self.items = Fields(sizes), Fields(item_sizes)
        self.positions = nn.Parameter(torch.randn(HISTORY + 1, 32) / 10)
        self.attention, self.out = Heads(32, 32, 4, fused=fused, bias=True), nn.Linear(32, 32)
        self.forward_layers = mlp(32, 128, 32)
        self.first_norm, self.second_norm = nn.LayerNorm(32), nn.LayerNorm(32)
        self.deep = mlp(len(sizes) * WIDTH + (HISTORY + 1) * 32, 1024, 512, 256, 1, activation=nn.LeakyReLU)

    def forward(self, ids: Tensor, ad: Tensor, history: Tensor) -> Tensor:
        items = torch.cat([history, ad[:, None]], 1)
        x = self.items(items).flatten(2) + self.positions
        x = self.first_norm(x + self.out(self.attention(x, items[..., 0] != 0)))
        x = self.second_norm(x + self.forward_layers(x))
        return self.deep(torch.cat([self.fields(ids).flatten(1), x.flatten(1)], 1)).sigmoid()


class DIN(nn.Module):
    """Zhou et al., 2018, with the sizes of its authors' code. It takes BST's inputs."""

    def __init__(self, sizes: Sequence[int], item_sizes: Sequence[int]) -> None:
        super().__init__()
        self.fields, self.items = Fields(sizes), Fields(item_sizes)
        self.unit = mlp(128, 80, 40, 1, activation=nn.Sigmoid)
        self.deep = mlp(len(sizes) * WIDTH + 64, 200, 80, 1, activation=nn.PReLU)

    def forward(self, ids: Tensor, ad: Tensor, history: Tensor) -> Tensor:
        target, clicks = self.items(ad).flatten(1), self.items(history).flatten(2)
        query = target[:, None].expand_as(clicks)
        scores = self.unit(torch.cat([query, clicks, query - clicks, query * clicks], 2)).mT
        weights = scores.masked_fill(history[:, None, :, 0] == 0, -1e9).softmax(2)
        return self.deep(torch.cat([self.fields(ids).flatten(1), target, (weights @ clicks)[:, 0]], 1)).sigmoid()


class XDeepFM(nn.Module):
    """Lian et al., 2018: two compressed interaction layers of 128, as convolutions or as plain products."""

    def __init__(self, sizes: Sequence[int], *, convolve: bool) -> None:
        super().__init__()
        count, self.convolve = len(sizes), convolve
        self.fields, self.linear = Fields(sizes), Fields(sizes, 1)
        self.maps = nn.ModuleList(nn.Linear(count * inputs, 128) for inputs in (count, 128))
        self.head, self.deep = nn.Linear(256, 1), mlp(count * WIDTH, 400, 400, 1)

    def forward(self, ids: Tensor) -> Tensor:
        x = hidden = self.fields(ids)
        pooled = []
        for layer in self.maps:
            if self.convolve:
                outer = (hidden[:, :, None] * x[:, None]).flatten(1, 2)
                hidden = functional.conv1d(outer, layer.get_parameter("weight")[..., None], layer.get_parameter("bias"))
            else:
                hidden = layer((hidden.mT.contiguous()[..., None] * x.mT.contiguous()[:, :, None]).flatten(2)).mT
            hidden = hidden.relu()
            pooled.append(hidden.sum(2))
        return (self.linear(ids).sum(1) + self.head(torch.cat(pooled, 1)) + self.deep(x.flatten(1))).sigmoid()


class DLRM(nn.Module):
    """Naumov et al., 2019, with the sizes and inputs of the reference: offsets [tables, n], and a list of ids."""

    pairs: Tensor

    def __init__(self, sizes: Sequence[int], numbers: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(size, WIDTH, mode="sum") for size in sizes)
        self.register_buffer("pairs", torch.tril_indices(len(sizes) + 1, len(sizes) + 1, -1))
        self.bottom = nn.Sequential(mlp(numbers, 512, 256, 64, WIDTH), nn.ReLU())
        self.top = mlp(WIDTH + self.pairs.shape[1], 512, 256, 1)

    def forward(self, numbers: Tensor, offsets: Tensor, ids: Sequence[Tensor]) -> Tensor:
        return self.interact(numbers, torch.stack([bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags)], 1))

    def interact(self, numbers: Tensor, pooled: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        x = torch.cat([dense[:, None], pooled], 1)
        return self.top(torch.cat([dense, (x @ x.mT)[:, self.pairs[0], self.pairs[1]]], 1)).sigmoid()


class OneBag(nn.Module):
    """A DLRM whose tables lie end to end, and whose caller has already joined all ids and offsets to match."""

    def __init__(self, model: DLRM) -> None:
        super().__init__()
        self.model = model
        self.bag = nn.EmbeddingBag.from_pretrained(torch.cat(list(model.bags.parameters())), mode="sum")

    def forward(self, numbers: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        return self.model.interact(numbers, self.bag(ids, offsets).view(-1, len(numbers), WIDTH).transpose(0, 1))
