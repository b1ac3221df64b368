"""What the mask kernels share in being launched."""

from pathlib import Path

import torch

from kernels import cuda

_FOLDER = Path(__file__).parent
BLOCK = (256,)
WORDS_A_WARP = 8


def kernel(file: str, name: str, device: torch.device) -> cuda.Kernel:
    return cuda.kernel(_FOLDER / file, name, device)


def grid(work: int, a_warp: int) -> tuple[int]:
    """Enough blocks for each warp to take `a_warp` pieces of the work."""
    return (-(-work // (a_warp * BLOCK[0] // 32)),)
