"""A model of which ad is clicked next, which reads a history in order.

Each layer mixes earlier clicks by their distance alone, and the latest click gates the mix. On MovieLens 1M's
validation clicks that was as good as self-attention (HR@10 0.347 against 0.344), and all its products are with weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 64
HEADS = 8
PADDING, OTHER = 0, 1  # places in the vocabulary: no click, and a click on an ad that it lacks

Mix = Callable[[Tensor, Tensor], Tensor]
"""Weighted means of values [n, clicks, WIDTH], from weights [HEADS, outputs, clicks]."""


class Layer(nn.Module):
    distances: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.value, self.gate, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.reach = nn.Parameter(-torch.linspace(1.5, 0.3, HEADS)[:, None] * torch.arange(1, length + 1).log())
        distances = torch.arange(length)[:, None] - torch.arange(length)
        self.register_buffer("distances", torch.where(distances < 0, length, distances).flatten(), persistent=False)

    def weights(self) -> Tensor:
        """[HEADS, clicks, clicks]. A later click has none."""
        by_distance = functional.pad(self.reach.softmax(1), (0, 1))
        return by_distance.index_select(1, self.distances).view(HEADS, -1, self.reach.shape[1])

    def forward(self, clicks: Tensor, mix: Mix, first: int = 0) -> Tensor:
        """What to add to the clicks from `first` on."""
        clicks = self.norm(clicks)
        mixed = mix(self.value(clicks), self.weights()[:, first:])
        return self.out(mixed * functional.silu(self.gate(clicks[:, first:])))


class Body(nn.Module):
    """From the vectors of clicks, oldest first, to a vector for what follows each."""

    def __init__(self, length: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.length, self.drop = length, nn.Dropout(dropout)
        self.lower, self.upper = Layer(length), Layer(length)
        self.deep = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))

    def forward(self, clicks: Tensor, mix: Mix, first: int = 0) -> Tensor:
        clicks = self.drop(clicks)
        clicks = clicks + self.drop(self.lower(clicks, mix))
        clicks = clicks[:, first:] + self.drop(self.upper(clicks, mix, first))
        return self.out(clicks + self.drop(self.deep(clicks)))


class Reader(nn.Module):
    """The user's side, as served: from the places of the latest clicks, padded on the left, to one vector.

    An ad's vector is the sum over its kinds of feature of their mean row of `table`, whose last column is a bias.
    `clicked` holds the vocabulary's vectors, standardised, and `places` each known ad's place in it.
    """

    table: Tensor
    clicked: Tensor
    places: Tensor

    def __init__(self, body: Body, table: Tensor, clicked: Tensor, places: Tensor) -> None:
        super().__init__()
        self.body = body
        for name, tensor in (("table", table), ("clicked", clicked), ("places", places)):
            self.register_buffer(name, tensor)

    def forward(self, history: Tensor) -> Tensor:
        present = (history != PADDING).float()

        def mix(values: Tensor, weights: Tensor) -> Tensor:
            values = (values * present[:, :, None]).transpose(1, 2).split(WIDTH // HEADS, 1)
            heads = torch.stack([part @ own.T for part, own in zip(values, weights, strict=True)], 1)
            totals = functional.linear(present, weights.flatten(0, 1)).unflatten(1, (HEADS, 1, -1))
            return (heads / totals.clamp(min=1e-20)).flatten(1, 2).transpose(1, 2)

        clicks = functional.embedding(history, self.clicked)
        return self.body(clicks, mix, self.body.length - 1)[:, 0] * present[:, -1:]


def packed_mix(owners: Tensor) -> Mix:
    """For rows that hold several users' clicks end to end. `owners` [n, clicks] tells them apart, and is sorted."""
    same = (owners[:, :, None] == owners[:, None, :]).float()

    def mix(values: Tensor, weights: Tensor) -> Tensor:
        totals = torch.einsum("nij,hij->nih", same, weights)[..., None]
        mixed = (weights * same[:, None]) @ values.unflatten(2, (HEADS, -1)).transpose(1, 2)
        return (mixed.transpose(1, 2) / totals).flatten(2)

    return mix


def standardise(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, (WIDTH,))
