"""Running a plan on a GPU.

Each bucket of batch sizes has one CUDA graph. A call gives its first kernel the addresses of the inputs and of new
outputs, and replays it: nothing is copied.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernels import driver
from kernels.device import stream_handle
from kernels.dpiframe.cublas import SCRATCH_BYTES, ProductLaunch
from kernels.dpiframe.generate_cuda import KernelForm
from kernels.dpiframe.launch import GraphLaunch, KernelLaunch, can_capture, load_functions, tensor_map
from kernels.dpiframe.plan import Launch, Plan
from kernels.dpiframe.program import generate, large_products
from kernels.dpiframe.schedule import MAX_STREAMS
from kernels.scratch import in_batch

_USUAL_ROWS = 2048  # the buffers that every model has; larger ones are made when a larger batch comes
_Call = Callable[[int], None]  # launches something on a stream
_CAPTURE = threading.Lock()
_THREAD = threading.local()


def bucket_of(rows: int) -> int:
    """Powers of two, and from 512 on, where padding starts to cost time, the halves between them."""
    power = max(8, 1 << (rows - 1).bit_length())
    return power * 3 // 4 if power > 512 and rows <= power * 3 // 4 else power


class _Turn:
    """Orders the calls that use the same buffers: on the host by a lock, and on the device across streams."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last: Any = None  # the stream of the latest call

    def move_to(self, stream: Any) -> None:
        if self.last is not None and self.last != stream:
            stream.wait_stream(self.last)
        self.last = stream


class _Streams:
    """Streams that nobody else is given, as those of PyTorch's pool are. A capture would swallow another's work."""

    def __init__(self, device: torch.device) -> None:
        import cupy

        with cupy.cuda.Device(device.index):
            self._owned = [cupy.cuda.Stream(non_blocking=True) for _ in range(MAX_STREAMS)]
        self.all = [torch.cuda.ExternalStream(stream.ptr, device) for stream in self._owned]
        self.turn = _Turn()  # for plans with PyTorch's operators, whose scratch memory belongs to these streams


@functools.cache
def _capture_streams(device: torch.device) -> _Streams:
    return _Streams(device)


@dataclass(frozen=True)
class _Bucket:
    set_record: Callable[..., None]
    calls: list[_Call]
    start: _Call  # the graph, or just the first kernel
    whole: bool  # whether that is everything


