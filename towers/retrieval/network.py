"""The retrieval model as PyTorch: two towers, IPNN and HitMatch's gate."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.nn import functional

from towers.retrieval.bags import Bags, sum_bags
from towers.retrieval.crosses import CENTRES, COLUMNS, FLOORS, PACES

GATE_WIDTH = 16
POOLS = 2 * PACES  # the history, at each pace, as its ads' ids and as their fields
FAINT = 0.15  # a fading count below this is left out of its pool
POPULARITY = 0.7  # the weight of the counted popularity; the learned appeal corrects it
DROPOUT = 0.4  # of the user's fields. MovieLens's validation loss was 5.519 at 0.2, and 5.497 at 0.5
BY_ROW = ("table", "appeal", "popularity", "trend", "habit")  # the tensors that `Inputs.rows` indexes


@dataclass(frozen=True)
class Shape:
    """All that is needed to build a `Network`."""

    width: int  # of every embedding
    tower_dim: int
    ipnn_rank: int  # 0 leaves IPNN out
    hitmatch: bool
    kinds: int  # of ad feature
    embedded: int  # how many ad features have an embedding
    user_sizes: list[int]  # the rows of each user field's table
    user_widths: list[int]  # the ids that each user field has in a row

    @property
    def dim(self) -> int:
        return self.tower_dim + self.ipnn_rank * self.width


class Network(nn.Module):
    """Row 0 of the table stands for every feature that has no embedding, and is never given a weight."""

    popularity: Tensor
    trend: Tensor
    user_starts: Tensor
    user_members: Tensor
    floors: Tensor
    centres: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        user_fields = len(shape.user_sizes) + POOLS
        self.table = nn.Parameter(0.1 * torch.randn(shape.embedded + 1, width))
        self.appeal = nn.Parameter(torch.zeros(shape.embedded + 1, 1))
        # Counted, not learned: gradient steps would take long to get there, and longer to follow the latest clicks.
        self.register_buffer("popularity", torch.zeros(shape.embedded + 1, 1))
        self.register_buffer("trend", torch.zeros(shape.embedded + 1, 1))
        self.habit = nn.Parameter(torch.zeros(shape.embedded + 1))  # how far a click on the feature foretells another
        self.user_table = nn.Parameter(torch.zeros(sum(shape.user_sizes), width))
        self.user_tower = Tower(user_fields * width, shape.dim, shape.tower_dim - 1)
        self.ad_tower = Tower(shape.kinds * width, width, shape.tower_dim - 1)
        # IPNN's weight for each pair of fields is user_mix.T @ ad_mix.
        self.user_mix = nn.Parameter(0.3 * torch.randn(shape.ipnn_rank, user_fields))
        self.ad_mix = nn.Parameter(torch.randn(shape.ipnn_rank, shape.kinds))
        self.gate_in = nn.Parameter(0.1 * torch.randn(shape.kinds, COLUMNS, GATE_WIDTH))
        self.gate_bias = nn.Parameter(torch.full((shape.kinds, GATE_WIDTH), 0.3))
        self.gate_habit = nn.Parameter(torch.randn(shape.kinds, GATE_WIDTH))
        self.gate_out = nn.Parameter(torch.zeros(shape.kinds, GATE_WIDTH))
        field = np.arange(len(shape.user_sizes)).repeat(shape.user_widths)  # of each id in a row
        starts = np.cumsum([0, *shape.user_sizes])[field]
        members = field == np.arange(len(shape.user_sizes))[:, None]
        self.register_buffer("user_starts", torch.from_numpy(starts), persistent=False)
        self.register_buffer("user_members", torch.from_numpy(members).float(), persistent=False)
        self.register_buffer("floors", torch.tensor(FLOORS), persistent=False)
        self.register_buffer("centres", torch.tensor(CENTRES), persistent=False)

    def appeals(self) -> Tensor:
        """[rows, 1]."""
        return self.appeal + POPULARITY * self.popularity + self.trend

    def embed_ads(self, bags: Bags, appeals: Tensor | None = None) -> Tensor:
        """[ads, dim]. The first component is the ad's appeal to everyone, and the user's is 1.

        A trained network's `appeals` are worth keeping, since they take a pass over every row.
        """
        kinds = self.shape.kinds
        fields = sum_bags(self.table, bags).view(-1, kinds, self.shape.width)
        appeal = sum_bags(self.appeals() if appeals is None else appeals, bags).view(-1, kinds).sum(1, keepdim=True)
        return torch.cat([appeal, self.ad_tower(fields.flatten(1)), _mixed(self.ad_mix, fields)], 1)

    def embed_users(self, ids: Tensor, pools: Bags) -> Tensor:
        """[users, dim], from the encoded fields, and from `POOLS` bags of each history."""
        shares = self.user_members * (ids > 0)[:, None, :]
        shares = shares / shares.sum(2, keepdim=True).clamp(min=1)
        values = self.user_table.index_select(0, (ids + self.user_starts).flatten())
        profile = shares @ values.view(*ids.shape, self.shape.width)
        fields = torch.cat([profile, sum_bags(self.table, pools).view(len(ids), POOLS, -1)], 1)
        fields = functional.dropout(fields, DROPOUT, self.training)
        return torch.cat(
            [fields.new_ones(len(ids), 1), self.user_tower(fields.flatten(1)), _mixed(self.user_mix, fields)], 1
        )

    def weigh(self, kinds: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
        """HitMatch's weights, [blocks, entries]. The entries of a block are of one kind, and each kind has its gate."""
        gates = self.gate_bias - self.centres @ self.gate_in, self.gate_in, self.gate_habit, self.gate_out
        bias, first, habit, last = (part.index_select(0, kinds) for part in gates)
        habits = self.habit.index_select(0, rows.flatten()).view(len(rows), 1, rows.shape[1])
        hidden = first.mT @ (counts + self.floors[:, None]).log_()  # [blocks, GATE_WIDTH, entries]
        hidden.baddbmm_(torch.stack([habit, bias], 2), torch.cat([habits, torch.ones_like(habits)], 1))
        return (last[:, None] @ hidden.relu_()).squeeze(1)


class Tower(nn.Module):
    """A linear map, and one hidden layer beside it."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.sizes = [outputs, hidden]
        self.first, self.second = nn.Linear(inputs, outputs + hidden), nn.Linear(hidden, outputs, bias=False)

    def forward(self, fields: Tensor) -> Tensor:
        linear, hidden = self.first(fields).split(self.sizes, 1)
        return linear + self.second(hidden.relu())


def bags_of(matrix: scipy.sparse.csr_array, rows: np.ndarray, kinds: np.ndarray, kind_count: int) -> Bags:
    """A bag for each ad and kind, whose values share a weight of 1. `rows` and `kinds` follow `matrix.indices`."""
    ads = matrix.shape[0]
    bag = np.arange(ads).repeat(np.diff(matrix.indptr)) * kind_count + kinds
    kept = rows > 0
    parts = rows[kept].astype(np.int64), bag[kept], 1 / np.bincount(bag)[bag[kept]].astype(np.float32)
    found, bags, weights = map(torch.from_numpy, parts)
    return Bags(found, bags, weights, ads * kind_count)


def _mixed(mix: Tensor, fields: Tensor) -> Tensor:
    return torch.einsum("rf,nfw->nrw", mix, fields).flatten(1)
