"""`EmbeddingBag` with offsets that are an input, so that each row's bag has a length of its own.

A `bag` node is a lookup that reads its ids straight from the inputs. Its one operand names each element's table and
column, and `Graph.bags` says where that table's ids are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.dpiframe.graph import Elements, Graph
from kernels.dpiframe.inputs import ID_TYPES, Offsets, Ragged
from kernels.dpiframe.rows import Rows
from kernels.dpiframe.trace import UnsupportedError

MODES = ("sum", "mean", "max")
_UNCHANGED = ("alias", "detach", "clone")


@dataclass(frozen=True)
class Line:
    """A ragged input, or one line of it."""

    input: int
    form: Ragged
    shared: bool
    line: int = 0
    matrix: bool = False  # still all of its lines


@dataclass(frozen=True)
class Pooling:
    """What the generated code depends on. Bags that agree in it merge."""

    mode: str
    id_type: torch.dtype
    offset_type: torch.dtype
    weighted: bool
    shared: bool


@dataclass(frozen=True)
class Bag:
    ids: Line
    offsets: Line
    weights: Line | None
    padding: int  # the id that is left out, or -1


def pass_on(name: str, whole: Any, *arguments: Any, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """What may happen to a ragged input on its way to a bag: taking a line, and widening its ids."""
    if isinstance(whole, Line):
        if name in _UNCHANGED or (name == "_to_copy" and whole.form.dtype in ID_TYPES and dtype == torch.int64):
            return whole
        lines = [replace(whole, line=line, matrix=False) for line in range(whole.form.one_row[0] * whole.matrix)]
        if lines and name == "unbind" and arguments in ((), (0,)):
            return lines
        if lines and name == "select" and arguments[0] == 0:
            return lines[arguments[1]]
    raise UnsupportedError(f"it applies {name} to the ids or offsets of bags of varying length")


def pool(
    graph: Graph,
    weight: Any,
    ids: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Rows:
    """Takes the arguments of `aten._embedding_bag`."""
    lines = [ids, offsets] if weights is None else [ids, offsets, weights]
    if not all(isinstance(x, Line) and not x.matrix and x.shared == ids.shared for x in lines):
        raise UnsupportedError("the ids, offsets and weights of a bag are not all inputs that are passed on unchanged")
    if not isinstance(offsets.form, Offsets) or offsets.form.closed != include_last_offset:
        raise UnsupportedError("its bags read one input of offsets in different ways")
    if not isinstance(weight, Tensor) or weight.dtype != torch.float32 or not 0 < len(weight) < 2**31:
        raise UnsupportedError("the table of a bag is not a weight in float32")
    columns = graph.table(weight)
    graph.bags[len(graph.tables) - 1] = Bag(ids, offsets, weights, padding_idx)
    pooling = Pooling(MODES[mode], ids.form.dtype, offsets.form.dtype, weights is not None, ids.shared)
    node = graph.add("bag", torch.float32, len(columns), [columns], pooling)
    node.shared = pooling.shared
    return Rows(graph, node.elements[None], 0, torch.float32)


def entries(tables: Elements, bags: Sequence[Bag]) -> Elements:
    """As `Bag` in bags.cuh: after each table's own entry, the input and line of each part, and the padding id."""
    parts = [[bag.ids, bag.offsets, bag.weights or bag.ids] for bag in bags]
    lines = np.array([[part.line << 32 | part.input for part in own] for own in parts])
    return np.column_stack([tables, lines, [bag.padding for bag in bags]])
