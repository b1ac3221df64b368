"""Rewrites of the graph, in the order in which they run."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kernels.dpiframe.graph import COPIES, REDUCTIONS, Dense, Elements, Graph, Layout, Node
from kernels.dpiframe.rows import Rows, apply

# Tensor cores want rows that start on 16 bytes.
_ALIGNMENT = 8


def merge_siblings(graph: Graph) -> None:
    """Make one node of those that are computed alike and read side by side, such as every field's lookup.

    Nodes of one kind are equally far from the inputs, so none depends on another. Merging goes from the outputs back,
    and each merge puts the merged nodes' own sources side by side.
    """
    kinds: dict[Any, int] = {}
    kind: dict[Node, int] = {}
    depth: dict[Node, int] = {}
    levels: dict[int, dict[Node, None]] = defaultdict(dict)
    for node in graph.nodes():
        key: Any = (node.shared, node.dtype) if node.op == "input" else node.dtype
        if node.operands and (not node.fusible or node.op in COPIES):
            key = node
        elif node.operands:
            sources = (frozenset(kind[owner] for owner in graph.owners(operand)) for operand in node.operands)
            key = (node.op, node.dtype, node.operands[0].shape[1:], *sources)
        kind[node] = kinds.setdefault(key, len(kinds))
        depth[node] = max((depth[source] + 1 for source in graph.sources(node)), default=0)
        levels[depth[node]][node] = None
    for level in sorted(levels, reverse=True):
        for operand in [operand for node in levels[level] for operand in node.operands]:
            alike = defaultdict(list)
            for owner in graph.owners(operand):
                if owner.fusible:
                    alike[kind[owner]].append(owner)
            for first, *others in alike.values():
                if others:
                    merged = _merge(graph, [first, *others])
                    kind[merged], depth[merged] = kind[first], depth[first]
                    kept = (node for node in levels[depth[first]] if node is not first and node not in others)
                    levels[depth[first]] = dict.fromkeys([*kept, merged])


def _merge(graph: Graph, nodes: list[Node]) -> Node:
    operands = [np.concatenate(parts) for parts in zip(*(node.operands for node in nodes), strict=True)]
    merged = graph.add(nodes[0].op, nodes[0].dtype, len(operands[0]), operands)
    graph.replace(nodes, merged.elements)
    return merged


def fold_into_products(graph: Graph, *, relu: bool) -> None:
    """Absorb what alone follows a product: scales and shifts, which batch norm is, and perhaps a ReLU."""
    readers = graph.readers()
    for node in [node for node in readers if node.op == "product"]:
        while len(readers[node]) == 1 and not node.detail.relu:
            reader = readers[node][0]
            dense = _absorb(graph, node, reader, relu)
            if dense is None:
                break
            node.detail, readers[node] = dense, readers[reader]
            graph.replace([reader], node.elements)


def _absorb(graph: Graph, node: Node, reader: Node, relu: bool) -> Dense | None:
    if reader.op not in ("mul", "add", "max"):
        return None
    dense: Dense = node.detail
    own, other = reader.operands if graph.whole(reader.operands[0]) is node else reader.operands[::-1]
    values = graph.values(other)
    if values is None or graph.whole(own) is not node:
        return None
    values = values.reshape(dense.repeat, -1)
    if (values != values[0]).any() or not np.isfinite(values).all():
        return None
    vector = torch.from_numpy(values[0]).to(graph.device)
    if reader.op == "max":
        return replace(dense, relu=True) if relu and not values.any() else None
    if reader.op == "add":
        return replace(dense, bias=vector if dense.bias is None else dense.bias + vector)
    return replace(
        dense, weight=dense.weight * vector[:, None], bias=None if dense.bias is None else dense.bias * vector
    )


def prepare_products(graph: Graph, target: str, precision: str) -> None:
    """Give each product its operand as one matrix, in the form that the device multiplies.

    A CPU multiplies float32, and so does a GPU for the single row of a shared product. Otherwise a GPU takes halves.
    """
    by_operand = defaultdict(list)
    for node in graph.nodes():
        if node.op == "product":
            by_operand[graph.homes(node.operands[0]).tobytes(), node.detail.repeat].append(node)
    for products in by_operand.values():
        if target == "cpu" or products[0].shared:
            _feed_float32(graph, products, target)
        elif precision == "half":
            _feed_half(graph, products)
        else:
            _feed_split(graph, products)


def _feed_float32(graph: Graph, products: list[Node], target: str) -> None:
    operand = products[0].operands[0]
    source = graph.whole(operand)
    if source is None or source.op in ("input", "constant", "literal"):
        source = graph.add(
            "copy", torch.float32, len(operand), [operand], Layout(np.arange(len(operand)), len(operand))
        )
    for node in products:
        dense: Dense = node.detail
        if target == "cpu":
            # MKL multiplies one row twice as fast by a weight stored inputs first. The next kernel adds the bias free.
            plain = Dense(dense.weight.T.contiguous().T, repeat=dense.repeat)
            y = Rows(graph, _product(graph, source, plain, torch.float32, len(dense.weight))[None], 0, torch.float32)
            graph.replace([node], (y if dense.bias is None else y + dense.bias).elements.ravel())
        else:
            node.operands, node.detail = [source.elements], replace(dense, weight=dense.weight.contiguous())


def _feed_half(graph: Graph, products: list[Node]) -> None:
    operand, layout = products[0].operands[0], _padded(products[0].detail, 1)
    source = graph.whole(operand)
    if source is None or source.dtype != torch.float16 or layout.pitch != len(operand):
        source = graph.add("copy", torch.float16, len(operand), [operand], layout)
    for node in products:
        dense: Dense = node.detail
        bias = None if dense.bias is None else _pad(dense.bias).half()
        half = replace(dense, weight=_pad(dense.weight).half(), bias=bias)
        graph.replace([node], _product(graph, source, half, torch.float16, len(dense.weight)).ravel())


def _feed_split(graph: Graph, products: list[Node]) -> None:
    """Float32 accuracy from one product of halves: [lo, hi, hi] times [HI, LO, HI], where x = hi + lo.

    Half has a narrow range, so powers of two, which round nothing, move everything into it. Each input is scaled by its
    largest weight, so that its size is its importance; then each row, and each output's weights, by their largest.
    """
    first: Dense = products[0].detail
    balance = _power_of_two(torch.cat([node.detail.weight for node in products]).abs().amax(0))
    x = Rows(graph, products[0].operands[0].reshape(1, first.repeat, -1), 0, torch.float32) * balance
    unit = apply("unit", apply("abs", x).reduce("amax", 2))
    scaled = (x * apply("invert", unit)).elements.ravel()
    source = graph.add("split", torch.float16, len(scaled), [scaled], _padded(first, 3))
    for node in products:
        dense: Dense = node.detail
        weight = dense.weight / balance
        units = _power_of_two(weight.abs().amax(1)) * 2.0**-14
        weight = _pad(weight / units[:, None])
        high = weight.half()
        halves = Dense(torch.cat([high, (weight - high).half(), high], 1), repeat=dense.repeat)
        y = Rows(graph, _product(graph, source, halves, torch.float32, len(units))[None], 0, torch.float32)
        y = y * units * unit
        graph.replace([node], (y if dense.bias is None else y + dense.bias).elements.ravel())


def _product(graph: Graph, source: Node, dense: Dense, dtype: torch.dtype, outputs: int) -> Elements:
    node = graph.add("product", dtype, dense.repeat * len(dense.weight), [source.elements], dense)
    return node.elements.reshape(dense.repeat, -1)[:, :outputs]


def _power_of_two(sizes: torch.Tensor) -> torch.Tensor:
    """The largest that is no greater. Zero gets a tiny one, since what it scales does not matter."""
    return (sizes.clamp(2.0**-60, 2.0**60).view(torch.int32) & 0x7F800000).view(torch.float32)


def _pad(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(
        tensor, [n for size in tensor.shape[::-1] for n in (0, -size % _ALIGNMENT)]
    ).contiguous()


def _padded(dense: Dense, parts: int) -> Layout:
    inputs = dense.weight.shape[1]
    part = inputs + -inputs % _ALIGNMENT
    places = np.arange(dense.repeat)[:, None] * parts * part + np.arange(inputs)
    return Layout(places.ravel(), dense.repeat * parts * part, part)


def join_operands(graph: Graph) -> None:
    """Gather an operand that lies in several nodes into one, which all who read those same elements share."""
    joins: dict[bytes, Node] = {}
    nodes = graph.nodes()
    mixed = [(node, place) for node in nodes for place, x in enumerate(node.operands) if len(graph.owners(x)) > 1]
    keys = [np.unique(graph.homes(node.operands[place])).tobytes() for node, place in mixed]
    # The first reader sets the order of a join, and a reduction's order is the least likely to suit the others.
    for (node, place), key in sorted(zip(mixed, keys, strict=True), key=lambda item: item[0][0].op in REDUCTIONS):
        operand = node.operands[place]
        if (values := graph.values(operand)) is not None:
            node.operands[place] = graph.constant(values)
            continue
        if node.op in COPIES and keys.count(key) == 1:
            continue
        if key not in joins:
            order = min((operand.ravel(), operand.T.ravel()), key=lambda x: (np.diff(graph.homes(x)) != 1).sum())
            order = order[np.sort(np.unique(graph.homes(order), return_index=True)[1])]
            dtype = torch.float32 if graph.owners(order)[0].dtype.is_floating_point else torch.int64
            joins[key] = graph.add("join", dtype, len(order), [order], Layout(np.arange(len(order)), len(order)))
        homes = graph.homes(joins[key].operands[0])
        sorter = np.argsort(homes)
        node.operands[place] = joins[key].elements[sorter[np.searchsorted(homes, graph.homes(operand), sorter=sorter)]]


def read_halves(graph: Graph, step_of: dict[Node, Any]) -> None:
    """Where a value is stored in half for a product, later kernels read that, and it is never stored in float32."""
    nodes = graph.nodes()
    halves = {
        graph.whole(node.operands[0]): node
        for node in nodes
        if node.op == "copy" and node.dtype == torch.float16 and node.detail.pitch == node.width
    }
    for node in nodes:
        for place, operand in enumerate(node.operands if node.fusible and node.dtype == torch.float32 else ()):
            source, *others = graph.owners(operand)
            if not others and source in halves and step_of.get(source) == step_of[halves[source]] != step_of[node]:
                node.operands[place] = halves[source].elements[graph.columns(operand)]
