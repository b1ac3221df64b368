"""The user tower and its gates for a batch of users, on a GPU. The host's twin is the caller's."""

import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from kernels.cuda import kernel
from kernels.device import synchronize
from kernels.jit import jit
from kernels.transfer import pinned_arrays, upload

Embed = Callable[[np.ndarray, Sequence[np.ndarray]], Sequence[np.ndarray]]
"""From users' ids and their clicks' (offsets, ads, hours, pauses) to their (vectors, offsets, features, weights)."""

_SOURCE = Path(__file__).with_name("tower.cu")
_THREADS, _MAX_FEATURES, _ENTRY_BYTES, _POOLS = 1024, 2000, 100, 6
_ARRAYS = {
    np.int64: "feature_offsets neighbour_offsets starts fields",
    np.int32: "features neighbours rows kinds",
    np.float32: "neighbour_weights reach habit gates bias profile table pooled second",
}


def user_tower(twin: Embed, arrays: Mapping[str, np.ndarray], sizes: Sequence[int], device: torch.device) -> Embed:
    """`sizes` are the vector's length, the kinds of feature, and whether features are weighed."""
    return CudaTower(arrays, sizes, device) if device.type == "cuda" else twin


class CudaTower:
    """Safe from several threads. Its kernel reads and writes pinned memory, so a batch is one launch and one wait."""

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

    def __call__(self, ids: np.ndarray, clicks: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        users, given = len(ids), (*clicks, ids)
        terms = (users, _MAX_FEATURES)
        results = ((users,), np.int32), (terms, np.int32), (terms, np.float32), ((users, self._dim), np.float32)
        scratch = torch.empty(users * self._stride, dtype=torch.uint8, device=self._device)
        with pinned_arrays([*((array.shape, array.dtype) for array in given), *results]) as (arrays, addresses):
            for array, source in zip(arrays, given, strict=False):
                array[:] = source
            self._kernel((users,), (_THREADS,), self._model, struct.pack("9q", *addresses), scratch, self._stride)
            synchronize(self._device)
            sizes, features, weights, vectors = arrays[len(given) :]
            return vectors.copy(), *_compress(sizes, features, weights)


@jit()
def _compress(sizes: np.ndarray, features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first `sizes[u]` of each row, end to end, after their offsets."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    for user in range(len(sizes)):
        offsets[user + 1] = offsets[user] + sizes[user]
    all_features, all_weights = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.float32)
    for user in range(len(sizes)):
        first = np.uint64(offsets[user])
        for entry in range(np.uint64(sizes[user])):
            all_features[first + entry], all_weights[first + entry] = features[user, entry], weights[user, entry]
    return offsets, all_features, all_weights
