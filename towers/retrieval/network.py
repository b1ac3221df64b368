"""The retrieval model as PyTorch: two towers, IPNN and HitMatch's gate."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.nn import functional

from towers.retrieval.crosses import COLUMNS, PACES, RECENT, Tallies, gate_inputs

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


class Bags(NamedTuple):
    """Weighted rows of a table, each with the number of the sum that it goes into."""

    rows: np.ndarray
    bags: np.ndarray
    weights: np.ndarray
    size: int


class Network(nn.Module):
    """Row 0 of the table stands for every feature that has no embedding, and is never given a weight."""

    popularity: Tensor
    trend: Tensor
    user_starts: Tensor
    user_members: Tensor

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

    def appeals(self) -> Tensor:
        """[rows, 1]."""
        return self.appeal + POPULARITY * self.popularity + self.trend

    def embed_ads(self, bags: Bags) -> Tensor:
        """[ads, dim]. The first component is the ad's appeal to everyone, and the user's is 1."""
        kinds = self.shape.kinds
        fields = self.sum_bags(self.table, bags).view(-1, kinds, self.shape.width)
        appeals = self.sum_bags(self.appeals(), bags)
        appeal = appeals.view(-1, kinds).sum(1, keepdim=True)
        return torch.cat([appeal, self.ad_tower(fields.flatten(1)), _mixed(self.ad_mix, fields)], 1)

    def embed_users(self, ids: np.ndarray, tallies: Tallies, rows: np.ndarray, kinds: np.ndarray) -> Tensor:
        """[users, dim], from the encoded fields and the history. `rows` and `kinds` are those of `tallies.features`."""
        values = self.tensor(ids)
        shares = self.user_members * (values > 0)[:, None, :]
        shares = shares / shares.sum(2, keepdim=True).clamp(min=1)
        profile = shares @ functional.embedding(values + self.user_starts, self.user_table)

        entries, paces = np.nonzero((tallies.counts[:, RECENT : RECENT + PACES] >= FAINT) & (rows > 0)[:, None])
        users, of_field = np.arange(len(ids)).repeat(np.diff(tallies.offsets))[entries], kinds[entries] > 0
        weights = tallies.counts[entries, RECENT + paces] / np.sqrt(tallies.totals[users, paces])
        weights[of_field] /= np.sqrt(max(self.shape.kinds - 1, 1))
        bags = Bags(rows[entries], users * POOLS + of_field * PACES + paces, weights, len(ids) * POOLS)
        pools = self.sum_bags(self.table, bags)

        fields = torch.cat([profile, pools.view(len(ids), POOLS, -1)], 1)
        fields = functional.dropout(fields, DROPOUT, self.training)
        return torch.cat(
            [fields.new_ones(len(ids), 1), self.user_tower(fields.flatten(1)), _mixed(self.user_mix, fields)], 1
        )

    def weigh(
        self, tallies: Tallies, rows: np.ndarray, kinds: np.ndarray, entries: np.ndarray
    ) -> tuple[np.ndarray, Tensor]:
        """These entries of the tallies in order of kind, and HitMatch's weight for each. Each kind has its own gate."""
        entries = entries[np.argsort(kinds[entries], kind="stable")]
        inputs = gate_inputs(tallies.counts.take(entries, 0))
        sizes = np.bincount(kinds[entries], minlength=self.shape.kinds).tolist()
        habits = self.habit.index_select(0, self.tensor(rows[entries]))
        weights = []
        for kind, (part, habit) in enumerate(zip(self.tensor(inputs).split(sizes), habits.split(sizes), strict=True)):
            hidden = torch.addmm(self.gate_bias[kind], part, self.gate_in[kind]).addr_(habit, self.gate_habit[kind])
            weights.append(hidden.relu_() @ self.gate_out[kind])
        return entries, torch.cat(weights)

    def sum_bags(self, table: Tensor, bags: Bags) -> Tensor:
        """Not `embedding_bag`, whose backward pass sorts, and takes twice as long on a CPU."""
        terms = table.index_select(0, self.tensor(bags.rows)).mul_(self.tensor(bags.weights).view(-1, 1))
        return table.new_zeros(bags.size, table.shape[1]).index_add_(0, self.tensor(bags.bags), terms)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64) if array.dtype == np.int32 else array).to(self.table.device)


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
    return Bags(rows[kept], bag[kept], 1 / np.bincount(bag)[bag[kept]].astype(np.float32), ads * kind_count)


def _mixed(mix: Tensor, fields: Tensor) -> Tensor:
    return torch.einsum("rf,nfw->nrw", mix, fields).flatten(1)
