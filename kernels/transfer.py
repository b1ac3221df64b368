"""Arrays on their way to a device and back: a batch's without waiting, and an index's without a stall."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernels.cuda import kernel
from kernels.device import stream_handle, synchronize
from kernels.driver import Event, copy_to_device
from kernels.scratch import scratch

_SOURCE = Path(__file__).with_suffix(".cu")
_NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in ("int32", "int64", "float32", "float64")}
_TORCH_TYPES = {dtype: own for own, dtype in _NUMPY_TYPES.items()}
_ALIGNMENT, _LEAST_SENT_BYTES = 16, 1 << 15
_PIECE, _PIECES = struct.Struct("3q"), 8  # as in transfer.cu
_BY_VALUE_BYTES = 3072  # a kernel's arguments may take 4 KiB
_LEAST_BYTES = 1 << 20  # 32 requests of 1,000 candidates, twice over. Pinning memory takes milliseconds
_LINE = 64  # bytes of a cache line
_SMALL_BYTES, _FILL_BYTES = 1 << 16, 1 << 22
_BLOCKS, _THREADS = 8, 256


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Queued on the current stream. The array may be changed at once, unless the device is the host."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    if array.nbytes > _FILL_BYTES:
        return upload(array, device)
    return _filled(torch.empty(array.shape, dtype=_TORCH_TYPES[array.dtype], device=device), array.tobytes())


def to_scratch(array: np.ndarray, device: torch.device) -> Tensor:
    """`to_device`, for a tensor that nothing uses once the batch is launched."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    return _filled(scratch(array.shape, _TORCH_TYPES[array.dtype], device), array.tobytes())


class Change(NamedTuple):
    """New values for some items of a contiguous tensor, or for all if `places` is None. A place may come twice."""

    tensor: Tensor
    places: np.ndarray | None
    values: np.ndarray


def write_changes(changes: Sequence[Change]) -> None:
    """Queued on the current stream. On a GPU, all the changes to some items are one copy and one launch."""
    scattered = []
    for tensor, places, values in changes:
        if not tensor.is_cuda:
            tensor.numpy().reshape(-1)[slice(None) if places is None else places] = values
        elif places is None:
            tensor.view(-1).copy_(to_device(values, tensor.device))
        else:
            addresses = tensor.data_ptr() + values.itemsize * places[:, None] + np.arange(0, values.itemsize, 4)
            scattered.append((addresses.ravel(), values.view(np.int32)))
    if scattered:
        device, (addresses, words) = changes[0].tensor.device, map(np.concatenate, zip(*scattered, strict=True))
        _memory, sent = send((addresses, words), device)
        kernel(_SOURCE, "write_words", device)((-(-len(words) // _THREADS),), (_THREADS,), *sent, len(words))


def send(arrays: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, list[int]]:
    """To a GPU in one copy. Returns `scratch`, to be kept until the kernels are launched, and each one's address."""
    parts = [array.tobytes() + bytes(-array.nbytes % _ALIGNMENT) for array in arrays]
    joined = b"".join(parts)
    size = 1 << max(len(joined) - 1, _LEAST_SENT_BYTES).bit_length()  # so that batches take their scratch alike
    memory = _filled(scratch((size,), torch.uint8, device), joined)
    return memory, [*itertools.accumulate(map(len, parts[:-1]), initial=memory.data_ptr())]


def _filled(tensor: Tensor, source: bytes) -> Tensor:
    if source:
        index = tensor.get_device()
        copy_to_device(tensor.data_ptr(), source, index, stream_handle(index))
    return tensor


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
    """An array that is kept, complete for every stream. PyTorch does little with uint32, so that becomes int32."""
    array = np.require(array, requirements=["C", "W"])
    source = torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
    if device.type != "cuda":
        return source
    if array.nbytes <= _SMALL_BYTES:
        tensor = _filled(torch.empty_like(source, device=device), array.tobytes())
        synchronize(device)
        return tensor
    rest = array.reshape(-1).view(np.uint8)

    def read(piece: np.ndarray) -> None:
        nonlocal rest
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]

    return fill(torch.empty_like(source, device=device), read)


def to_kernel(array: np.ndarray, device: torch.device) -> tuple[Tensor | None, bytes]:
    """Two arguments: a pointer, and a struct of 3,072 bytes that holds the array if that is null, sparing a copy."""
    if array.nbytes <= _BY_VALUE_BYTES:
        return None, array.tobytes().ljust(_BY_VALUE_BYTES)
    return send([array], device)[0], bytes(_BY_VALUE_BYTES)


class _Pinned(NamedTuple):
    """Memory that kernels can reach, and the event that tells when they have written it."""

    buffer: np.ndarray
    address: int
    event: Event


class Download:
    """Tensors of one device on their way to the host, behind the current stream's work. Their items are words."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrived: Event | None = None
        if not tensors[0].is_cuda:
            self._arrays = [tensor.numpy() for tensor in tensors]
            return
        device, tensors = tensors[0].device, [tensor.contiguous() for tensor in tensors]
        sizes = [tensor.nbytes for tensor in tensors]
        *firsts, end = itertools.accumulate((-(-size // _LINE) * _LINE for size in sizes), initial=0)
        self._index = device.index or 0
        self._pinned = buffer, address, event = _borrow(end, self._index)
        self._arrays, pieces = [], []
        for tensor, first, size in zip(tensors, firsts, sizes, strict=True):
            self._arrays.append(np.ndarray(tensor.shape, _NUMPY_TYPES[tensor.dtype], buffer, first))
            pieces.append(_PIECE.pack(tensor.data_ptr(), address + first, size // 4))
        for start in range(0, len(pieces), _PIECES):
            some = pieces[start : start + _PIECES]
            table = b"".join(some).ljust(_PIECES * _PIECE.size)
            kernel(_SOURCE, "copy_out", device)((_BLOCKS, len(some)), (_THREADS,), table)
        event.record(stream_handle(self._index))
        self._arrived = event

    def __del__(self) -> None:
        """Nobody else may be given the pinned memory while the device can still write to it."""
        if self._arrived is not None:
            with contextlib.suppress(RuntimeError):  # a device that has failed writes no more
                self._arrived.wait()
                _idle_buffers(self._index).put(self._pinned)

    def done(self) -> bool:
        return self._arrived is None or self._arrived.is_reached()

    def arrays(self) -> list[np.ndarray]:
        """Waits for them."""
        if self._arrived is not None:
            self._arrived.wait()
            self._arrays, self._arrived = [array.copy() for array in self._arrays], None
            _idle_buffers(self._index).put(self._pinned)
        return self._arrays


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return Download(tensors).arrays()


def _borrow(size: int, device_index: int) -> _Pinned:
    try:
        idle = _idle_buffers(device_index).get_nowait()
    except Empty:
        event = Event(device_index)
    else:
        if len(idle.buffer) >= size:
            return idle
        event = idle.event
    pinned = torch.empty(max(size, _LEAST_BYTES), dtype=torch.uint8, pin_memory=True)
    return _Pinned(pinned.numpy(), pinned.data_ptr(), event)


@functools.cache
def _idle_buffers(device_index: int) -> SimpleQueue[_Pinned]:
    """There are never more than the downloads that were under way at once."""
    return SimpleQueue()
