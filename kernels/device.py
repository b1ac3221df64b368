"""The one place where a device is chosen."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

import psutil
import torch


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""


def select_device(name: str = "auto") -> torch.device:
    """Resolve `auto`, `cpu` or `cuda[:N]`. A GPU that is absent, or lacks its libraries, is an error."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if match is None:
        raise DeviceError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    number, present = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if number >= present:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA support"
        raise DeviceError(f"device {name} was asked for, but PyTorch ({build}) sees {present} GPUs; use --device cpu")
    try:
        import cupy  # noqa: F401
    except ImportError as error:
        raise DeviceError("the GPU kernels need CuPy: install adframe[gpu], or use --device cpu") from error
    return torch.device("cuda", number)


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def _public_stream_handle(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The driver's handle of this thread's stream on a GPU. PyTorch's private way there takes 0.2 us, and its public one 3.
stream_handle: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream_handle)


def synchronize(device: torch.device) -> None:
    """Wait for this thread's stream. Raises if the device has a sticky error."""
    if (index := _gpu_index(device)) is not None:
        _stream(index, stream_handle(index)).synchronize()


# Cached, since reading a device's type and making a stream's object take several times as long as a short wait.
@functools.cache
def _gpu_index(device: torch.device) -> int | None:
    return (device.index or 0) if device.type == "cuda" else None


@functools.cache
def _stream(index: int, handle: int) -> torch.Stream:
    return torch.accelerator.current_stream(index)


def check_alive(device: torch.device) -> None:
    """Run a trivial operation, which raises if the device can no longer run any."""
    torch.ones(1, device=device).item()


def free_bytes(device: torch.device) -> int:
    """The memory that this process could still take on the device."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def used_bytes(device: torch.device) -> int:
    """The memory that this process holds on the device."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


@contextlib.contextmanager
def loading(device: torch.device) -> Iterator[None]:
    """Work that must not queue in front of requests. It runs on a stream of its own, and is complete on leaving."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(_loader_stream(device)):
        yield
        synchronize(device)


@functools.cache
def _loader_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the process: PyTorch reuses freed memory only on the stream that took it.
    return torch.cuda.Stream(device)
