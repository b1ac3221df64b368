"""Where values live: matrices that pass between steps, and one block for all small constants."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from kernels.dpiframe.fuse import Step
from kernels.dpiframe.graph import Layout, Node

_POOL_ALIGNMENT = 64


@dataclass(frozen=True)
class Buffer:
    """A matrix with `pitch` cells for each row of the batch, or for just one if it is shared.

    `number` counts within its place. In the pool it is an offset in bytes. A local buffer lasts for one row of a step.
    """

    place: Literal["input", "output", "work", "local", "pool"]
    number: int
    dtype: torch.dtype
    pitch: int
    shared: bool = False
    start: int | None = None  # the first byte of a local buffer that lies in an arena

    @property
    def end(self) -> int:
        return (self.start or 0) + self.pitch * self.dtype.itemsize

    def overlaps(self, other: "Buffer") -> bool:
        """Whether two buffers take turns in the same bytes of an arena."""
        if self.start is None or other.start is None or self == other:
            return False
        return self.start < other.end and other.start < self.end


class Memory:
    def __init__(self) -> None:
        self.pool = bytearray()
        self._tenants: dict[Buffer, tuple[Any, set[Step]]] = {}

    @property
    def work(self) -> list[Buffer]:
        return list(self._tenants)

    def constant(self, values: NDArray[Any]) -> Buffer:
        self.pool += bytes(-len(self.pool) % _POOL_ALIGNMENT)
        dtype = getattr(torch, values.dtype.name)
        buffer = Buffer("pool", len(self.pool), dtype, values.size, shared=True)
        self.pool += np.ascontiguousarray(values).tobytes()
        return buffer

    def allocate(self, node: Node, writer: Step, readers: set[Step]) -> Buffer:
        """A work buffer. One whose last users have surely ended is used again, which keeps the work in the cache."""
        pitch = node.detail.pitch if isinstance(node.detail, Layout) else node.width
        padding = (node.op, node.detail.places.tobytes()) if pitch != node.width else None
        form = (node.dtype, pitch, node.shared, padding)
        free = (buffer for buffer, (had, users) in self._tenants.items() if had == form and users <= writer.earlier)
        buffer = next(free, Buffer("work", len(self._tenants), node.dtype, pitch, node.shared))
        self._tenants[buffer] = (form, {writer, *readers})
        return buffer
