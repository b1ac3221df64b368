"""A low-rank model of clicks: the sum of the user's fields' vectors against the sum of the ad's."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot
from towers.ctr.models import ClickModel

WIDTH = 16  # of a value's vector, whose first element is its bias


class FactorModel(ClickModel):
    def __init__(self, slots: Sequence[Slot]) -> None:
        super().__init__()
        self.embeddings, self.bias = FieldEmbeddings(slots, WIDTH), nn.Parameter(torch.zeros(1))

    @classmethod
    def of(cls, slots: Sequence[Slot], tensors: Mapping[str, Tensor]) -> "FactorModel":
        """A model in eval mode, around these very tensors."""
        with torch.device("meta"):
            model = cls(slots)
        model.load_state_dict(tensors, assign=True)
        return model.eval().requires_grad_(False)

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        vectors = self.embeddings(user_ids, user_numbers, ad_ids, ad_numbers)  # [n, fields, WIDTH]
        sides = [torch.zeros_like(vectors[:, 0])] * 2
        for slot, vector in zip(self.embeddings.slots, vectors.unbind(1), strict=True):
            sides[slot.ad] = sides[slot.ad] + vector
        return match(*sides) + self.bias

    def intercept(self) -> Tensor:
        return self.bias

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiply every logit by it."""
        self.bias.mul_(factor)
        for slot, table in zip(self.embeddings.slots, self.embeddings.tables, strict=True):
            cast(nn.Embedding, table).weight[:, : 1 if slot.ad else WIDTH] *= factor

    def biases(self, slot: int) -> Tensor:
        """Of each id of that field. A change to them changes the model."""
        return cast(nn.Embedding, self.embeddings.tables[slot]).weight.data[:, 0]


def match(users: Tensor, ads: Tensor) -> Tensor:
    """Both biases, and the inner product of the rest."""
    return users[:, 0] + ads[:, 0] + (users[:, 1:] * ads[:, 1:]).sum(1)
