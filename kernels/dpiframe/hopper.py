"""How a product is tiled, and its weights laid out, for `hopper.cuh`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

OUTPUT_MULTIPLE = 8
_SLOT_ROW_BYTES = 128
_RING_BYTES = 220 * 1024
# On an H100, 624 -> 256 in half takes 2.9 us with a slot for each turn and 3.2 with six; split, 7.4 and 7.0.
_SLOTS = {False: 10, True: 6}
# The tiles are chosen to fill this many multiprocessors with a batch of this many rows.
_PROCESSORS, _BATCH = 132, 2048
# Over half of a multiprocessor's shared memory. Blocks that start early crowd onto the few idle multiprocessors unless
# each takes this much, which on an H200 costs three layers of 256 4 of 32 us.
ALONE_BYTES = 116 * 1024


@dataclass(frozen=True)
class Tiled:
    """A product that is generated together with what follows it."""

    weight: Tensor  # [column tiles, turns, columns, 64 halves]
    inputs: int
    outputs: int
    split: bool
    rows: int  # of a tile
    looped: bool = False  # a block takes one tile of rows after another

    @property
    def slots(self) -> int:
        _, turns, columns, _ = self.weight.shape
        return min(turns, _SLOTS[self.split], _RING_BYTES // ((self.rows + columns) * _SLOT_ROW_BYTES))

    @property
    def lanes(self) -> int:
        return _lanes(self.split)

    @property
    def threads(self) -> int:
        """Past one multiplying warpgroup, the fetching one must be whole too, to give up its registers."""
        return 384 if self.rows > 64 else 160

    @property
    def shared_bytes(self) -> int:
        return self.slots * ((self.rows + self.weight.shape[2]) * _SLOT_ROW_BYTES + 16) + 1024

    def for_large_batches(self) -> "Tiled":
        """On an H100, a DCNv2 on 32,000 rows takes 0.79 of the time in this form, and in half 0.62."""
        return replace(self, rows=128, looped=True)


def tile(weight: Tensor, *, split: bool) -> Tiled:
    """From [outputs, inputs] in float32, within the range of half."""
    outputs, inputs = weight.shape
    rows, columns = min(
        ((rows, columns) for rows in (64, 128) for columns in (32, 64, 96, 128, 160)),
        key=lambda shape: _cost(shape[0], shape[1], outputs),
    )
    weight = pad(weight, (0, -inputs % (32 if split else 64), 0, -outputs % columns))
    # Tensor cores deal columns out to four threads in pairs. In this order, each thread's are neighbours.
    weight = weight.unflatten(0, (-1, 4, _lanes(split) // 2, 2)).transpose(1, 2).flatten(0, 3)
    if split:
        weight = weight.unflatten(1, (-1, 4, 4, 2)).transpose(2, 3).flatten(2)
        weight = torch.cat([weight, weight - weight.half()], 2)
    chunks = weight.half().reshape(len(weight) // columns, columns, -1, 8, 8).transpose(1, 2)
    column = torch.arange(columns, device=weight.device)[:, None]
    swizzled = chunks[:, :, column, torch.arange(8, device=weight.device) ^ column % 8].flatten(3).contiguous()
    return Tiled(swizzled, inputs, outputs, split, rows)


def _lanes(split: bool) -> int:
    """Neighbouring results that a thread holds: 16 bytes of the next product's operand."""
    return 4 if split else 8


def _cost(rows: int, columns: int, outputs: int) -> int:
    """Waves of blocks, times what one block multiplies and fetches."""
    blocks = _BATCH // rows * -(-outputs // columns)
    return -(-blocks // _PROCESSORS) * (rows * columns + 32 * (rows + columns))
