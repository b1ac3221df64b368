"""Arrays on their way to a device and back: a batch's with one wait for them all, and an index's without a stall."""

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from kernels.cuda import kernel
from kernels.device import synchronize

_SOURCE = Path(__file__).with_suffix(".cu")
_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
_PIECE, _PIECES = struct.Struct("3q"), 8  # as in transfer.cu
_BY_VALUE_BYTES = 3072  # a kernel's arguments may take 4 KiB
_LEAST_BYTES = 1 << 20  # 32 requests of 1,000 candidates, twice over. Pinning memory takes milliseconds
_LINE = 64  # bytes of a cache line
_FILL_BYTES = 1 << 22
_BLOCKS, _THREADS = 8, 256


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Queued on the current stream. The driver has taken its own copy by the time that this returns."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def fill(tensor: Tensor, read: Callable[[np.ndarray], object]) -> Tensor:
    """Fill a large tensor beside requests, and wait. `read` is given its bytes to write, a piece after another.

    One long copy from unpinned memory would hold the driver, and with it every launch, for milliseconds.
    """
    pieces = tensor.view(-1).view(torch.uint8).split(_FILL_BYTES) if tensor.numel() else ()
    if tensor.device.type != "cuda":
        for piece in pieces:
            read(piece.numpy())
        return tensor
    pinned = torch.empty(min(tensor.nbytes, _FILL_BYTES), dtype=torch.uint8, pin_memory=True)
    for piece in pieces:
        read(pinned.numpy()[: len(piece)])
        piece.copy_(pinned[: len(piece)])
    return tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A large array, complete for every stream. PyTorch does little with uint32, so that becomes int32."""
    array = np.require(array, requirements=["C", "W"])
    source = torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
    if device.type != "cuda":
        return source
    rest = array.reshape(-1).view(np.uint8)

    def read(piece: np.ndarray) -> None:
        nonlocal rest
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]

    return fill(torch.empty_like(source, device=device), read)


def to_kernel(array: np.ndarray, device: torch.device) -> tuple[Tensor | None, bytes]:
    """Two arguments: a pointer, and a struct of 3,072 bytes that holds the array if that is null, sparing a copy."""
    if array.nbytes <= _BY_VALUE_BYTES:
        return None, array.tobytes().ljust(_BY_VALUE_BYTES)
    return to_device(array, device), bytes(_BY_VALUE_BYTES)


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Waits for the current stream. The tensors are on one device, and are int32, int64 or float32."""
    device = tensors[0].device
    if device.type != "cuda":
        return [tensor.numpy() for tensor in tensors]
    tensors = [tensor.contiguous() for tensor in tensors]
    with pinned_arrays([(tensor.shape, _TYPES[tensor.dtype]) for tensor in tensors]) as (arrays, addresses):
        pieces = [
            _PIECE.pack(t.data_ptr(), address, t.nbytes // 4) for t, address in zip(tensors, addresses, strict=True)
        ]
        for start in range(0, len(pieces), _PIECES):
            some = pieces[start : start + _PIECES]
            kernel(_SOURCE, "copy_out", device)(
                (_BLOCKS, len(some)), (_THREADS,), b"".join(some).ljust(_PIECES * _PIECE.size)
            )
        synchronize(device)
        return [array.copy() for array in arrays]


@contextlib.contextmanager
def pinned_arrays(forms: Sequence[tuple[Sequence[int], DTypeLike]]) -> Iterator[tuple[list[np.ndarray], list[int]]]:
    """Lend arrays of these shapes and types that kernels can reach, and their addresses. Wait before leaving."""
    lines = [-(-math.prod(shape) * np.dtype(dtype).itemsize // _LINE) * _LINE for shape, dtype in forms]
    (*firsts, end), idle = itertools.accumulate(lines, initial=0), _idle_buffers()
    try:
        buffer, address = idle.get_nowait()
    except Empty:
        buffer, address = _pin(end)
    if len(buffer) < end:
        buffer, address = _pin(end)
    arrays = [np.ndarray(*form, buffer, first) for form, first in zip(forms, firsts, strict=True)]
    yield arrays, [address + first for first in firsts]
    idle.put((buffer, address))


@functools.cache
def _idle_buffers() -> SimpleQueue[tuple[np.ndarray, int]]:
    """There are never more than the threads that have waited at once."""
    return SimpleQueue()


def _pin(size: int) -> tuple[np.ndarray, int]:
    pinned = torch.empty(max(size, _LEAST_BYTES), dtype=torch.uint8, pin_memory=True)
    return pinned.numpy(), pinned.data_ptr()
