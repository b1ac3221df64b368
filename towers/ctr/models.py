"""DCN, DCNv2, Wide&Deep and DeepFM. Each is built from its slots, or from table sizes alone.

The settings `mlp` are those of `perceptron`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot
from towers.ctr.layers import MatrixCross, MixtureCross, Perceptron, VectorCross, perceptron

STRUCTURES = ("parallel", "stacked", "stacked_parallel", "crossnet_only")
_DIM, _HIDDEN = 16, (256, 256, 256)
Slots = Sequence[Slot | int]


class ClickModel(nn.Module):
    """Ids are int32 [n, W] and numbers float32 [n, M]. Training reads `logits`, and serving the probabilities."""

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        return torch.sigmoid(self.logits(user_ids, user_numbers, ad_ids, ad_numbers))  # [n]

    def intercept(self) -> Tensor:
        """The parameter that is added to every logit."""
        raise NotImplementedError


class Shifted(ClickModel):
    """Gives any module of click probabilities an intercept, which calibration can move."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.bias = module, nn.Parameter(torch.zeros(1))

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        inputs = (user_ids, user_numbers, ad_ids, ad_numbers)
        if isinstance(self.module, ClickModel):
            return self.module.logits(*inputs) + self.bias
        return torch.logit(self.module(*inputs), eps=1e-7) + self.bias

    def intercept(self) -> Tensor:
        return self.bias


class CrossModel(ClickModel):
    """A cross network, with the MLP `stacked` on it and perhaps the MLP `deep` beside it."""

    def __init__(
        self, embeddings: FieldEmbeddings, cross: nn.Module, stacked: Perceptron, deep: Perceptron | None
    ) -> None:
        super().__init__()
        self.embeddings, self.cross, self.stacked, self.deep = embeddings, cross, stacked.layers, deep and deep.layers
        self.head = nn.Linear(stacked.width + (deep.width if deep else 0), 1)
        if not self.stacked:
            # It starts as logistic regression on each vector's first element. From a random head it must first grow
            # that path, and on a short log it overfits before it has.
            self.head.weight.data[0, : stacked.width : embeddings.dim] = 1
            embeddings.first_order = True

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        x0 = self.embeddings(user_ids, user_numbers, ad_ids, ad_numbers).flatten(1)
        x = self.stacked(self.cross(x0))
        return self.head(x if self.deep is None else torch.cat([x, self.deep(x0)], 1)).squeeze(1)

    def intercept(self) -> Tensor:
        return self.head.bias


class DCN(CrossModel):
    """A vector cross network beside an MLP."""

    def __init__(
        self, slots: Slots, *, dim: int = _DIM, hidden: Sequence[int] = _HIDDEN, cross_layers: int = 3, **mlp: Any
    ) -> None:
        width, embeddings = len(slots) * dim, FieldEmbeddings(slots, dim)
        cross = VectorCross(width, cross_layers)
        super().__init__(embeddings, cross, perceptron(width, ()), perceptron(width, hidden, **mlp) if hidden else None)


class DCNv2(CrossModel):
    """A matrix cross network, or with `experts` a low-rank mixture, with an MLP beside it, on it, or both."""

    def __init__(
        self,
        slots: Slots,
        *,
        dim: int = _DIM,
        hidden: Sequence[int] = _HIDDEN,
        cross_layers: int = 3,
        structure: str = "parallel",
        stacked_hidden: Sequence[int] | None = None,  # of the MLP on the cross network; by default `hidden`
        experts: int = 0,
        rank: int = 32,
        **mlp: Any,
    ) -> None:
        if structure not in STRUCTURES:
            raise ValueError(f"unknown structure {structure!r}: use one of {', '.join(STRUCTURES)}")
        width, embeddings = len(slots) * dim, FieldEmbeddings(slots, dim)
        cross = MixtureCross(width, cross_layers, rank, experts) if experts else MatrixCross(width, cross_layers)
        above = (hidden if stacked_hidden is None else stacked_hidden) if "stacked" in structure else ()
        stacked = perceptron(width, above, **mlp)
        super().__init__(
            embeddings, cross, stacked, perceptron(width, hidden, **mlp) if "parallel" in structure else None
        )


class WideDeep(ClickModel):
    """One weight for each value, beside an MLP."""

    def __init__(self, slots: Slots, *, dim: int = _DIM, hidden: Sequence[int] = _HIDDEN, **mlp: Any) -> None:
        super().__init__()
        self.embeddings = FieldEmbeddings(slots, dim)
        self.wide = FieldEmbeddings(slots, 1, summed=True)
        layers, width = perceptron(len(slots) * dim, hidden, **mlp)
        self.deep = layers.append(nn.Linear(width, 1))

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        inputs = (user_ids, user_numbers, ad_ids, ad_numbers)
        vectors = self.embeddings(*inputs)  # [n, fields, dim]
        return (self.explicit(self.wide(*inputs).sum(1), vectors) + self.deep(vectors.flatten(1))).squeeze(1)

    def explicit(self, first_order: Tensor, vectors: Tensor) -> Tensor:
        return first_order

    def intercept(self) -> Tensor:
        return self.deep[-1].get_parameter("bias")


class DeepFM(WideDeep):
    """Wide&Deep, plus the inner product of each pair of fields."""

    def explicit(self, first_order: Tensor, vectors: Tensor) -> Tensor:
        total = vectors.sum(1)
        return first_order + 0.5 * (total * total - (vectors * vectors).sum(1)).sum(1, keepdim=True)


MODELS: dict[str, type[ClickModel]] = {"dcn": DCN, "dcnv2": DCNv2, "widedeep": WideDeep, "deepfm": DeepFM}
