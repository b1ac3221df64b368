"""Matrix products within a row, which run inside a fused kernel, on values that never leave local memory.

A `matmul` node has the operands left [batch, m, k], right [batch, n, k] and bias [batch, m, n]. Its detail says whether
a ReLU follows.
"""

from collections import defaultdict

import numpy as np
import torch

from kernels.dpiframe.graph import MATRICES, Dense, Elements, Graph, Layout, Node

MIN_SIDE = 8  # of a result; a narrower one would leave most of a tile empty
# Each row of the batch reads the weights anew, so they must stay in the nearest cache.
_MAX_WEIGHTS = 16 * 1024
_MAX_VALUES = 14 * 1024  # of one row's operand and result together


def multiply(
    graph: Graph, left: Elements, right: Elements, bias: Elements | None = None, *, relu: bool = False
) -> Elements:
    """`left @ right.mT + bias`."""
    shape = (*left.shape[:2], right.shape[1])
    bias = np.broadcast_to(graph.literal(0, torch.float32) if bias is None else bias, shape)
    return graph.add("matmul", torch.float32, bias.size, [left, right, bias], relu).elements.reshape(shape)


def is_within_row(product: Node) -> bool:
    """Whether a small weight is applied to many vectors of each row, such as its fields or its history."""
    dense: Dense = product.detail
    values = dense.repeat * sum(dense.weight.shape)
    return dense.repeat >= MIN_SIDE and dense.weight.numel() <= _MAX_WEIGHTS and values <= _MAX_VALUES


def fuse_small_products(graph: Graph) -> None:
    """Those with the same operand, as queries, keys and values have, become one."""
    groups = defaultdict(list)
    for node in graph.nodes():
        if node.op == "product" and is_within_row(node):
            groups[graph.homes(node.operands[0]).tobytes(), node.detail.repeat, node.detail.relu].append(node)
    for (_, repeat, relu), products in groups.items():
        layers: list[Dense] = [node.detail for node in products]
        weight = torch.cat([dense.weight for dense in layers])
        bias = None
        if any(dense.bias is not None for dense in layers):
            parts = [weight.new_zeros(dense.outputs) if dense.bias is None else dense.bias for dense in layers]
            bias = graph.constant(torch.cat(parts).cpu().numpy())
        left = products[0].operands[0].reshape(1, repeat, -1)
        result = multiply(graph, left, graph.constant(weight.cpu().numpy()[None]), bias, relu=relu)
        shares = np.split(result, np.cumsum([dense.outputs for dense in layers[:-1]], dtype=int), axis=2)
        graph.replace(products, np.concatenate([share.ravel() for share in shares]))


def make_operands_strided(graph: Graph) -> None:
    """Copy each operand that is neither constant nor evenly spaced within one computed node."""
    copies: dict[bytes, Node] = {}
    for node in graph.nodes():
        for place, operand in enumerate(node.operands if node.op in MATRICES else ()):
            owner, *others = graph.owners(operand)
            computed = owner.op != "input" and owner.dtype in (torch.float32, torch.int64)
            if (values := graph.values(operand)) is not None:
                if others:
                    node.operands[place] = graph.constant(values)
            elif others or not computed or strides_of(graph.columns(operand)) is None:
                distinct = operand[unbroadcast(graph.homes(operand))]
                if (key := graph.homes(distinct).tobytes()) not in copies:
                    dtype = torch.float32 if owner.dtype.is_floating_point else torch.int64
                    layout = Layout.plain(distinct.size)
                    copies[key] = graph.add("copy", dtype, distinct.size, [distinct.ravel()], layout)
                node.operands[place] = np.broadcast_to(copies[key].elements.reshape(distinct.shape), operand.shape)


def strides_of(cells: Elements) -> tuple[int, ...] | None:
    """The step along each axis, if every step along it is the same."""
    steps = [np.diff(cells, axis=axis) for axis in range(cells.ndim)]
    strides = tuple(int(step.flat[0]) if step.size else 0 for step in steps)
    return strides if all((step == stride).all() for step, stride in zip(steps, strides, strict=True)) else None


def unbroadcast(cells: Elements) -> tuple[slice, ...]:
    """An index that keeps one place of each axis along which nothing changes."""
    return tuple(slice(None if np.diff(cells, axis=axis).any() else 1) for axis in range(cells.ndim))
