"""How the fields' tables learn. A step costs what its batch touches, however large the vocabularies are."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot, count_columns, locate

# Adagrad's rates fall with the number of fields, whose steps add up in the logit: at a flat 0.1, DeepFM lost 0.02 AUC
# on Criteo's 52 slots. These and the priors' precisions were chosen on validation rows of Criteo, Avazu and MovieLens.
_WEIGHT_RATE, _WEIGHT_PRIOR = 0.5, 10.0  # of a first-order weight; over the root of the number of fields
_VECTOR_RATE, _VECTOR_PRIOR = 1.1, 30.0  # over the number of fields, since vectors meet in pairs
_FASTEST_VECTOR_RATE = 0.15
_FIRST_SQUARES = 1.0  # Adagrad starts from here, so that a value's first rows move it in proportion to their gradient


class Rows(nn.Module):
    """Numbers the rows of all tables end to end, and counts how often the log uses each."""

    columns: Tensor
    fields: Tensor
    firsts: Tensor
    offsets: Tensor
    averaged: Tensor
    counts: Tensor

    def __init__(self, slots: Sequence[Slot]) -> None:
        super().__init__()
        self.sizes = [slot.size or 1 for slot in slots]
        self.starts = [0, *accumulate(self.sizes)][:-1]
        before = [0, *accumulate(count_columns(slots))]
        widths = torch.tensor([slot.width for slot in slots])
        fields = torch.repeat_interleave(widths)
        buffers = {
            "columns": torch.cat([torch.arange(at.start, at.stop) + before[source] for source, at in locate(slots)]),
            "fields": fields,
            "firsts": widths.cumsum(0) - widths,
            "offsets": torch.tensor(self.starts, dtype=torch.int32)[fields],
            "averaged": torch.tensor([slot.width > 1 and slot.pooling == "mean" for slot in slots]),
            "counts": torch.zeros(sum(self.sizes), dtype=torch.int64),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(
        self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each column, in the fields' order, as a row and its weight: a number's is its value, and padding's 0."""
        blanks = [torch.zeros_like(numbers, dtype=torch.int32) for numbers in (user_numbers, ad_numbers)]
        ids = torch.cat([user_ids, blanks[0], ad_ids, blanks[1]], 1).index_select(1, self.columns)
        weights = torch.cat([user_ids != 0, user_numbers, ad_ids != 0, ad_numbers], 1).index_select(1, self.columns)
        return ids + self.offsets, weights

    def pooled(self, weights: Tensor) -> Tensor:
        """The columns' weights, divided so that they sum to 1 in each field that is pooled by its mean."""
        lengths = weights.new_zeros(len(weights), len(self.sizes)).index_add_(1, self.fields, weights)
        return weights / lengths.where(self.averaged, 1).clamp(min=1).index_select(1, self.fields)

    def count(self, inputs: Sequence[Tensor]) -> None:
        rows, times = self(*inputs)[0].unique(return_counts=True)
        self.counts[rows] += times


class SparseTable(nn.Module):
    """Stands in for a `FieldEmbeddings` during training, as one table with its own row-wise Adagrad.

    Each row has a Gaussian prior, which the log pays once an epoch, shared among the rows that use it. So a rare
    value stays near zero and a common one is free, with one setting for logs of any length.
    """

    weight: Tensor
    squares: Tensor

    def __init__(self, embeddings: FieldEmbeddings, rows: Rows, regularization: float) -> None:
        super().__init__()
        self.rows, self.summed, self._regularization = rows, embeddings.summed, regularization
        # Columns that learn together: a first-order weight, the rest of a vector, or both.
        direct, fields = int(embeddings.first_order), len(rows.sizes)
        groups = [
            (slice(0, direct), _WEIGHT_RATE / fields**0.5, _WEIGHT_PRIOR),
            (slice(direct, embeddings.dim), min(_VECTOR_RATE / fields, _FASTEST_VECTOR_RATE), _VECTOR_PRIOR),
        ]
        self._groups = [group for group in groups if group[0].stop > group[0].start]
        self.register_buffer("weight", torch.cat([weight.detach() for weight in embeddings.parameters()]))
        self.register_buffer("squares", torch.full([len(self._groups), len(self.weight)], _FIRST_SQUARES))
        for parameter, part in zip(embeddings.parameters(), self.weight.split(rows.sizes), strict=True):
            parameter.data = part  # so that the tables are not held twice
        self._used: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        rows, weights = self.rows(user_ids, user_numbers, ad_ids, ad_numbers)  # [n, columns]
        (n, columns), fields = rows.shape, len(self.rows.sizes)
        if columns > fields and not self.summed:
            weights = self.rows.pooled(weights)
        table = self.weight
        if self.training:
            touched, rows, times = rows.unique(return_inverse=True, return_counts=True)
            table = table.index_select(0, touched).requires_grad_()
            self._used.append((touched.long(), times, table))
        bags = (torch.arange(0, n * columns, columns, device=rows.device)[:, None] + self.rows.firsts).to(rows.dtype)
        vectors = nn.functional.embedding_bag(
            rows.flatten(), table, bags.flatten(), mode="sum", per_sample_weights=weights.flatten()
        )
        return vectors.view(n, fields, -1)

    @torch.no_grad()
    def step(self, pace: float) -> None:
        """Update the rows that were used, from the gradient of the batch's summed loss."""
        for touched, times, table in self._used:
            if table.grad is None:
                continue
            pull = (self._regularization * times / torch.maximum(times, self.rows.counts[touched]))[:, None]
            for squares, (columns, rate, prior) in zip(self.squares, self._groups, strict=True):
                gradient = table.grad[:, columns]
                squares[touched] = summed = squares[touched] + gradient.square().mean(1)
                rates = (rate * pace * summed.rsqrt())[:, None]
                # Dividing, unlike a gradient step on the prior, cannot overshoot zero.
                table[:, columns].sub_(rates * gradient).div_(1 + rates * prior * pull)
            self.weight[touched] = table
        self._used.clear()

    def write_to(self, embeddings: FieldEmbeddings) -> None:
        for parameter, part in zip(embeddings.parameters(), self.weight.split(self.rows.sizes), strict=True):
            parameter.data = part.to("cpu", copy=True)
