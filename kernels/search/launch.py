"""The search kernels, compiled once a process."""

import functools
from pathlib import Path

import torch

from kernels import cuda
from kernels.device import DeviceError

THREADS = 256


@functools.cache
def kernel(file: str, name: str, device: torch.device, **constants: int) -> cuda.Kernel:
    if (found := torch.cuda.get_device_capability(device)) < (8, 0):
        raise DeviceError(f"search needs a GPU of compute capability 8.0 or later, not {found}; use --device cpu")
    return cuda.kernel(Path(__file__).with_name(file), name, device, **constants)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
