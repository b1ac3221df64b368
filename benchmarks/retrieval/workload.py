"""The `ads-N` workload: clustered vectors, and one Zipf-distributed value in each of 32 fields."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from index.search import Queries

FIELDS, DIM, CENTRES, DRAWS = 32, 128, 1024, 8
_ZIPF = 0.8
_USER_LENGTH = 4
_CHUNK = 1 << 16


@dataclass(frozen=True)
class AdVectors:
    """The ads' vectors as a matrix that makes each slice of rows when it is read, so that 100M need no room."""

    centres: Tensor
    shape: tuple[int, int]
    seed: int

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        first = start - start % _CHUNK
        made = [draw_vectors(self.centres, _CHUNK, self.seed + at) for at in range(first, stop, _CHUNK)]
        return torch.cat(made)[start - first : stop - first]


def draw_vectors(centres: Tensor, count: int, seed: int) -> Tensor:
    device = centres.device
    random = torch.Generator(device).manual_seed(seed)
    noise = torch.randn((count, DIM), generator=random, device=device)
    chosen = torch.randint(len(centres), (count,), generator=random, device=device)
    return torch.nn.functional.normalize(noise.add_(centres[chosen]))


class Workload:
    """`size` ads, made on the device. Ad `i` has the features `features[i]`."""

    def __init__(self, size: int, device: torch.device, *, clustered: bool = True, seed: int = 0) -> None:
        self.size, self.device = size, device
        self._random = torch.Generator(device).manual_seed(seed)
        self._centres = torch.randn((CENTRES, DIM), generator=self._random, device=device) * clustered
        self.vectors = AdVectors(self._centres, (size, DIM), seed + 1)
        self._field_sizes = np.geomspace(64, max(size // 2, 64), FIELDS).round().astype(int).tolist()
        self.columns = sum(self._field_sizes)
        self._shares = (
            torch.arange(1, self._field_sizes[-1] + 1, dtype=torch.float64, device=device).pow_(-_ZIPF).cumsum(0)
        )
        self.features = self._draw_features(size, self._random)

    def _draw_features(self, count: int, random: torch.Generator) -> Tensor:
        features, first = torch.empty((count, FIELDS), dtype=torch.int32, device=self.device), 0
        for field, values in enumerate(self._field_sizes):
            shares = self._shares[:values]
            uniform = torch.rand(count, generator=random, dtype=torch.float64, device=self.device)
            features[:, field] = first + torch.searchsorted(shares, uniform.mul_(shares[-1]), out_int32=True)
            first += values
        return features

    def indptr(self) -> Tensor:
        return torch.arange(0, FIELDS * self.size + 1, FIELDS, device=self.device)

    def arrays(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The vectors and the matrix on the host, as a user would bring them."""
        vectors = np.empty((self.size, DIM), np.float32)
        for start in range(0, self.size, _CHUNK):
            vectors[start : start + _CHUNK] = self.vectors[start : start + _CHUNK].cpu().numpy()
        indices = self.features.cpu().numpy().ravel()
        indptr = self.indptr().cpu().numpy().astype(np.int32 if len(indices) < 2**31 else np.int64)
        ones = np.ones(len(indices), np.float32)
        return vectors, scipy.sparse.csr_array((ones, indices, indptr), shape=(self.size, self.columns))

    def queries(self, count: int, *, seed: int = 0, weight_scale: float = 1.0) -> Queries:
        """Users made as the ads are, each with eight draws from every field."""
        random = torch.Generator(self.device).manual_seed(2**31 + 2 * seed)
        drawn = self._draw_features(count * DRAWS, random).cpu().numpy().reshape(count, -1)
        features = [np.unique(row).astype(np.int64) for row in drawn]
        offsets = np.cumsum([0, *map(len, features)])
        weights = np.random.default_rng(seed).normal(0.05, 0.1, offsets[-1]) * weight_scale
        vectors = _USER_LENGTH * draw_vectors(self._centres, count, 2**31 + 2 * seed + 1).cpu().numpy()
        return Queries(vectors, offsets, np.concatenate(features), weights.astype(np.float32))
