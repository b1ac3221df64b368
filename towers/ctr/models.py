"""DCN, DCNv2, Wide&Deep and DeepFM. Each is built from its slots, or from table sizes alone."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot
from towers.ctr.layers import MatrixCross, MixtureCross, VectorCross, perceptron

STRUCTURES = ("parallel", "stacked", "stacked_parallel", "crossnet_only")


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


class DCNv2(ClickModel):
    """A matrix cross network, or with `experts` a low-rank mixture, with an MLP beside it, on it, or both."""

    def __init__(
        self,
        slots: Sequence[Slot | int],
        *,
        dim: int = 16,
        hidden: Sequence[int] = (256, 256, 256),
        cross_layers: int = 3,
        structure: str = "parallel",
        stacked_hidden: Sequence[int] | None = None,  # of the MLP on the cross network; by default `hidden`
        experts: int = 0,
        rank: int = 32,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if structure not in STRUCTURES:
            raise ValueError(f"unknown structure {structure!r}: use one of {', '.join(STRUCTURES)}")
        width = len(slots) * dim
        mlp = partial(perceptron, width, head=False, activation=activation, batch_norm=batch_norm, dropout=dropout)
        above = (hidden if stacked_hidden is None else stacked_hidden) if "stacked" in structure else ()
        self.embeddings = FieldEmbeddings(slots, dim)
        self.cross = MixtureCross(width, cross_layers, rank, experts) if experts else MatrixCross(width, cross_layers)
        self.stacked = mlp(above)
        self.deep = mlp(hidden) if "parallel" in structure else None
        self.head = nn.Linear([width, *above][-1] + (0 if self.deep is None else [width, *hidden][-1]), 1)
        if not above:
            _start_linear(self.embeddings, self.head)

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        x0 = self.embeddings(user_ids, user_numbers, ad_ids, ad_numbers).flatten(1)
        x = self.stacked(self.cross(x0))
        return self.head(x if self.deep is None else torch.cat([x, self.deep(x0)], 1)).squeeze(1)

    def intercept(self) -> Tensor:
        return self.head.bias


class DCN(ClickModel):
    """A vector cross network beside an MLP."""

    def __init__(
        self,
        slots: Sequence[Slot | int],
        *,
        dim: int = 16,
        hidden: Sequence[int] = (256, 256, 256),
        cross_layers: int = 3,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        width = len(slots) * dim
        self.embeddings = FieldEmbeddings(slots, dim)
        self.cross = VectorCross(width, cross_layers)
        self.deep = perceptron(width, hidden, head=False, activation=activation, batch_norm=batch_norm, dropout=dropout)
        self.head = nn.Linear(width + (hidden[-1] if hidden else 0), 1)
        _start_linear(self.embeddings, self.head)

    def logits(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        x0 = self.embeddings(user_ids, user_numbers, ad_ids, ad_numbers).flatten(1)
        x = self.cross(x0)
        return self.head(torch.cat([x, self.deep(x0)], 1) if self.deep else x).squeeze(1)

    def intercept(self) -> Tensor:
        return self.head.bias


class WideDeep(ClickModel):
    """One weight for each value, beside an MLP."""

    def __init__(
        self,
        slots: Sequence[Slot | int],
        *,
        dim: int = 16,
        hidden: Sequence[int] = (256, 256, 256),
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        width = len(slots) * dim
        self.embeddings = FieldEmbeddings(slots, dim)
        self.wide = FieldEmbeddings(slots, 1, summed=True)
        self.deep = perceptron(width, hidden, head=True, activation=activation, batch_norm=batch_norm, dropout=dropout)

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


def _start_linear(embeddings: FieldEmbeddings, head: nn.Linear) -> None:
    """Make a cross network start as logistic regression on each vector's first element.

    From a random head it must first grow that path, and on a short log it overfits before it has.
    """
    head.weight.data[0, : len(embeddings.slots) * embeddings.dim : embeddings.dim] = 1
    embeddings.first_order = True


MODELS: dict[str, type[ClickModel]] = {"dcn": DCN, "dcnv2": DCNv2, "widedeep": WideDeep, "deepfm": DeepFM}
