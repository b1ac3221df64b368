"""Recognizing attention, however the model wrote it, so that its scores are never stored."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kernels.dpiframe.graph import Elements, Graph

_MAX_VALUE_WIDTH = 128  # a GPU's thread keeps half as many sums in registers


@dataclass(frozen=True)
class Attention:
    """`softmax(where(masked, fill, scale * q @ k.T + bias)) @ v`.

    The node's operands are q [heads, queries, depth], k [heads, keys, depth], v [heads, width, keys], and the bias and
    the mask [heads, queries, keys]. Its elements are [queries, heads, width], which is how heads are joined.
    """

    scale: float = 1.0
    fill: float | None = None  # None if there is no mask
    masked_by: bool = True  # the mask's truth value where the fill is taken
    safe: bool = False  # a query whose scores are all -inf gives zeros, and not NaN


def attend(graph: Graph, weights: Elements, values: Elements) -> Elements | None:
    """`weights @ values.mT` as one node, if the weights are a softmax of scaled and masked products."""
    heads, queries, _ = weights.shape
    width = values.shape[1]
    scores, safe = _before_softmax(graph, weights)
    if scores is None or width > _MAX_VALUE_WIDTH:
        return None
    attention = Attention(safe=safe)
    absent = np.broadcast_to(graph.literal(0, torch.float32), weights.shape)
    bias = mask = absent
    while (node := graph.whole(scores)) is None or node.op != "matmul":
        if (factors := _operands(graph, scores, "mul")) and (factor := _uniform(graph, factors[1])) is not None:
            scores = factors[0]
            attention = replace(attention, scale=attention.scale * factor)
        elif (parts := _operands(graph, scores, "div")) and (divisor := _uniform(graph, parts[1])):
            scores = parts[0]
            attention = replace(attention, scale=attention.scale / divisor)
        elif (terms := _operands(graph, scores, "add")) and bias is absent and attention.scale == 1:
            scores, bias = sorted(terms, key=lambda term: _distinct(graph, term), reverse=True)
        elif (choice := _operands(graph, scores, "where")) and bias is absent and mask is absent:
            masked_by = _uniform(graph, choice[1]) is not None
            fill = _uniform(graph, choice[1 if masked_by else 2])
            if fill is None or graph.owners(choice[0])[0].op == "literal":  # which would stand for no mask
                return None
            mask, scores = choice[0], choice[2 if masked_by else 1]
            attention = replace(attention, fill=fill * attention.scale, masked_by=masked_by)
        else:
            return None
    q, k = node.operands[:2]
    if (*q.shape[:2], k.shape[1]) != weights.shape:
        return None
    result = graph.add("attention", torch.float32, heads * queries * width, [q, k, values, bias, mask], attention)
    return result.elements.reshape(queries, heads, width).swapaxes(0, 1)


def _before_softmax(graph: Graph, weights: Elements) -> tuple[Elements | None, bool]:
    """The scores, if the weights are their softmax over the last axis, and whether it is the safe one."""
    guard = _operands(graph, weights, "where")
    quotient = _operands(graph, guard[2] if guard else weights, "div")
    exponent = quotient and _operands(graph, quotient[0], "exp")
    difference = exponent and _operands(graph, exponent[0], "sub")
    if not difference:
        return None, False
    scores, top = difference
    if not _reduces(graph, top, "amax", scores) or not _reduces(graph, quotient[1], "sum", quotient[0]):
        return None, False
    if not guard:
        return scores, False
    test = _operands(graph, guard[0], "eq")
    safe = bool(test) and np.array_equal(test[0], top) and _uniform(graph, test[1]) == -np.inf
    return (scores, True) if safe and _uniform(graph, guard[1]) == 0 else (None, False)


def _operands(graph: Graph, elements: Elements, op: str) -> list[Elements]:
    """What each of the elements is computed from, if all come from one node of this operator."""
    node, *others = graph.owners(elements)
    return [] if others or node.op != op else [operand[graph.columns(elements)] for operand in node.operands]


def _reduces(graph: Graph, results: Elements, op: str, terms: Elements) -> bool:
    found = _operands(graph, results[..., 0], op)
    return bool(found) and bool((results == results[..., :1]).all()) and np.array_equal(found[0], terms)


def _distinct(graph: Graph, elements: Elements) -> int:
    """Scores have a value for each query and key, and a bias is usually broadcast or constant."""
    return 0 if graph.values(elements) is not None else len(np.unique(elements))


def _uniform(graph: Graph, elements: Elements) -> float | None:
    values = graph.values(elements)
    return float(values.flat[0]) if values is not None and (values == values.flat[0]).all() else None
