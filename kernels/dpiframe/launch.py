"""Loading generated kernels, and launching them through the CUDA driver with arguments that are packed once."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from kernels.cuda import architecture, find_function, load_module
from kernels.dpiframe.generate_cuda import KernelForm
from kernels.driver import (
    LAUNCH_CONFIG,
    LAUNCH_STREAM_OFFSET,
    allow_shared_bytes,
    check,
    entered,
    library,
    waiting_library,
)

_THREAD_LOCAL = 1
_PARTS = 4
_MAP_TYPES, _SWIZZLE_128, _L2_128 = {torch.float16: 6, torch.float32: 7}, 3, 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


def load_functions(header: str, forms: Sequence[KernelForm], device_index: int) -> list[ctypes.c_void_p]:
    """Compiled in a few parts at once."""
    sources = [
        "\n".join([header, *(form.text for form in forms[part::_PARTS])]) for part in range(_PARTS)[: len(forms)]
    ]
    with ThreadPoolExecutor(_PARTS) as threads:
        modules = list(threads.map(load_module, sources, repeat(architecture(device_index)), repeat(device_index)))
    functions = [find_function(modules[number % _PARTS], form.name, device_index) for number, form in enumerate(forms)]
    with entered(device_index):
        for form, function in zip(forms, functions, strict=True):
            allow_shared_bytes(function, max(form.shared_bytes, form.alone_bytes))
    return functions


def can_capture(stream: int, enqueue: Callable[[int], None]) -> bool:
    """Tries it. An operator that waits for the GPU cannot be captured, and PyTorch recovers badly from the attempt."""
    cuda, handle, graph = waiting_library(), ctypes.c_void_p(stream), ctypes.c_void_p()
    check(cuda.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL))
    try:
        enqueue(stream)
    except RuntimeError:
        return False
    finally:
        if cuda.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0:
            cuda.cuGraphDestroy(graph)
    return bool(graph)


def tensor_map(matrix: Tensor, tile_rows: int) -> Any:
    """Tells the copy engine how to fetch 128 bytes of each of a tile's rows. What is outside the matrix reads as 0."""
    (rows, width), size = matrix.shape, matrix.element_size()
    space = (ctypes.c_char * 256)()
    described = (ctypes.c_char * 128).from_buffer(space, -ctypes.addressof(space) % 128)
    extent = ((ctypes.c_uint64 * 2)(width, rows), (ctypes.c_uint64 * 1)(width * size))
    tile = ((ctypes.c_uint32 * 2)(128 // size, tile_rows), (ctypes.c_uint32 * 2)(1, 1))
    kind, address = _MAP_TYPES[matrix.dtype], ctypes.c_void_p(matrix.data_ptr())
    check(library().cuTensorMapEncodeTiled(described, kind, 2, address, *extent, *tile, 0, _SWIZZLE_128, _L2_128, 0))
    return described


class _NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", ctypes.c_void_p),
        ("unused", ctypes.c_void_p * 3),
    )


class KernelLaunch:
    """One generated kernel on a fixed number of rows. `early` lets it start while the kernel before it ends.

    `record` more words follow `words`, and `set_record` takes them.
    """

    def __init__(
        self,
        function: ctypes.c_void_p,
        form: KernelForm,
        rows: int,
        words: Sequence[int],
        *others: Any,
        record: int,
        early: bool,
    ) -> None:
        self._function, self._launch = function, library().cuLaunchKernelEx
        self._arguments = [(ctypes.c_int64 * (len(words) + record))(*words), *others]
        self._parameters = (ctypes.c_void_p * len(self._arguments))(*map(ctypes.addressof, self._arguments))
        self._attribute = (ctypes.c_int64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        processors = torch.cuda.get_device_properties().multi_processor_count
        grid, block = (*form.grid(rows, processors), 1), (*form.threads, 1)
        alone = math.prod(grid) <= processors
        shared_bytes = max(form.shared_bytes, form.alone_bytes * alone)
        self._config = (ctypes.c_int64 * (LAUNCH_CONFIG.size // 8))()
        LAUNCH_CONFIG.pack_into(
            self._config, 0, *grid, *block, shared_bytes, 0, ctypes.addressof(self._attribute), early
        )
        self._stream = ctypes.c_void_p.from_buffer(self._config, LAUNCH_STREAM_OFFSET)
        node = _NodeParameters(function, grid, block, shared_bytes, ctypes.addressof(self._parameters))
        self.node_parameters = ctypes.byref(node)
        self.set_record = functools.partial(struct.Struct(f"{record}q").pack_into, self._arguments[0], 8 * len(words))

    def start(self, stream: int) -> None:
        self._stream.value = stream
        if status := self._launch(self._config, self._function, self._parameters, None):
            check(status)


class GraphLaunch:
    """A captured graph that starts with `first`, and is replayed with that kernel's latest arguments."""

    def __init__(self, graph: torch.cuda.CUDAGraph, first: KernelLaunch, stream: int) -> None:
        graph.instantiate()
        self._graph, self._first, cuda = graph, first, library()
        self._update, self._launch = cuda.cuGraphExecKernelNodeSetParams_v2, cuda.cuGraphLaunch
        self._executable, self._root = ctypes.c_void_p(graph.raw_cuda_graph_exec()), ctypes.c_void_p()
        self._stream, one = ctypes.c_void_p(stream), ctypes.pointer(ctypes.c_size_t(1))
        check(cuda.cuGraphGetRootNodes(ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.byref(self._root), one))
        check(cuda.cuGraphUpload(self._executable, self._stream))

    def replay(self, stream: int) -> None:
        executable, self._stream.value = self._executable, stream
        status = self._update(executable, self._root, self._first.node_parameters)
        if status := status or self._launch(executable, self._stream):
            check(status)
