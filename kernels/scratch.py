"""A GPU's memory for what one batch's kernels pass to each other.

PyTorch's allocator would do, but it gives up the GIL to make a tensor and again to free it, some 50 times a batch.
While any other thread runs Python, winning it back takes over 100 µs each time.
"""

import contextlib
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from kernels.device import stream_handle

_ALIGNMENT = 512
_MOST_VIEWS = 20_000
_MOST_BYTES = 1 << 29  # a block is never given back, so one outsize batch must not keep its memory from a swap


class _Block:
    """One stream's work runs in order, so the next batch may be given the same bytes while this one is under way."""

    def __init__(self, device: torch.device, stream: int, size: int) -> None:
        self.device, self.stream, self.size, self.used = device, stream, size, 0
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._views: dict[tuple[int, tuple[int, ...], torch.dtype], tuple[Tensor, int]] = {}

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        key = (self.used, shape, dtype)
        if known := self._views.get(key):
            view, self.used = known
            return view
        first, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self.used > self.size:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if len(self._views) == _MOST_VIEWS:
            self._views.clear()
        view = self._memory[first : first + size].view(dtype).view(shape)
        self._views[key] = view, self.used
        return view


class _Thread(threading.local):
    kept: _Block | None = None
    in_use: _Block | None = None


_THREAD = _Thread()


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for a tensor that nothing uses once the batch is launched."""
    if block := _THREAD.in_use:
        return block.take(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def in_batch() -> bool:
    return _THREAD.in_use is not None


@contextlib.contextmanager
def one_batch(device: torch.device) -> Iterator[None]:
    """Within it, this thread uses one device and one stream, and `scratch` reuses the memory of its last batch."""
    if device.type != "cuda":
        yield
        return
    block, stream = _THREAD.kept, stream_handle(device.index or 0)
    if block is None or (block.device, block.stream) != (device, stream):
        block = _Block(device, stream, 0)
    elif block.size < block.used <= _MOST_BYTES:
        with contextlib.suppress(torch.OutOfMemoryError):  # PyTorch's allocator then serves what does not fit
            block = _Block(device, stream, min(2 * block.used, _MOST_BYTES))
    block.used = 0
    _THREAD.kept = _THREAD.in_use = block
    try:
        yield
    finally:
        _THREAD.in_use = None
