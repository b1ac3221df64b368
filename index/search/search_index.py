"""The two plans behind one interface."""

from pathlib import Path
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from index.search.queries import Hits, Plan, Queries


class SearchIndex:
    def __init__(self, vectors: np.ndarray, matrix: scipy.sparse.csr_array, device: torch.device) -> None:
        self._vectors, self._device = np.array(vectors, np.float32), device
        ones = np.ones(len(matrix.indices), np.float32)
        self._matrix = scipy.sparse.csr_array((ones, matrix.indices, matrix.indptr), shape=matrix.shape)
        self.size, self.dim = self._vectors.shape
        self.backends = {"hitmatch": "scipy", "scan": "torch"}

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        return cls(np.load(folder / "vectors.npy"), scipy.sparse.load_npz(folder / "matrix.npz"), device)

    @classmethod
    def from_arrays(cls, vectors: np.ndarray, matrix: scipy.sparse.csr_array, device: torch.device) -> Self:
        return cls(vectors, matrix, device)

    def scores(self, queries: Queries) -> Tensor:
        shape = (len(queries), self._matrix.shape[1])
        weights = scipy.sparse.csr_array((queries.weights, queries.features, queries.offsets), shape=shape)
        dense = queries.vectors.astype(np.float64) @ self._vectors.T + (self._matrix @ weights.T).T.toarray()
        return torch.from_numpy(dense.astype(np.float32)).to(self._device)

    def search(
        self, queries: Queries, k: int, *, plan: Plan, mask: Tensor | None = None, boost: Tensor | None = None
    ) -> Hits:
        scores = self.scores(queries)
        if boost is not None and queries.boost_weights is not None:
            scores += torch.from_numpy(queries.boost_weights).to(self._device)[:, None] * boost
        if mask is not None:
            row = torch.arange(self.size, device=self._device)
            scores = scores.masked_fill((mask[:, row // 32] >> (row % 32)) & 1 == 0, -torch.inf)
        scores, rows = torch.nn.functional.pad(scores, (0, k), value=-torch.inf).sort(descending=True, stable=True)
        scores, rows = scores[:, :k].contiguous(), rows[:, :k]
        return Hits(rows.masked_fill(scores == -torch.inf, -1), scores, ["exact"] * len(queries))

    def vector(self, row: int) -> np.ndarray:
        return self._vectors[row].copy()

    def has_features(self, row: int, features: np.ndarray) -> np.ndarray:
        return np.isin(features, self._matrix.indices[self._matrix.indptr[row] : self._matrix.indptr[row + 1]])
