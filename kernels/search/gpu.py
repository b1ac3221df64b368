"""A search on a GPU: one copy in, then one CUDA graph."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.search.batch import Batch
from kernels.search.contents import Contents, Hits, Probe, Queries
from kernels.search.pipeline import Inputs, Pipeline

_MOST_SLOTS = 32
_SLOT_BYTES_PER_ROW = 5.125  # a query's HitMatch sums, mask, upper bounds and list of groups
_FREE_SHARE = 0.7
_FIRST_TERMS = 1 << 15


class GpuSearcher:
    backend = "cuda"

    def __init__(self, contents: Contents) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._contents = contents
        self._device = contents.vectors.halves.device
        self._padded = len(contents.vectors.halves)
        self.slots = _slots_that_fit(self._padded, self._device)
        self._lock = threading.Lock()
        self._graphs: dict[Hashable, Any] = {}
        self._context = self._cuda.Device(self._device.index or 0)
        with self._context:
            # Streams of its own, since PyTorch hands the same few to every thread and a capture must be alone on them.
            self._main, self._side = (self._cuda.Stream(non_blocking=True) for _ in range(2))
            self._done = self._cuda.Event(disable_timing=True)
        self._stage(_FIRST_TERMS)
        self._pipeline = Pipeline(contents, self.slots, self._side.ptr)
        torch.cuda.current_stream(self._device).synchronize()  # other streams may search from here on

    def __del__(self) -> None:
        """PyTorch reuses freed memory at once, while a search on another stream may still be reading it."""
        if hasattr(self, "_done"):
            self._done.synchronize()

    def search(
        self, queries: Queries, probe: Probe | None, mask: Tensor | None, boost: Tensor | None, out: Hits
    ) -> None:
        count, k = out.rows.shape
        mask_stride = 4 * mask.shape[1] if mask is not None and mask.shape[0] > 1 else 0
        tensors = (mask, boost, out.rows, out.scores, out.scanned)
        addresses = (mask_stride, *[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        slots, (probes, margin) = _slots_for(count), probe or (0, 0.0)
        with self._lock, self._context:
            stream = self._send(queries, k, boosted=boost is not None, margin=margin, addresses=addresses)
            self._replay(("search", slots, probes), stream, lambda: self._search(slots, probes))

    def hitmatch(self, queries: Queries) -> None:
        slots = _slots_for(len(queries))
        with self._lock, self._context:
            stream = self._send(queries)
            self._replay(("hitmatch", slots), stream, lambda: self._pipeline.hitmatch(self._inputs, slots))

    def scores(self, queries: Queries) -> Tensor:
        scores = torch.empty((len(queries), self._padded), dtype=torch.float32, device=self._device)
        with self._lock, self._context:
            stream = self._send(queries)
            self._pipeline.hitmatch(self._inputs, len(queries))
            self._pipeline.score_all(self._inputs, scores)
            self._cuda.runtime.eventRecord(self._done.ptr, stream)
        return scores[:, : self._contents.vectors.size]

    def _stage(self, terms: int) -> None:
        """Make room for a batch with this many features. The graphs hold the old addresses, so they go."""
        width = self._contents.vectors.width
        starts = Batch.starts(_MOST_SLOTS, width)
        self._graphs.clear()
        self._pinned = torch.zeros(starts[-1] + 8 * terms, dtype=torch.uint8, pin_memory=True)
        self._staged = torch.empty_like(self._pinned, device=self._device)
        self._batch = Batch(self._pinned.numpy(), _MOST_SLOTS, self._contents)
        self._inputs = Inputs(*(np.uint64(self._staged.data_ptr() + start) for start in starts))
        self._fixed_bytes = starts[-1]

    def _send(self, queries: Queries, k: int = 1, **options: Any) -> int:
        """Copy the batch in on the caller's stream, once the search before it has finished with the buffers."""
        self._done.synchronize()
        terms = len(queries.features)
        if terms > len(self._batch.terms):
            self._stage(2 * terms)
        self._batch.pack(queries, k, **options)
        stream, runtime = torch.cuda.current_stream(self._device).cuda_stream, self._cuda.runtime
        size = self._fixed_bytes + 8 * terms
        runtime.memcpyAsync(self._staged.data_ptr(), self._pinned.data_ptr(), size, runtime.memcpyHostToDevice, stream)
        return stream

    def _replay(self, key: Hashable, stream: int, launch: Callable[[], None]) -> None:
        if key not in self._graphs:
            # Relaxed, so that compiling and loading kernels is allowed here, and other threads are not disturbed.
            with self._on(self._main):
                self._main.begin_capture(self._cuda.runtime.streamCaptureModeRelaxed)
                try:
                    launch()
                finally:
                    graph = self._main.end_capture()
            self._graphs[key] = graph
        self._cuda.runtime.graphLaunch(self._graphs[key].graphExec, stream)
        self._cuda.runtime.eventRecord(self._done.ptr, stream)

    def _on(self, stream: Any) -> Any:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, self._device))

    def _search(self, slots: int, probes: int) -> None:
        pipeline, inputs = self._pipeline, self._inputs
        self._side.wait_event(self._main.record())
        with self._on(self._side):
            pipeline.open_first_rows(inputs, slots, probes)
        pipeline.hitmatch(inputs, slots)
        self._main.wait_event(self._side.record())
        pipeline.scan(inputs, slots)
        if probes:
            pipeline.open_within_reach(inputs, slots, probes)
            pipeline.scan(inputs, slots)
        pipeline.select(inputs, slots)


def _slots_that_fit(rows: int, device: torch.device) -> int:
    """An index that nearly fills its GPU takes fewer queries at a time."""
    if _MOST_SLOTS * _SLOT_BYTES_PER_ROW * rows < 1 << 28:
        return _MOST_SLOTS
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    fitting = int(_FREE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached) / (_SLOT_BYTES_PER_ROW * rows))
    return min(_MOST_SLOTS, _slots_for(fitting // 2 + 1))


def _slots_for(count: int) -> int:
    return 1 << (count - 1).bit_length()
