"""From a ranker's four inputs to one vector for each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor, nn

# Near zero, so that a value which training has hardly seen says next to nothing.
_INITIAL_SPREAD = 1e-3


@dataclass(frozen=True)
class Slot:
    """What a model knows of one field. Within each input, fields take their columns in the order of the slots."""

    size: int  # rows of its table, of which row 0 is the padding and stays zero; 0 for a number
    width: int = 1  # columns of ids; the vectors of several are pooled
    pooling: Literal["mean", "sum"] = "mean"
    ad: bool = False  # read from the ad's inputs, and not from the user's


def count_columns(slots: Sequence[Slot]) -> tuple[int, int, int, int]:
    """The widths of `user_ids`, `user_numbers`, `ad_ids` and `ad_numbers`."""
    widths = [0, 0, 0, 0]
    for slot in slots:
        widths[_input_of(slot)] += slot.width
    return widths[0], widths[1], widths[2], widths[3]


def example_inputs(slots: Sequence[Slot], rows: int, *, seed: int = 0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Random valid inputs, with padding in the pooled fields."""
    generator = torch.Generator().manual_seed(seed)
    parts = [[torch.empty(rows, 0, dtype=dtype)] for dtype in (torch.int32, torch.float32) * 2]
    for slot in slots:
        if slot.size:
            values = torch.randint(slot.size, (rows, slot.width), generator=generator, dtype=torch.int32)
            if slot.width > 1:
                values *= torch.arange(slot.width) < torch.randint(slot.width + 1, (rows, 1), generator=generator)
        else:
            values = torch.randn(rows, 1, generator=generator)
        parts[_input_of(slot)].append(values)
    user_ids, user_numbers, ad_ids, ad_numbers = (torch.cat(columns, 1) for columns in parts)
    return user_ids, user_numbers, ad_ids, ad_numbers


def locate(slots: Sequence[Slot]) -> list[tuple[int, slice]]:
    """For each field, which of the four inputs holds it, and in which columns."""
    taken, places = [0, 0, 0, 0], []
    for slot in slots:
        source = _input_of(slot)
        places.append((source, slice(taken[source], taken[source] + slot.width)))
        taken[source] += slot.width
    return places


def regroup(inputs: Sequence[Tensor], given: Sequence[Slot], wanted: Sequence[Slot], which: int) -> Tensor:
    """Input number `which` as the slots `wanted` lay it out, from inputs that the slots `given` lay out."""
    if given == wanted:
        return inputs[which]
    places = [place for place, slot in zip(locate(given), wanted, strict=True) if _input_of(slot) == which]
    return torch.cat([inputs[source][:, columns] for source, columns in places or [(which, slice(0))]], 1)


def _input_of(slot: Slot) -> int:
    return 2 * slot.ad + (slot.size == 0)


class FieldEmbeddings(nn.Module):
    """One table for each field. Assigning `slots` moves fields between the inputs, and leaves the weights alone."""

    def __init__(self, slots: Sequence[Slot | int], dim: int, *, summed: bool = False) -> None:
        """An integer is a categorical field's table size. `summed` makes every pooled field a sum."""
        super().__init__()
        self.slots = tuple(slot if isinstance(slot, Slot) else Slot(slot) for slot in slots)
        self.dim, self.summed = dim, summed
        self.first_order = dim == 1  # tells training that each vector's first element goes straight to the logit
        self.tables = nn.ModuleList(_table(slot, dim) for slot in self.slots)

    def forward(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        inputs, vectors = (user_ids, user_numbers, ad_ids, ad_numbers), []
        for slot, table, (source, columns) in zip(self.slots, self.tables, locate(self.slots), strict=True):
            if slot.size == 0:
                vector = inputs[source][:, columns] * cast(nn.Embedding, table).weight
            elif slot.width == 1:
                vector = table(inputs[source][:, columns.start])
            else:
                ids = inputs[source][:, columns]
                vector = table(ids).sum(1)
                if slot.pooling == "mean" and not self.summed:
                    vector = vector / (ids != 0).sum(1, keepdim=True).clamp(min=1)
            vectors.append(vector)
        return torch.stack(vectors, 1)  # [n, fields, dim]


def _table(slot: Slot, dim: int) -> nn.Embedding:
    """A number's table is its one vector."""
    weight = torch.randn(slot.size or 1, dim).mul_(_INITIAL_SPREAD)
    if slot.size:
        weight[0] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=0 if slot.size else None)
