"""From the caller's vectors and matrix to what a searcher holds."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from kernels.search.contents import MOST_LISTS, NO_SPREAD, Lists
from kernels.search.faiss_index import train_centroids
from kernels.search.inverted_list import InvertedList, build_inverted_list
from kernels.search.vectors import Vectors, allocate_halves, chunk_rows, encode, to_halves
from towers.errors import InputError
from towers.progress import Progress, silent

FLAT_ROWS = 16_384  # up to here Faiss searches the rows themselves
_TRAINING_ROWS_PER_LIST = 64


class Matrix(Protocol):
    """An array, a memory map or a tensor: read a slice of rows at a time."""

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def read_vectors(source: Matrix, device: torch.device, progress: Progress = silent) -> Vectors:
    size, dim = source.shape
    halves, scales = allocate_halves(size, dim, device)
    for part in _chunks(size if dim else 0, dim, device):
        values = _tensor(source[part], device).float()
        if not math.isfinite(values.abs().max()):
            row = part.start + int(values.isfinite().all(1).byte().argmin())
            raise InputError(f"the vector in row {row} has NaN, infinity or a value too large for float32")
        halves[part, :dim], scales[part] = to_halves(values)
        progress("reading vectors", part.stop, size)
    return encode(size, dim, halves, scales)


def invert(matrix: scipy.sparse.csr_array, device: torch.device, order: Tensor | None = None) -> InvertedList:
    indptr, indices = _tensor(matrix.indptr, device), _tensor(matrix.indices[: matrix.indptr[-1]], device)
    return build_inverted_list(indptr, indices, matrix.shape[1], order)


def flat_lists(vectors: Vectors) -> Lists | None:
    if not vectors.size or not vectors.dim:
        return None
    rows = _pad(vectors.decode(slice(vectors.size), vectors.unit), vectors.width)
    return Lists(rows, torch.arange(vectors.size + 1, dtype=torch.int32, device=rows.device), None, NO_SPREAD)


def group_into_lists(vectors: Vectors, progress: Progress = silent) -> tuple[Vectors, Lists | None, Tensor]:
    """The vectors in list order, their lists, and the order: new row `i` is old row `order[i]`."""
    size, device = vectors.size, vectors.halves.device
    if size <= FLAT_ROWS or not vectors.dim:
        return vectors, flat_lists(vectors), torch.arange(size, device=device)
    count = min(math.isqrt(2 * size), MOST_LISTS)
    progress("training lists", 0, 0)
    chosen = torch.from_numpy(np.random.default_rng(0).choice(size, _TRAINING_ROWS_PER_LIST * count, replace=False))
    sample = vectors.decode(chosen.to(device), vectors.unit)
    centroids = torch.from_numpy(train_centroids(sample.cpu().numpy(), count, device)).to(device)

    owners, radii = torch.empty(size, dtype=torch.int64, device=device), centroids.new_empty(size)
    offsets = centroids.square().sum(1) / -2
    for part in _chunks(size, max(vectors.dim, count // 4), device):
        rows = vectors.decode(part, vectors.unit)
        owners[part] = torch.addmm(offsets, rows, centroids.T).max(1).indices
        radii[part] = rows.sub_(centroids[owners[part]]).norm(dim=1)
        progress("assigning lists", part.stop, size)
    directions = torch.nn.functional.normalize(sample - centroids[owners[chosen.to(device)]], eps=1e-30)
    spread = (directions.T @ directions / len(directions)).cpu().numpy()

    order = owners.argsort(stable=True)
    sizes = owners.bincount(minlength=count)
    starts = torch.nn.functional.pad(sizes[sizes > 0].cumsum(0), (1, 0)).int()
    return vectors.take(order), Lists(_pad(centroids[sizes > 0], vectors.width), starts, radii[order], spread), order


def _chunks(size: int, width: int, device: torch.device) -> Iterator[slice]:
    step = chunk_rows(width, device)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _pad(rows: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1])).contiguous()


def _tensor(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    if isinstance(values, np.ndarray):
        # Too large a value becomes infinity, which the caller refuses by its row.
        with np.errstate(over="ignore"):
            dtype = np.float32 if values.ndim == 2 else values.dtype
            values = torch.from_numpy(np.require(values, dtype, ["C", "W", "E"]))
    return values.to(device)
