"""Compiling CUDA source with CuPy, and launching it on PyTorch's tensors and current stream."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

_DEFAULT_SHARED_BYTES = 48 * 1024
_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


def read_source(path: Path) -> str:
    """A `.cu` file with its local includes inlined, since CuPy's disk cache is keyed by the text that it is given."""
    return _LOCAL_INCLUDE.sub(lambda match: read_source(path.parent / match[1]), path.read_text())


@functools.cache
def _module(source: str, options: tuple[str, ...], device_index: int) -> Any:
    import cupy

    with cupy.cuda.Device(device_index):
        module = cupy.RawModule(code=source, options=("--std=c++17", *options))
        module.compile()
    return module


@functools.cache
def kernel(path: Path, name: str, device: torch.device, **constants: int) -> "Kernel":
    """A kernel of a `.cu` file, compiled once a process for each set of constants."""
    return Kernel(read_source(path), name, device, [f"-D{constant}={value}" for constant, value in constants.items()])


class Kernel:
    """One `extern "C"` kernel, compiled for one device.

    A tensor argument is passed as its address, so the kernel sees no strides. `None` is a null pointer, an `int`
    has 64 bits, and any other scalar must be a NumPy scalar of the parameter's exact type.
    """

    def __init__(self, source: str, name: str, device: torch.device, options: Sequence[str] = ()) -> None:
        import cupy

        self._from_external, self._device = cupy.cuda.Stream.from_external, device
        self._context = cupy.cuda.Device(device.index or 0)
        with self._context:
            self._function = _module(source, tuple(options), self._context.id).get_function(name)
        self._shared_limit = _DEFAULT_SHARED_BYTES
        self._streams: dict[int, Any] = {}

    def __call__(self, grid: Sequence[int], block: Sequence[int], *arguments: Any, shared_bytes: int = 0) -> None:
        if 0 in grid:
            return
        stream = raw_stream(self._context.id)
        if stream not in self._streams:
            self._streams[stream] = self._from_external(torch.cuda.current_stream(self._device))
        given = tuple([x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in arguments])
        with self._context:
            if shared_bytes > self._shared_limit:
                self._function.max_dynamic_shared_size_bytes = self._shared_limit = shared_bytes
            self._function(tuple(grid), tuple(block), given, shared_mem=shared_bytes, stream=self._streams[stream])


def raw_stream(device_index: int) -> int:
    """The handle of PyTorch's current stream, in a tenth of the public call's time."""
    return torch._C._cuda_getCurrentRawStream(device_index)
