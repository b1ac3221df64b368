"""What a user would otherwise write, each in its best form: the inputs are made ready before the clock starts."""

import warnings
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad

from index.search import Queries
from kernels.search.faiss_index import load_faiss
from kernels.search.vectors import Vectors

IVF_LISTS, IVF_PROBES = 2048, 16
_ADD_ROWS = 1 << 20


class Peer(Protocol):
    hitmatch_name: str
    job_name: str

    def prepare(self, queries: Queries) -> Any: ...

    def hitmatch(self, prepared: Any) -> Any:
        """The sums, [ads] or [ads, queries]."""

    def job(self, prepared: Any, k: int) -> Any:
        """The best scores, [queries, k]."""


class TorchPeer:
    hitmatch_name, job_name = "cuSPARSE", "PyTorch, cuSPARSE"

    def __init__(self, vectors: Vectors, features: Tensor, columns: int) -> None:
        size, fields = features.shape
        self._vectors = vectors.decode(slice(size)).half()
        starts = torch.arange(0, size * fields + 1, fields, dtype=torch.int32, device=features.device)
        ones = torch.ones(size * fields, device=features.device)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # sparse tensors are "in beta"
            self._matrix = torch.sparse_csr_tensor(starts, features.view(-1), ones, (size, columns))

    def prepare(self, queries: Queries) -> tuple[Tensor, Tensor]:
        device = self._vectors.device
        weights = torch.zeros((self._matrix.shape[1], len(queries)), device=device)
        owners = np.repeat(np.arange(len(queries)), np.diff(queries.offsets))
        weights[queries.features, owners] = torch.from_numpy(queries.weights).to(device)
        return torch.from_numpy(queries.vectors).to(device).half(), weights.squeeze(1)

    def hitmatch(self, prepared: tuple[Tensor, Tensor]) -> Tensor:
        return self._matrix @ prepared[1]

    def job(self, prepared: tuple[Tensor, Tensor], k: int) -> Tensor:
        products = prepared[0] @ self._vectors.T
        return (products + self.hitmatch(prepared).view(len(self._vectors), -1).T).topk(k).values


