"""What a user would otherwise write, each in its best form: the inputs are made ready before the clock starts."""

import warnings
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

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
    hitmatch_name, job_name = "cuSPARSE", "PyTorch"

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
