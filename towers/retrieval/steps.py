"""Keeping a device busy with small steps: threads prepare batches ahead, and a GPU replays each step as one graph."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from towers.retrieval.operands import Operands

MOST_THREADS = 8
HEADROOM = 1.15  # of an array's padded length over its real one, when the layout is made
_ALIGNMENT = 256  # bytes

T = TypeVar("T")
Layout = tuple[tuple[tuple[int, ...], torch.dtype], ...]


class Packed(NamedTuple):
    """Operands in one buffer of bytes, padded with zeros."""

    buffer: Tensor
    layout: Layout

    def operands(self) -> Operands:
        pieces = zip(self.buffer.split(_sizes(self.layout)), self.layout, strict=True)
        return Operands._make(piece.view(dtype)[: math.prod(shape)].view(shape) for piece, (shape, dtype) in pieces)


class Packer:
    """Keeps to one layout until a batch outgrows it. Threads may share it."""

    def __init__(self, pinned: bool) -> None:
        self._pinned, self._lock = pinned, threading.Lock()
        self._lengths = [0] * len(Operands._fields)
        self._layout: Layout = ()

    def __call__(self, batch: Operands) -> Packed:
        layout = self._layout_for(batch)
        sizes = _sizes(layout)
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=self._pinned)
        rest = buffer.numpy()
        for array, size in zip(batch, sizes, strict=True):
            rest[: array.nbytes] = array.ravel().view(np.uint8)
            rest[array.nbytes : size] = 0
            rest = rest[size:]
        return Packed(buffer, layout)

    def _layout_for(self, batch: Operands) -> Layout:
        with self._lock:
            pairs = list(zip(batch, self._lengths, strict=True))
            if len(batch.ids) != self._lengths[0] or any(len(array) > length for array, length in pairs):
                self._lengths = [max(length, math.ceil(HEADROOM * len(array))) for array, length in pairs]
                self._lengths[0] = len(batch.ids)
                self._layout = tuple(
                    ((length, *array.shape[1:]), torch.from_numpy(array).dtype)
                    for array, length in zip(batch, self._lengths, strict=True)
                )
            return self._layout


class Replayer:
    """Runs one `step` again and again on a GPU. It must update tensors in place, and read nothing else that changes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._copied = torch.cuda.Stream(device), torch.cuda.Event()
        self._latest: Layout = ()
        self._captured: tuple[torch.cuda.CUDAGraph, Packed] | None = None

    def __call__(self, step: Callable[[Operands], None], batch: Packed) -> None:
        """A layout is captured when it comes twice in a row, so a plain step has always warmed it up."""
        with torch.cuda.device(self._device):
            if batch.layout == self._latest and not self._fits(batch):
                self._capture(step, batch)
            self._latest = batch.layout
            self._copied.synchronize()  # or pinned batches would pile up before a slow GPU
            if self._captured and self._fits(batch):
                graph, static = self._captured
                static.buffer.copy_(batch.buffer, non_blocking=True)
                self._copied.record()
                graph.replay()
            else:
                step(batch._replace(buffer=batch.buffer.to(self._device)).operands())

    def _fits(self, batch: Packed) -> bool:
        return self._captured is not None and self._captured[1].layout == batch.layout

    def _capture(self, step: Callable[[Operands], None], batch: Packed) -> None:
        graph, static = torch.cuda.CUDAGraph(), batch._replace(buffer=batch.buffer.to(self._device))
        self._captured = None
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            step(static.operands())
        self._captured = graph, static


def on_device(batch: Operands, device: torch.device) -> Operands:
    return Operands._make(torch.from_numpy(array).to(device) for array in batch)


def ahead(make: Callable[[int], Iterable[T]], device: torch.device) -> Generator[T, None, None]:
    """The items of `make(0)`, `make(1)` and so on, until it is closed. A small CPU has no core to spare for threads."""
    cores = torch.get_num_threads()
    threads = min(cores // 4, 2) if device.type == "cpu" else min(cores, MOST_THREADS)
    if not threads:
        yield from itertools.chain.from_iterable(map(make, itertools.count()))
    pool = ThreadPoolExecutor(threads, "batches")
    try:
        tasks = (pool.submit(lambda number: list(make(number)), number) for number in itertools.count())
        pending = deque(itertools.islice(tasks, threads + 1))
        for task in tasks:
            pending.append(task)
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _sizes(layout: Layout) -> list[int]:
    return [-(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in layout]
