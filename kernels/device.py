"""The one place where a device is chosen."""

import re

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


def synchronize(device: torch.device) -> None:
    """Wait for this thread's stream. Raises if the device has a sticky error."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
