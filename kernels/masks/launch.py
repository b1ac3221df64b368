"""What the mask kernels share on the way to a device."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kernels import cuda
from kernels.transfer import fill

BLOCK = (256,)
WORDS_A_WARP = 8


@functools.cache
def kernel(file: str, name: str, device: torch.device) -> cuda.Kernel:
    return cuda.kernel(Path(__file__).with_name(file), name, device)


def grid(work: int, a_warp: int) -> tuple[int]:
    """Enough blocks for each warp to take `a_warp` pieces of the work."""
    return (-(-work // (a_warp * BLOCK[0] // 32)),)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """An array that outlives the call, complete for every stream. PyTorch does little with uint32, so it is int32."""
    array = np.require(array, requirements=["C", "W"])
    source = torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
    if device.type != "cuda":
        return source
    rest = array.reshape(-1).view(np.uint8)

    def read(piece: np.ndarray) -> None:
        nonlocal rest
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]

    return fill(torch.empty_like(source, device=device), read)
