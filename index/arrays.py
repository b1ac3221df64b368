"""Reading a stored array onto a device, beside a generation that is serving."""

from pathlib import Path

import numpy as np
import torch

from towers.errors import InputError

_PIECE_BYTES = 1 << 22  # short copies leave a GPU's driver free for requests, and the host never holds the whole


def read_array(path: Path, dtype: np.dtype, shape: tuple[int | None, ...], device: torch.device) -> torch.Tensor:
    """A `.npy` file. None in `shape` allows any length."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        found, by_column, found_dtype = np.lib.format.read_array_header_1_0(file)
        fits = len(found) == len(shape) and all(size in (None, own) for size, own in zip(shape, found, strict=True))
        if found_dtype != dtype or not fits:
            raise InputError(f"{path} holds {found_dtype} {list(found)}, where the index needs {dtype} {list(shape)}")
        tensor = torch.empty(found[::-1] if by_column else found, dtype=getattr(torch, dtype.name), device=device)
        buffer = torch.empty(min(tensor.numel(), _PIECE_BYTES // dtype.itemsize), dtype=tensor.dtype)
        for piece in tensor.view(-1).split(max(len(buffer), 1)):
            if file.readinto(buffer[: len(piece)].numpy().data) != piece.nbytes:
                raise InputError(f"{path} is cut short")
            piece.copy_(buffer[: len(piece)])
    return tensor.t().contiguous() if by_column else tensor