class CudaRunner:
    max_rows = 32768

    def __init__(self, plan: Plan, device: torch.device, *, graphs: bool) -> None:
        self._plan, self._device, self._index, self._graphs = plan, device, device.index, graphs
        self._header, forms = generate(plan)
        self._kernels = self._load(forms)
        self._foreign = any(launch.kind == "torch" for launch in plan.launches)
        with _CAPTURE:
            self._streams = _capture_streams(device) if graphs else _Streams(device)
        self._turn = self._streams.turn if self._foreign else _Turn()
        self._only_device = torch.cuda.device_count() == 1
        self._pool = torch.frombuffer(bytearray(plan.pool or b"\0"), dtype=torch.uint8).to(device)
        self._record = torch.empty(plan.record_length, dtype=torch.int64, device=device)
        streams = {launch.stream for launch in plan.launches if launch.kind == "product" and not launch.stages}
        self._scratch = {stream: torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device=device) for stream in streams}
        self._waits = _waits(plan.launches)
        self._events = {number: torch.cuda.Event() for waits in self._waits for number in waits}
        self._work: dict[int, list[Tensor]] = {}
        self._buckets: dict[int, _Bucket] = {}
        self._by_rows: dict[int, _Bucket] = {}
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._stream = -1
        self._last_form: tuple[int, ...] = ()
        self._ready: dict[tuple[int, ...], list[Tensor]] = {}
        with self._turn.lock:
            self._use_current_stream()

    def warm(self, rows: int) -> None:
        with self._turn.lock:
            self._use_current_stream()
            self._bucket(rows)

    def run(self, inputs: Sequence[Tensor], rows: int, extents: Sequence[int] = ()) -> list[Tensor]:
        stream = stream_handle(self._index)
        form = (rows, stream, torch.is_inference_mode_enabled())
        with self._turn.lock:
            if stream != self._stream or self._foreign:
                self._use_current_stream()
            bucket = self._by_rows.get(rows) or self._bucket(rows)
            outputs = self._ready.pop(form, None) or [shape.empty(rows, self._device) for shape in self._plan.outputs]
            bucket.set_record(rows, *map(Tensor.data_ptr, (*inputs, *outputs)), *extents)
            if bucket.whole and hasattr(_THREAD, "has_the_only_context"):
                bucket.start(stream)
            else:
                self._run_in_context(bucket, stream)
            if form == self._last_form and not in_batch():  # likely the next call's too, so make its outputs now
                self._ready = {form: [*map(torch.empty_like, outputs)]}
            self._last_form = form
        return outputs

    def _load(self, forms: dict[int, KernelForm]) -> dict[int, tuple[Any, KernelForm]]:
        functions = load_functions(self._header, list(forms.values()), self._index)
        return dict(zip(forms, zip(functions, forms.values(), strict=True), strict=True))

    @functools.cached_property
    def _large_kernels(self) -> dict[int, tuple[Any, KernelForm]]:
        """Their products skip the rows that pad a batch, where PyTorch's operators would then find stale values."""
        return self._kernels if self._foreign else self._kernels | self._load(large_products(self._plan))

    def _run_in_context(self, bucket: _Bucket, stream: int) -> None:
        if self._only_device:
            driver.check(driver.library().cuCtxSetCurrent(driver.primary_context(self._index)))
            _THREAD.has_the_only_context = True
        with driver.entered(self._index):
            bucket.start(stream)
            if not bucket.whole:
                self._enqueue(bucket.calls, self._turn.last)

    def _use_current_stream(self) -> None:
        """The allocator is told too, so that memory which is freed during a call is not given out before it ends."""
        stream = torch.cuda.current_stream(self._device)
        self._turn.move_to(stream)
        if stream.cuda_stream != self._stream:
            self._stream = stream.cuda_stream
            held = [self._pool, self._record, *self._scratch.values(), *self._plan.tensors()]
            for tensor in (*held, *(buffer for work in self._work.values() for buffer in work)):
                tensor.record_stream(stream)

    def _bucket(self, rows: int) -> _Bucket:
        size = bucket_of(rows)
        if size not in self._buckets:
            with (
                torch.cuda.device(self._device),
                driver.entered(self._index),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                self._buckets[size] = self._prepare(size)
        self._by_rows[rows] = self._buckets[size]
        return self._buckets[size]

    def _prepare(self, size: int) -> _Bucket:
        capacity = max(_USUAL_ROWS, 1 << (size - 1).bit_length())
        if capacity not in self._work:
            self._work[capacity] = self._plan.allocate(capacity, self._device)
        work = self._work[capacity]
        first = self._kernel(0, size, work)
        calls = [first.start, *(self._call(number, size, work) for number in range(1, len(self._plan.launches)))]
        if self._graphs and len(calls) > 1:
            with _CAPTURE:
                if self._rehearse(calls, work):
                    graph = GraphLaunch(self._capture(calls), first, self._turn.last.cuda_stream)
                    return _Bucket(first.set_record, calls, graph.replay, whole=True)
                self._graphs, self._streams = False, _Streams(self._device)
                self._plan.title += ", with no graph, since one of PyTorch's operators waits for the GPU"
        return _Bucket(first.set_record, calls, first.start, whole=len(calls) == 1)

    def _call(self, number: int, size: int, work: list[Tensor]) -> _Call:
        launch = self._plan.launches[number]
        rows = 1 if launch.shared else size
        if launch.stages:
            return self._kernel(number, size, work).start
        if launch.kind == "torch":
            return lambda stream: launch.fall_back(rows, work)
        source, result = (work[buffer.number] for buffer in launch.buffers)
        return ProductLaunch(launch.detail, source, result, rows, self._scratch[launch.stream]).start

    def _kernel(self, number: int, size: int, work: list[Tensor]) -> KernelLaunch:
        launch = self._plan.launches[number]
        rows = 1 if launch.shared else size
        buffers = [work[buffer.number] for buffer in launch.buffers if buffer.place == "work"]
        words = [tensor.data_ptr() for tensor in (self._pool, self._record, *buffers)]
        # Starting early is kept to what follows generated kernels, whose part in the handshake is known.
        previous = [n for n in range(number) if self._plan.launches[n].stream == launch.stream][-1:]
        generated = all(self._plan.launches[n].stages for n in (*previous, *launch.after))
        early = number > 0 and generated and not self._foreign and torch.cuda.get_device_capability() >= (9, 0)
        function, form = (self._large_kernels if size > _USUAL_ROWS else self._kernels)[number]
        maps = []
        if launch.kind == "product":
            words.append(launch.detail.weight.data_ptr())
            maps.append(tensor_map(buffers[0][:rows], form.rows))
        record = 0 if number else len(self._record)
        return KernelLaunch(function, form, rows, words, *maps, record=record, early=early)

    def _rehearse(self, calls: list[_Call], work: list[Tensor]) -> bool:
        """Let the libraries set themselves up, which a capture forbids, and see whether they can be captured."""
        caller, stream = self._turn.last, self._streams.all[0]
        if all(launch.stages for launch in self._plan.launches):
            return True
        for buffer in work if self._foreign else ():
            buffer.zero_()  # a valid index, which what another step left there may not be
        stream.wait_stream(caller)
        self._enqueue(calls, stream, libraries_only=True)
        caller.wait_stream(stream)
        foreign = [call for call, launch in zip(calls, self._plan.launches, strict=True) if launch.kind == "torch"]
        with torch.cuda.stream(stream):
            return all(can_capture(stream.cuda_stream, call) for call in foreign)

    def _capture(self, calls: list[_Call]) -> torch.cuda.CUDAGraph:
        """Without `torch.cuda.graph`, which would wait for the whole device while another model serves."""
        graph, stream = torch.cuda.CUDAGraph(keep_graph=True), self._streams.all[0]
        with torch.cuda.stream(stream):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                calls[0](stream.cuda_stream)
                self._enqueue(calls, stream)
            finally:
                graph.capture_end()
        return graph

    def _enqueue(self, calls: list[_Call], main: Any, *, libraries_only: bool = False) -> None:
        """Every launch but the first, which has gone to `main` already."""
        streams = [main, *self._streams.all[1:]]
        for number, launch in enumerate(self._plan.launches):
            stream = streams[launch.stream]
            for earlier in self._waits[number]:
                stream.wait_event(self._events[earlier])
            if launch.kind == "torch":
                with torch.cuda.stream(stream):
                    calls[number](stream.cuda_stream)
            elif number and not (libraries_only and launch.stages):
                calls[number](stream.cuda_stream)
            if number in self._events:
                self._events[number].record(stream)
        for earlier in self._waits[-1]:
            main.wait_event(self._events[earlier])


def _waits(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, and last for the caller, the launches on other streams that it waits for.

    Everything follows the first launch, which stores the call's addresses.
    """
    needs = [launch.after or [0] for launch in launches]
    needs.append([number for number in range(len(launches)) if not any(number in need for need in needs[1:])])
    streams = [*(launch.stream for launch in launches), 0]
    return [[n for n in need if streams[n] != stream] for need, stream in zip(needs, streams, strict=True)]
