"""Where each input has its batch: first, second as in [tables, batch], or nowhere, as the ids of ragged bags have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, fx

from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.trace import BAGS, record_once

ID_TYPES = (torch.int32, torch.int64)
_MAX_TRIALS = 16


@dataclass(frozen=True)
class Ragged(Shape):
    """The ids or weights of bags, end to end along the last dimension. A matrix has a line for each table."""


@dataclass(frozen=True)
class Offsets(Ragged):
    """Where each row's bag starts."""

    closed: bool = False  # one more says where the last bag ends


def possible_shapes(
    forward: Callable[..., Any], examples: Sequence[Tensor], shared: Sequence[bool]
) -> Iterator[list[Shape]]:
    """Each way to read the examples that gives all the same batch size. Having the batch first is preferred."""
    ragged = _ragged_inputs(forward, examples)
    choices: list[list[Shape]] = []
    for number, x in enumerate(examples):
        axes = range(min(x.dim(), 1 if shared[number] else 2))
        dense = [Shape((*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis, x.dtype) for axis in axes]
        choices.append([ragged[number]] if number in ragged else dense)

    def size(number: int, shape: Shape) -> int | None:
        return None if shared[number] else rows_of(examples[number], shape)

    sizes = dict.fromkeys(size(number, shape) for number, own in enumerate(choices) for shape in own)
    readings: list[list[Shape]] = []
    for rows in (rows for rows in sizes if rows is not None):
        fitting = [
            [shape for shape in own if size(number, shape) in (rows, None)] for number, own in enumerate(choices)
        ]
        readings += map(list, islice(product(*fitting), _MAX_TRIALS))
    yield from sorted(readings, key=lambda shapes: sum(shape.axis for shape in shapes))


def rows_of(x: Tensor, shape: Shape) -> int | None:
    """The batch size that an input shows, if it shows one."""
    if isinstance(shape, Offsets):
        return max(0, x.shape[-1] - shape.closed)
    return None if isinstance(shape, Ragged) else x.shape[shape.axis]


def probe(example: Tensor, shape: Shape, rows: int) -> Tensor:
    """The example with this many rows. Each bag gets one id."""
    if isinstance(shape, Offsets):
        starts = torch.arange(rows + shape.closed, dtype=example.dtype, device=example.device)
        return starts.repeat(*example.shape[:-1], 1)
    if not (size := example.shape[shape.axis]):
        return example.new_zeros(*example.shape[: shape.axis], rows, *example.shape[shape.axis + 1 :])
    return example.detach().index_select(shape.axis, torch.arange(rows, device=example.device) % size).contiguous()


def _ragged_inputs(forward: Callable[..., Any], examples: Sequence[Tensor]) -> dict[int, Shape]:
    """Those that reach an `EmbeddingBag` whose offsets are an input. To find out, the model runs on the example."""
    if not any(map(_could_be_offsets, examples)):
        return {}
    found: dict[int, Shape] = {}
    for node in record_once(forward, [x.detach() for x in examples])[0].nodes:  # one tensor may be two inputs
        if getattr(node.target, "overloadpacket", None) in BAGS:
            ids, offsets, weights, closed = (_argument(node, place) for place in (1, 2, 6, 7))
            if (number := _input_behind(offsets)) is None:
                continue
            for part in {_input_behind(ids), _input_behind(weights), number} - {None}:
                assert part is not None
                x = examples[part]
                form = ((*x.shape[:-1], 1), x.dim() - 1, x.dtype)
                found[part] = Offsets(*form, closed=bool(closed)) if part == number else Ragged(*form)
    return found


def _could_be_offsets(x: Tensor) -> bool:
    if x.dtype not in ID_TYPES or x.dim() not in (1, 2) or (x.dim() == 2 and not x.numel()):
        return False
    return not x[..., :1].any() and bool((x.diff() >= 0).all())


def _argument(node: fx.Node, place: int) -> Any:
    return node.args[place] if place < len(node.args) else None


def _input_behind(node: fx.Node | None) -> int | None:
    """The input that an argument is taken from, through each operator's first operand."""
    while node is not None and node.op != "placeholder":
        node = next(iter(node.all_input_nodes), None)
    return None if node is None else int(str(node.target).removeprefix("input"))
