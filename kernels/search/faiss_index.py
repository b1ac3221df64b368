"""Faiss on the index's device: it trains the lists, and finds those nearest to a query."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.device import DeviceError

MOST_PROBES = 2048  # the most results that Faiss gives on a GPU
_SCRATCH_BYTES = 32 << 20  # a batch's distances to the most centroids; Faiss would reserve 1.5 GiB
_TRAINING_SCRATCH_BYTES = 1 << 30
_TRAINING_ROUNDS = 10


def load_faiss(device: torch.device) -> ModuleType:
    extra = "gpu" if device.type == "cuda" else "cpu"
    try:
        import faiss
    except ImportError as error:
        raise DeviceError(f"Faiss is not installed: install adframe[{extra}]") from error
    if device.type == "cuda" and not hasattr(faiss, "StandardGpuResources"):
        raise DeviceError(
            "the installed Faiss has no GPU support: uninstall faiss-cpu and install adframe[gpu], or use --device cpu"
        )
    return faiss


def describe_faiss(device: torch.device) -> str:
    return f"faiss-{'gpu' if device.type == 'cuda' else 'cpu'} {load_faiss(device).__version__}"


def _flat_index(dim: int, metric: int, device: torch.device, scratch_bytes: int, stream: int | None = None) -> Any:
    faiss = load_faiss(device)
    if device.type != "cuda":
        return faiss.IndexFlat(dim, metric)
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(scratch_bytes)
    resources.setPinnedMemory(0)
    config = faiss.GpuIndexFlatConfig()
    config.device, config.use_cuvs = device.index or 0, False
    if stream is not None:
        resources.setDefaultStream(config.device, faiss.cast_integer_to_cudastream_t(stream))
    index = faiss.GpuIndexFlat(resources, dim, metric, config)
    index.referenced_objects = [resources]
    return index


def train_centroids(sample: np.ndarray, count: int, device: torch.device) -> np.ndarray:
    faiss = load_faiss(device)
    clustering = faiss.Clustering(sample.shape[1], count)
    clustering.niter, clustering.min_points_per_centroid = _TRAINING_ROUNDS, 1
    clustering.train(sample, _flat_index(sample.shape[1], faiss.METRIC_L2, device, _TRAINING_SCRATCH_BYTES))
    return faiss.vector_to_array(clustering.centroids).reshape(count, -1)


class NearestLists:
    """A Faiss index over the centroids. On a GPU it works on `stream`, and must not be used by two threads at once."""

    def __init__(self, centroids: Tensor, stream: int | None = None) -> None:
        self._faiss = load_faiss(centroids.device)
        metric = self._faiss.METRIC_INNER_PRODUCT
        self._index = _flat_index(centroids.shape[1], metric, centroids.device, _SCRATCH_BYTES, stream)
        rows = centroids.cpu().numpy()
        self._index.add(rows)
        self._index.search(rows[:1], 1)  # cuBLAS sets itself up here, and not while a graph is captured

    def find(self, vectors: int, count: int, probes: int, scores: int, lists: int) -> None:
        """Takes addresses on the device: float32 [count, width] in; float32 and int64 [count, probes] out."""
        floats = self._faiss.cast_integer_to_float_ptr
        self._index.search_c(
            count, floats(vectors), probes, floats(scores), self._faiss.cast_integer_to_idx_t_ptr(lists)
        )
