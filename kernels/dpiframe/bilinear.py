"""Products whose operand is an outer product, as in xDeepFM's compressed interactions. It is never formed:

    y[o, d] = sum over m of narrow[m, d] * (sum over h of weight[o, h, m] * wide[h, d])

A `bilinear` node reads a copy of `wide` and one of `narrow`, and its detail is the weights as its device reads them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kernels.dpiframe.graph import Dense, Elements, Graph, Layout, Node
from kernels.dpiframe.operands import power_of_two
from kernels.dpiframe.panels import TILE_ROWS
from kernels.dpiframe.rows import Rows

BLOCK_POSITIONS, BLOCK_OUTPUTS = 256, 32  # of a GPU's block
_MIN_SIDE = 4
_MAX_NARROW = 96  # a GPU's block keeps 1 KiB for each
_CPU_LANES = 8


@dataclass(frozen=True)
class Bilinear:
    weight: NDArray[Any]
    outputs: int
    wide: int
    narrow: int
    positions: int


def factor_outer_products(graph: Graph, target: str) -> None:
    for node in graph.nodes():
        if node.op == "product" and not node.shared and (factors := _factors(graph, node)):
            _replace(graph, node, *factors, target)


def _factors(graph: Graph, product: Node) -> tuple[Elements, Elements, Tensor] | None:
    """`wide` and `narrow` as [channels, positions], and the weight as [outputs, wide, narrow]."""
    dense: Dense = product.detail
    operand = product.operands[0].reshape(dense.repeat, -1)
    source, *others = graph.owners(operand)
    if others or source.op != "mul" or not _MIN_SIDE <= dense.repeat <= BLOCK_POSITIONS:
        return None
    sides = [side[graph.columns(operand)].T for side in source.operands]
    for slow, fast in (sides, sides[::-1]):
        run = int(np.argmax(slow[:, 0] != slow[0, 0]))
        if not run or len(slow) % run:
            continue
        slow, fast = (side.reshape(-1, run, dense.repeat) for side in (slow, fast))
        outer = (slow == slow[:, :1]).all() and (fast == fast[:1]).all()
        if outer and _MIN_SIDE <= min(len(slow), run) <= _MAX_NARROW:
            weight = dense.weight.unflatten(1, (-1, run))
            return (slow[:, 0], fast[0], weight) if len(slow) >= run else (fast[0], slow[:, 0], weight.mT)
    return None


def _replace(graph: Graph, product: Node, wide: Elements, narrow: Elements, weight: Tensor, target: str) -> None:
    """For a GPU, powers of two move the weights into the range of half, as in `operands`."""
    dense: Dense = product.detail
    sides = [Rows(graph, side[None], 0, torch.float32) for side in (wide, narrow)]
    positions, units = dense.repeat, None
    if target == "cpu":
        positions += -positions % _CPU_LANES
        packed = _for_cpu(weight)
    else:
        for side, others in enumerate([(0, 2), (0, 1)]):
            balance = power_of_two(weight.abs().amax(others, keepdim=True))
            sides[side] = sides[side] * balance.reshape(-1, 1)
            weight = weight / balance
        units = power_of_two(weight.abs().amax((1, 2))) * 2.0**-14
        packed = _for_gpu(weight / units[:, None, None])
    copies = []
    for x in sides:
        channels = x.shape[1]
        places = np.arange(channels)[:, None] * positions + np.arange(dense.repeat)
        layout = Layout(places.ravel(), channels * positions)
        copies.append(graph.add("copy", torch.float32, places.size, [x.elements.ravel()], layout))
        copies[-1].shared = False
    detail = Bilinear(packed.cpu().numpy(), dense.outputs, len(wide), len(narrow), positions)
    node = graph.add("bilinear", torch.float32, dense.outputs * positions, [copy.elements for copy in copies], detail)
    y = Rows(graph, node.elements.reshape(1, -1, positions)[..., : dense.repeat], 0, torch.float32)
    if units is not None:
        y = y * units[:, None]
    graph.replace([product], y.transpose().elements.ravel())


def _for_cpu(weight: Tensor) -> Tensor:
    """[tiles, narrow, wide, a tile's outputs]."""
    return pad(weight, (0, 0, 0, 0, 0, -len(weight) % TILE_ROWS)).unflatten(0, (-1, TILE_ROWS)).permute(0, 3, 2, 1)


def _for_gpu(weight: Tensor) -> Tensor:
    """[blocks, steps of 16 inputs, narrow, tiles of 8 outputs, 32 threads, 4 high and 4 low halves], and a spare."""
    outputs, wide, narrow = weight.shape
    weight = pad(weight, (0, 0, 0, -wide % 16, 0, -outputs % BLOCK_OUTPUTS))
    halves = torch.stack([weight, weight - weight.half()]).half()
    # high or low, block, tile, g, step, first or second eight inputs, t, one of a pair, narrow
    parts = halves.reshape(2, len(weight) // BLOCK_OUTPUTS, BLOCK_OUTPUTS // 8, 8, -1, 2, 4, 2, narrow)
    return pad(parts.permute(1, 4, 8, 2, 3, 6, 0, 5, 7).flatten(), (0, BLOCK_OUTPUTS * 32))
