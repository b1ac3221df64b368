"""Reading a stored array onto a device, beside a generation that is serving."""

from pathlib import Path

import numpy as np
import torch

from kernels.transfer import fill
from towers.errors import InputError


def read_array(path: Path, dtype: np.dtype, shape: tuple[int | None, ...], device: torch.device) -> torch.Tensor:
    """A `.npy` file. None in `shape` allows any length."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        found, by_column, found_dtype = np.lib.format.read_array_header_1_0(file)
        fits = len(found) == len(shape) and all(size in (None, own) for size, own in zip(shape, found, strict=True))
        if found_dtype != dtype or not fits:
            raise InputError(f"{path} holds {found_dtype} {list(found)}, where the index needs {dtype} {list(shape)}")

        def read(piece: np.ndarray) -> None:
            if file.readinto(piece.data) != len(piece):
                raise InputError(f"{path} is cut short")

        stored = found[::-1] if by_column else found
        tensor = fill(torch.empty(stored, dtype=getattr(torch, dtype.name), device=device), read)
    return tensor.t().contiguous() if by_column else tensor
