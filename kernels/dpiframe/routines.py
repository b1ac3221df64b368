"""A stage that multiplies matrices is a call of a routine, whose operands are strided views of buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels.dpiframe.graph import MATRICES, Elements, Graph, Node
from kernels.dpiframe.matrices import strides_of, unbroadcast
from kernels.dpiframe.memory import Buffer, Memory

STEP = 8  # inputs that a tensor core takes at once
_GAP = 8  # cells; a half warp reads eight from each of four rows, which then lie in different banks
_ROLES = {"matmul": ("left", "right", "bias"), "attention": ("queries", "keys", "values", "bias", "mask")}


@dataclass(frozen=True)
class View:
    """Cell [b, i, k] is at `base + b * strides[0] + i * strides[1] + k // STEP * per_step + k % STEP * strides[2]`."""

    buffer: Buffer
    shape: tuple[int, ...]
    base: int
    strides: tuple[int, ...]
    per_step: int

    @classmethod
    def of(cls, buffer: Buffer, cells: Elements) -> "View":
        strides = strides_of(cells)
        assert strides is not None
        return cls(buffer, cells.shape, int(cells.flat[0]), strides, STEP * strides[2])


@dataclass(frozen=True)
class Routine:
    """A call of `matmul`, `attention` or `bilinear`. An operand that is left out is None."""

    op: str
    operands: Sequence[View | None]
    result: View
    detail: Any
    exact: bool  # on a GPU; otherwise the operands are rounded to the precision of half

    @property
    def views(self) -> list[View]:
        return [view for view in (*self.operands, self.result) if view is not None]


def routine_of(
    graph: Graph, memory: Memory, node: Node, view_of: Callable[[Elements], View], *, cpu: bool, exact: bool
) -> Routine:
    """`view_of` finds computed elements. Constants are put in the pool here."""
    if node.op == "bilinear":
        sides = [view_of(operand[None, None]) for operand in node.operands]
        weights = View(memory.constant(node.detail.weight), (), 0, (), 0)
        return Routine(node.op, [*sides, weights], view_of(node.elements[None, None]), node.detail, exact)
    operands: list[View | None] = []
    for role, operand in zip(_ROLES[node.op], node.operands, strict=True):
        values = graph.values(operand)
        if values is None:
            operands.append(view_of(operand))
        elif role in ("bias", "mask") and graph.owners(operand)[0].op == "literal" and not values.any():
            operands.append(None)
        elif role == "right":
            operands.append(_weight_view(memory, values, cpu=cpu))
        else:
            operands.append(_constant_view(memory, values, graph.homes(operand)))
    return Routine(node.op, operands, view_of(_result_elements(node)), node.detail, exact)


def cost(node: Node) -> int:
    """Of one row, in numbers that other stages compute. A routine multiplies about 16 times as fast."""
    if node.op == "bilinear":
        inputs = node.detail.wide * node.detail.narrow
    else:
        inputs = node.operands[0].shape[2] if node.op == "matmul" else 4 * node.operands[1].shape[1]
    return 1 + node.width * inputs // 16


def _result_elements(node: Node) -> Elements:
    """[batch, m, n]."""
    batch, rows, _ = node.operands[0].shape
    if node.op == "attention":
        return node.elements.reshape(rows, batch, -1).swapaxes(0, 1)
    return node.elements.reshape(batch, rows, -1)


def _constant_view(memory: Memory, values: NDArray[Any], homes: Elements) -> View:
    distinct = values[unbroadcast(homes)]
    cells = np.broadcast_to(np.arange(distinct.size).reshape(distinct.shape), values.shape)
    return View.of(memory.constant(distinct), cells)


def _weight_view(memory: Memory, weight: NDArray[Any], *, cpu: bool) -> View:
    """[batch, n, k], laid out so that what a CPU's vector or a GPU's warp reads at once is one run."""
    batch, outputs, inputs = weight.shape
    if cpu:
        cells = np.arange(weight.size).reshape(batch, inputs, outputs).swapaxes(1, 2)
        return View.of(memory.constant(weight.swapaxes(1, 2)), cells)
    padded = np.pad(weight, ((0, 0), (0, 0), (0, -inputs % STEP)))
    buffer = memory.constant(padded.reshape(batch, outputs, -1, STEP).swapaxes(1, 2))
    return View(buffer, weight.shape, 0, (padded[0].size, STEP, 1), outputs * STEP)


def spaced_cells(graph: Graph, node: Node, readers: Sequence[Node]) -> Elements:
    """Where a GPU keeps each element of a local node: with a gap after each row, if tensor cores read or write it."""
    plain = np.arange(node.width)
    used = [_result_elements(node)] if node.op in MATRICES else []
    used += [x for reader in readers if reader.op in MATRICES for x in reader.operands if graph.owners(x) == [node]]
    if not used:
        return plain
    pitch = max((strides_of(graph.columns(used[0])) or (0, 0, 0))[1:])
    if pitch <= 0 or pitch % (2 * _GAP):
        return plain
    spaced = plain + plain // pitch * _GAP
    return spaced if all(strides_of(spaced[graph.columns(x)]) for x in used) else plain
