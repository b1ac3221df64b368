"""The log likelihood of clicks under a factor model whose weights are uncertain, and its slopes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from towers.ctr.factors import match

# Variances count for this share in the likelihood. In full, they prune weak factors that are real.
_TEMPERING = 0.4


class Bags(NamedTuple):
    """A sparse matrix, as `embedding_bag` multiplies by it."""

    columns: Tensor
    offsets: Tensor
    values: Tensor
    squares: Tensor

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> "Bags":
        return cls(*map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data, matrix.data**2)))

    def times(self, table: Tensor, *, squared: bool = False) -> Tensor:
        values = self.squares if squared else self.values
        return functional.embedding_bag(self.columns, table, self.offsets, mode="sum", per_sample_weights=values)


class Likelihood:
    """`sides` are [rows, features]. The weights of the user's features come first, and then the ad's."""

    def __init__(self, sides: Sequence[scipy.sparse.csr_array], labels: Tensor) -> None:
        self._by_row = [Bags.of(side) for side in sides]
        self._by_feature = [Bags.of(side.T.tocsr()) for side in sides]
        self._sizes, self._labels = [side.shape[1] for side in sides], labels

    def slopes(self, means: Tensor, variances: Tensor, intercept: float) -> tuple[Tensor, Tensor, float]:
        """Its gradient and curvature in each mean, and Newton's step for the intercept."""
        vectors = [bags.times(part) for bags, part in zip(self._by_row, means.split(self._sizes), strict=True)]
        sides = zip(self._by_row, variances.split(self._sizes), strict=True)
        spreads = [bags.times(part, squared=True) for bags, part in sides]  # the variances of `vectors`
        logits = match(*vectors) + intercept
        logit_variance = spreads[0][:, 0] + spreads[1][:, 0]
        for vector, spread in zip(vectors, spreads, strict=True):
            vector[:, 0] = 1  # what the other side's bias is multiplied by
            spread[:, 0] = 0
        squares = [spread.addcmul(vector, vector) for vector, spread in zip(vectors, spreads, strict=True)]
        logit_variance += (squares[0] * spreads[1]).addcmul_(spreads[0], vectors[1].square()).sum(1)
        flattening = (1 + math.pi / 8 * _TEMPERING * logit_variance).rsqrt()  # the probit approximation
        chances = (logits * flattening).sigmoid()
        errors = (self._labels - chances)[:, None]
        weights = (chances * (1 - chances) * flattening)[:, None]
        gradients, curvatures = [], []
        for own, other in ((0, 1), (1, 0)):
            slopes = (spreads[other] * vectors[own]).mul_(-_TEMPERING * weights).addcmul_(errors, vectors[other])
            gradients.append(self._by_feature[own].times(slopes))
            curvatures.append(self._by_feature[own].times(weights * squares[other], squared=True))
        return torch.cat(gradients), torch.cat(curvatures), float(errors.sum() / (weights.sum() + 1))
