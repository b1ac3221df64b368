"""Faiss on the index's device: it trains the lists, and finds those nearest to a query."""

import functools
import weakref
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.errors import DeviceError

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


def _resources(device: torch.device, scratch_bytes: int) -> Any:
    resources = load_faiss(device).StandardGpuResources()
    resources.setTempMemory(scratch_bytes)
    resources.setPinnedMemory(0)
    return resources


def _flat_index(dim: int, metric: int, device: torch.device, resources: Any) -> Any:
    faiss = load_faiss(device)
    if resources is None:
        return faiss.IndexFlat(dim, metric)
    config = faiss.GpuIndexFlatConfig()
    config.device, config.use_cuvs = device.index or 0, False
    return faiss.GpuIndexFlat(resources, dim, metric, config)


def train_centroids(sample: np.ndarray, count: int, device: torch.device) -> np.ndarray:
    faiss = load_faiss(device)
    resources = _resources(device, _TRAINING_SCRATCH_BYTES) if device.type == "cuda" else None
    clustering = faiss.Clustering(sample.shape[1], count)
    clustering.niter, clustering.min_points_per_centroid = _TRAINING_ROUNDS, 1
    clustering.train(sample, _flat_index(sample.shape[1], faiss.METRIC_L2, device, resources))
    return faiss.vector_to_array(clustering.centroids).reshape(count, -1)


@functools.cache
def _idle_resources(device: torch.device) -> SimpleQueue[tuple[Any, Any]]:
    """Faiss resources, each with its stream, that wait for the next index.

    Destroying them would synchronise the whole device, which stalls serving and breaks any graph being captured.
    There are never more than the indexes that were alive at once.
    """
    return SimpleQueue()


class NearestLists:
    """A Faiss index over the centroids, for one thread at a time. On a GPU it works on its own `stream`."""

    def __init__(self, centroids: Tensor) -> None:
        device = centroids.device
        self._faiss = load_faiss(device)
        self.stream: Any = None
        resources = self._borrow(device) if device.type == "cuda" else None
        self._index = _flat_index(centroids.shape[1], self._faiss.METRIC_INNER_PRODUCT, device, resources)
        rows = centroids.cpu().numpy()
        self._index.add(rows)
        self._index.search(rows[:1], 1)  # cuBLAS sets itself up here, and not while a graph is captured

    def _borrow(self, device: torch.device) -> Any:
        idle = _idle_resources(device)
        try:
            resources, stream = idle.get_nowait()
        except Empty:
            import cupy

            resources, stream = _resources(device, _SCRATCH_BYTES), cupy.cuda.Stream(non_blocking=True)
            resources.setDefaultStream(device.index or 0, self._faiss.cast_integer_to_cudastream_t(stream.ptr))
        weakref.finalize(self, idle.put, (resources, stream))
        self.stream = stream
        return resources

    def find(self, vectors: int, count: int, probes: int, scores: int, lists: int) -> None:
        """Takes addresses on the device: float32 [count, width] in; float32 and int64 [count, probes] out."""
        floats, numbers = self._faiss.cast_integer_to_float_ptr, self._faiss.cast_integer_to_idx_t_ptr
        self._index.search_c(count, floats(vectors), probes, floats(scores), numbers(lists))
