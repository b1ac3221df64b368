"""The rows' vectors as the kernels read them: half precision to score with, and 8 bits to rule rows out."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kernels.search.launch import ceil_div

SLACK_RATIO = 128.0  # a row's slack is at least its length over this; about the length over the 8-bit error
_HALF_TOP = 14  # a row's largest value is scaled to just under 2**14, so that any float32 size fits
_LEAST_EXPONENT = -100  # keeps every scale and step a normal float32


@dataclass(frozen=True)
class Vectors:
    """Rows are padded with zeros to a multiple of 32, and columns to a multiple of 64."""

    size: int
    dim: int
    halves: Tensor  # float16 [rows, width]
    scales: Tensor  # float32 [rows]: a vector is its halves times this power of two
    codes: Tensor  # int8 [rows, width]
    steps: Tensor  # bfloat16 [rows, 2]: the worth of 1 in its codes; the slack, which bounds what they leave out
    unit: float  # a power of two above every value

    @property
    def width(self) -> int:
        return self.halves.shape[1]

    def decode(self, rows: Tensor | slice, unit: float = 1.0) -> Tensor:
        scales = (self.scales[rows].double() / unit).float()
        return self.halves[rows, : self.dim].float().mul_(scales[:, None])

    def take(self, order: Tensor) -> Self:
        """The same vectors with old row `order[i]` as row `i`."""
        rows = torch.cat([order, torch.arange(self.size, len(self.halves), device=order.device)])
        return replace(self, **{name: getattr(self, name)[rows] for name in ("halves", "scales", "codes", "steps")})


def chunk_rows(width: int, device: torch.device) -> int:
    """How many rows to work on at once: what a CPU's cache holds, or what keeps a GPU busy."""
    return max(1, (1 << 26 if device.type == "cuda" else 1 << 19) // max(width, 1))


def padded_shape(size: int, dim: int) -> tuple[int, int]:
    return 32 * ceil_div(size, 32), 64 * ceil_div(dim, 64)


def allocate_halves(size: int, dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    shape = padded_shape(size, dim)
    scales = torch.full(shape[:1], 2.0 ** (_LEAST_EXPONENT - _HALF_TOP), dtype=torch.float32, device=device)
    return torch.zeros(shape, dtype=torch.float16, device=device), scales


def to_halves(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 vectors, which must be finite, as half-precision ones and their scales."""
    exponents = torch.frexp(vectors.abs().amax(1).clamp_min(2.0**_LEAST_EXPONENT)).exponent - _HALF_TOP
    scales = ((exponents + 127) << 23).view(torch.float32)
    return (vectors / scales[:, None]).half(), scales


def encode(size: int, dim: int, halves: Tensor, scales: Tensor) -> Vectors:
    """Add the 8-bit codes to padded halves."""
    codes = torch.empty_like(halves, dtype=torch.int8)
    steps = torch.zeros((len(halves), 2), dtype=torch.bfloat16, device=halves.device)
    rows = chunk_rows(dim, halves.device)
    for start in range(0, len(halves) if dim else 0, rows):
        part = slice(start, start + rows)
        values = halves[part].float()
        step = _round_up(values.abs().amax(1).clamp_min(127) / 127)[:, None]
        rounded = (values / step).round_()
        codes[part] = rounded
        kept = rounded.mul_(step)
        slack = torch.maximum(values.sub_(kept).norm(dim=1), kept.norm(dim=1) / SLACK_RATIO).clamp_min(1)
        steps[part] = torch.stack([step[:, 0], _round_up(slack)], 1) * scales[part, None]
    unit = float(scales.max()) * 2.0**_HALF_TOP if size else 1.0
    return Vectors(size, dim, halves, scales, codes, steps, unit)


def _round_up(values: Tensor) -> Tensor:
    """The next float32 that bfloat16 holds exactly."""
    return ((values.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
