"""The user tower and its gates for a batch of users, on a GPU. The host's twin is the caller's."""

import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from kernels.cuda import kernel
from kernels.scratch import scratch
from kernels.search.contents import AnyQueries, GpuQueries
from kernels.transfer import send, upload

Embed = Callable[[np.ndarray, Sequence[np.ndarray]], AnyQueries]
"""From users' ids, and their clicks' (offsets, ads, hours, pauses), to their queries."""

_SOURCE = Path(__file__).with_name("tower.cu")
_THREADS, _MAX_FEATURES, _ENTRY_BYTES, _POOLS = 1024, 2000, 100, 6
_ARRAYS = {
    np.int64: "feature_offsets neighbour_offsets starts fields",
    np.int32: "features neighbours rows kinds",
    np.float32: "neighbour_weights reach habit gates bias profile table pooled second",
}


def user_tower(twin: Embed, arrays: Mapping[str, np.ndarray], sizes: Sequence[int], device: torch.device) -> Embed:
    """`sizes` are the vector's length, the kinds of feature, and whether features are weighed."""
    if device.type == "cuda":
        return CudaTower(arrays, sizes, device)
    return twin


class CudaTower:
    """Safe from several threads. A batch is one copy and one launch, and nothing waits for it."""

    def __init__(self, arrays: Mapping[str, np.ndarray], sizes: Sequence[int], device: torch.device) -> None:
        self._device, (self._dim, kinds, hitmatch) = device, sizes
        typed = (np.asarray(arrays[name], dtype) for dtype, names in _ARRAYS.items() for name in names.split())
        self._tensors = [upload(array, device) for array in typed]
        (hidden, deep), width, id_width = arrays["second"].shape, arrays["table"].shape[1], len(arrays["starts"])
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        numbers = (self._dim, hidden, deep, width, id_width, kinds, hitmatch)
        self._model = struct.pack(f"{len(addresses)}q7i4x", *addresses, *numbers)
        self._stride = _ENTRY_BYTES * _MAX_FEATURES + 8 * (_POOLS * width + self._dim + hidden + id_width)
        constants = {"THREADS": _THREADS, "MAX_FEATURES": _MAX_FEATURES, "ENTRY_BYTES": _ENTRY_BYTES}
        self._kernel = kernel(_SOURCE, "embed_users", device, **constants)
        self(
            np.zeros((1, id_width), np.int32), (np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(0), -np.ones(1))
        )

    def __call__(self, ids: np.ndarray, clicks: Sequence[np.ndarray]) -> GpuQueries:
        users, device = len(ids), self._device
        _inputs, addresses = send((*clicks, ids), device)
        rows = scratch((users, 1 + self._dim + 2 * _MAX_FEATURES), torch.int32, device)
        entries = scratch((users, self._stride), torch.uint8, device)
        batch = struct.pack("6q", *addresses, rows.data_ptr())
        self._kernel((users,), (_THREADS,), self._model, batch, entries, self._stride)
        return GpuQueries(rows, self._dim)