class InvertedPeer:
    """PyTorch with an inverted list of its own: `index_add_` over each query's postings, which `cat` gathers."""

    hitmatch_name, job_name = "index_add_", "PyTorch, inverted list"

    def __init__(self, vectors: Vectors, features: Tensor, columns: int) -> None:
        size, fields = features.shape
        self._vectors = vectors.decode(slice(size)).half()
        self._rows = (features.view(-1).sort(stable=True).indices // fields).int()
        self._starts = pad(features.view(-1).bincount(minlength=columns).cumsum(0), (1, 0)).cpu().numpy()

    def prepare(self, queries: Queries) -> tuple[Tensor, Any]:
        return torch.from_numpy(queries.vectors).to(self._rows.device).half(), self._find_lists(queries)

    def hitmatch(self, prepared: tuple[Tensor, Any]) -> Tensor:
        sums = torch.zeros((len(prepared[0]), len(self._vectors)), device=self._rows.device)
        return self._add_postings(sums, prepared[1]).T

    def job(self, prepared: tuple[Tensor, Any], k: int) -> Tensor:
        return self._add_postings((prepared[0] @ self._vectors.T).float(), prepared[1]).topk(k).values

    def _find_lists(self, queries: Queries) -> Any:
        """Views of each query's lists, and of their weights. `repeat_interleave` takes twice as long on long lists."""
        spans = zip(self._starts[queries.features], self._starts[queries.features + 1], strict=True)
        lists = [self._rows[start:stop] for start, stop in spans]
        given = torch.from_numpy(queries.weights).to(self._rows.device)
        weights = [weight.expand(len(rows)) for weight, rows in zip(given, lists, strict=True)]
        return [(lists[start:stop], weights[start:stop]) for start, stop in pairwise(queries.offsets)]

    def _add_postings(self, scores: Tensor, lists: Any) -> Tensor:
        for own, (rows, weights) in zip(scores, lists, strict=True):
            own.index_add_(0, torch.cat(rows), torch.cat(weights))
        return scores


class BatchedInvertedPeer(InvertedPeer):
    """The same with one `index_add_` for the whole batch, which launches less, and moves more to find the postings."""

    hitmatch_name, job_name = "one index_add_", "PyTorch, inverted list at once"

    def _find_lists(self, queries: Queries) -> Any:
        starts, lengths = self._starts[queries.features], np.diff(self._starts)[queries.features]
        shifts = starts - (lengths.cumsum() - lengths)  # from a posting's place in the batch to its place in the lists
        first_cells = np.repeat(np.arange(len(queries)) * len(self._vectors), np.diff(queries.offsets))
        numbers = np.int32 if max(lengths.sum(), len(queries) * len(self._vectors)) < 2**31 else np.int64
        arrays = (*(array.astype(numbers) for array in (lengths, shifts, first_cells)), queries.weights)
        return int(lengths.sum()), *(torch.from_numpy(array).to(self._rows.device) for array in arrays)

    def _add_postings(self, scores: Tensor, lists: Any) -> Tensor:
        total, lengths, shifts, first_cells, weights = lists
        terms = torch.repeat_interleave(lengths, output_size=total)
        places = torch.arange(total, dtype=terms.dtype, device=terms.device).add_(shifts.index_select(0, terms))
        cells = first_cells.index_select(0, terms).add_(self._rows.index_select(0, places))
        scores.view(-1).index_add_(0, cells, weights.index_select(0, terms))
        return scores


class ScipyPeer:
    hitmatch_name, job_name = "SciPy CSC", "NumPy + SciPy"

    def __init__(self, vectors: Vectors, features: Tensor, columns: int) -> None:
        size, fields = features.shape
        self._vectors = vectors.decode(slice(size)).numpy()
        starts = np.arange(0, size * fields + 1, fields, dtype=np.int32)
        arrays = (np.ones(size * fields, np.float32), features.numpy().ravel(), starts)
        self._matrix = scipy.sparse.csr_array(arrays, shape=(size, columns)).tocsc()

    def prepare(self, queries: Queries) -> list[Queries]:
        return [queries.part(q, q + 1) for q in range(len(queries))]

    def hitmatch(self, prepared: list[Queries]) -> np.ndarray:
        sums = [self._matrix[:, query.features] @ query.weights for query in prepared]
        return sums[0] if len(sums) == 1 else np.stack(sums).T

    def job(self, prepared: list[Queries], k: int) -> np.ndarray:
        scores = np.concatenate([query.vectors for query in prepared]) @ self._vectors.T
        scores += self.hitmatch(prepared).T
        best = np.take_along_axis(scores, np.argpartition(scores, -k)[:, -k:], 1)
        return np.take_along_axis(best, np.argsort(-best), 1)


def make_peers(vectors: Vectors, features: Tensor, columns: int) -> list[Peer]:
    kinds = (TorchPeer, InvertedPeer, BatchedInvertedPeer) if features.is_cuda else (ScipyPeer,)
    return [kind(vectors, features, columns) for kind in kinds]


class FaissAlone:
    """Faiss by itself, which sees the inner product and not HitMatch."""

    def __init__(self, vectors: Vectors, *, ivf: bool) -> None:
        self._device = device = vectors.halves.device
        self._faiss = faiss = load_faiss(device)
        self.name = f"Faiss IVF{IVF_LISTS}, nprobe {IVF_PROBES}" if ivf else "Faiss flat"
        index = faiss.index_factory(vectors.dim, f"IVF{IVF_LISTS},Flat" if ivf else "Flat", faiss.METRIC_INNER_PRODUCT)
        if device.type == "cuda":
            self._resources = faiss.StandardGpuResources()
            self._resources.setDefaultNullStreamAllDevices()
            index = faiss.index_cpu_to_gpu(self._resources, device.index, index)
        if ivf:
            index.train(vectors.decode(torch.randperm(vectors.size, device=device)[: 64 * IVF_LISTS]).cpu().numpy())
            index.nprobe = IVF_PROBES
        for start in range(0, vectors.size, _ADD_ROWS):
            rows = vectors.decode(slice(start, min(start + _ADD_ROWS, vectors.size)))
            index.add_c(len(rows), faiss.cast_integer_to_float_ptr(rows.data_ptr()))
        self._index = index

    def search(self, users: Tensor, k: int) -> Tensor:
        scores = torch.empty((len(users), k), device=self._device)
        rows = torch.empty_like(scores, dtype=torch.int64)
        floats, numbers = self._faiss.cast_integer_to_float_ptr, self._faiss.cast_integer_to_idx_t_ptr
        self._index.search_c(
            len(users), floats(users.data_ptr()), k, floats(scores.data_ptr()), numbers(rows.data_ptr())
        )
        return rows
