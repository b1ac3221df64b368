"""Compiling CUDA source with CuPy, and launching it on PyTorch's tensors and current stream."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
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


class Kernel:
    """One `extern "C"` kernel, compiled for one device.

    A tensor argument is passed as its address, so the kernel sees no strides. `None` is a null pointer, and a scalar
    must be a NumPy scalar of the parameter's exact type.
    """

    def __init__(self, source: str, name: str, device: torch.device, options: Sequence[str] = ()) -> None:
        import cupy

        self._cupy = cupy
        self._device = device
        self._index = device.index or 0
        with cupy.cuda.Device(self._index):
            self._function = _module(source, tuple(options), self._index).get_function(name)
        self._shared_limit = _DEFAULT_SHARED_BYTES
        self._streams: dict[int, Any] = {}

    def __call__(self, grid: Sequence[int], block: Sequence[int], *arguments: Any, shared_bytes: int = 0) -> None:
        if 0 in grid:
            return
        stream = torch.cuda.current_stream(self._device)
        if stream.cuda_stream not in self._streams:
            self._streams[stream.cuda_stream] = self._cupy.cuda.Stream.from_external(stream)
        with self._cupy.cuda.Device(self._index):
            if shared_bytes > self._shared_limit:
                self._function.max_dynamic_shared_size_bytes = self._shared_limit = shared_bytes
            self._function(
                tuple(grid),
                tuple(block),
                tuple(_argument(value) for value in arguments),
                shared_mem=shared_bytes,
                stream=self._streams[stream.cuda_stream],
            )


def _argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return np.uint64(value.data_ptr())
    return np.uint64(0) if value is None else value
