"""The callable that `compile` returns: it checks the inputs, makes the outputs, and has a runner fill them."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernels.dpiframe.inputs import ID_TYPES, rows_of
from kernels.dpiframe.plan import Plan


class Runner(Protocol):
    max_rows: int

    def warm(self, rows: int) -> None: ...

    def run(self, inputs: Sequence[Tensor], rows: int, extents: Sequence[int] = ()) -> list[Tensor]:
        """A plan with ragged bags takes `extents`: the first row's number, then each input's last dimension."""


class Signature:
    """How a call's arguments become a flat list of tensors, and back. Other values must stay as in the example."""

    def __init__(self, forward: Callable[..., Any], examples: Sequence[Any], shared: Sequence[str]) -> None:
        self._python = inspect.signature(forward)
        names = []
        for name, value in self._python.bind(*examples).arguments.items():
            starred = self._python.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}[{place}]" for place in range(len(value))] if starred else [name]
        if unknown := [name for name in shared if name not in names]:
            raise ValueError(f"shared names {unknown[0]!r}, but the inputs are {', '.join(names)}")
        paths, self._nesting = pytree.tree_flatten_with_path(tuple(examples))
        self._outline = pytree.tree_unflatten([None] * len(paths), self._nesting)
        self._fixed = {place: leaf for place, (_, leaf) in enumerate(paths) if not isinstance(leaf, Tensor)}
        tensors: list[Any] = [(path, leaf) for path, leaf in paths if isinstance(leaf, Tensor)]
        self.names = [names[path[0].idx] + pytree.keystr(path[1:]) for path, _ in tensors]
        self.shared = [names[path[0].idx] in shared for path, _ in tensors]
        self.plain = all(isinstance(example, Tensor) for example in examples)
        self._lengths = [len(x) if type(x) in (list, tuple) else None for x in examples]
        parts = [x if type(x) in (list, tuple) else [x] for x in examples]
        self._shallow = all(isinstance(x, Tensor) for part in parts for x in part)
        if all(self.shared):
            raise ValueError("at least one input must be a tensor that is not shared, to give the batch its size")

    def flatten(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
        if self._shallow and not keywords and (flat := self._flatten_lists(arguments)):
            return flat
        bound = self._python.bind(*arguments, **keywords)
        leaves, nesting = pytree.tree_flatten(_ordered(bound.args, self._outline))
        if bound.kwargs or nesting != self._nesting:
            raise TypeError(f"the inputs must be arranged as in the example: {', '.join(self.names)}")
        for place, value in self._fixed.items():
            if isinstance(leaves[place], Tensor) or leaves[place] != value:
                raise ValueError(f"an input that is not a tensor must stay {value!r}, as in the example")
        return [leaf for place, leaf in enumerate(leaves) if place not in self._fixed]

    def _flatten_lists(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        """For tensors and lists of them, in a small part of the time that PyTorch's trees take."""
        if [len(x) if type(x) in (list, tuple) else None for x in arguments] != self._lengths:
            return None
        flat: list[Tensor] = []
        for x, length in zip(arguments, self._lengths, strict=True):
            flat += [x] if length is None else x
        return flat

    def nest(self, tensors: Sequence[Tensor]) -> Any:
        leaves: list[Any] = list(tensors)
        for place, value in self._fixed.items():
            leaves.insert(place, value)
        return pytree.tree_unflatten(leaves, self._nesting)


def _ordered(value: Any, outline: Any) -> Any:
    """With its dictionaries' keys in the example's order, so that a caller may list them in any."""
    if type(value) is type(outline) is dict and value.keys() == outline.keys():
        return {key: _ordered(value[key], part) for key, part in outline.items()}
    if type(value) is type(outline) and type(value) in (list, tuple) and len(value) == len(outline):
        return type(value)(map(_ordered, value, outline))
    return value


class Compiled:
    """A compiled model. Call it as you would the model; `plan` says what a call launches."""

    plan: Plan

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def warm(self, *batch_sizes: int) -> None:
        """Prepare for these batch sizes now, so that their first calls are as fast as the rest."""


class Executor(Compiled):
    def __init__(
        self, plan: Plan, runner: Runner, signature: Signature, nesting: pytree.TreeSpec, device: torch.device
    ) -> None:
        self.plan, self._runner, self._signature, self._nesting, self._device = plan, runner, signature, nesting, device
        self._batched = signature.shared.index(False)
        self._count = len(plan.inputs) if signature.plain else -1
        self._simple = nesting.is_leaf() and plan.outputs[0].rows_first
        self._known: dict[int, Callable[..., bool]] = {}  # by batch size: are these inputs like the last good ones?

    def warm(self, *batch_sizes: int) -> None:
        for rows in batch_sizes:
            if rows < 0:
                raise ValueError(f"a batch cannot have {rows} rows")
            for piece in {min(rows, self._runner.max_rows), rows % self._runner.max_rows} - {0}:
                self._runner.warm(piece)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # A whole batch can take a GPU 20 microseconds, so the usual call does as little as it can.
        inputs: Any = arguments
        if keywords or len(arguments) != self._count:
            inputs = self._signature.flatten(arguments, keywords)
        try:
            rows = inputs[self._batched].shape[0]
            known = self._known[rows](*inputs)
        except (AttributeError, LookupError):
            known = False
        outputs = self._runner.run(inputs, rows) if known else self._run_checked(inputs)
        return outputs[0] if self._simple else self._arrange(outputs)

    def has_one_row(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
        """If so, the inputs have also been checked."""
        inputs = self._signature.flatten(arguments, keywords)
        x, form = inputs[self._batched], self.plan.inputs[self._batched]
        if not isinstance(x, Tensor) or x.dim() != len(form.one_row) or rows_of(x, form) != 1:
            return False
        self._conform(inputs)
        return True

    def _arrange(self, outputs: list[Tensor]) -> Any:
        if self._simple:
            return outputs[0]
        arranged = [shape.arrange(output) for shape, output in zip(self.plan.outputs, outputs, strict=True)]
        return pytree.tree_unflatten(arranged, self._nesting)

    def _run_checked(self, given: Sequence[Any]) -> list[Tensor]:
        inputs, rows = self._conform(given)
        most = self._runner.max_rows
        if not rows:
            return [shape.empty(0, self._device) for shape in self.plan.outputs]
        if rows <= most:
            self._known[rows] = guard(inputs, [False] * len(inputs))
            return self._runner.run(inputs, rows)
        pieces = []
        for first in range(0, rows, most):
            parts = [
                x if once else x[first : first + most] for x, once in zip(inputs, self._signature.shared, strict=True)
            ]
            pieces.append(self._runner.run(parts, min(most, rows - first)))
        return [torch.cat(parts) for parts in zip(*pieces, strict=True)]

    def _conform(self, inputs: Sequence[Any]) -> tuple[list[Tensor], int]:
        """Make the inputs contiguous and of the example's types, or say what is wrong with one."""
        names = self._signature.names
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, Tensor) or not x.dim():
                raise TypeError(f"{name} must be a tensor with a row for each row of the batch")
        rows = len(inputs[self._batched])
        conformed = []
        for number, (x, form) in enumerate(zip(inputs, self.plan.inputs, strict=True)):
            expected = [1 if self._signature.shared[number] else rows, *form.one_row[1:]]
            conformed.append(self._checked(number, x, expected, rows).contiguous())
        return conformed, rows

    def _checked(self, number: int, x: Tensor, expected: list[int], rows: int) -> Tensor:
        names, dtype = self._signature.names, self.plan.inputs[number].dtype
        name = names[number]
        if list(x.shape) != expected:
            shared = self._signature.shared[number]
            why = "it is shared, so it has one row" if shared else f"{names[self._batched]} has {rows} rows"
            raise ValueError(f"{name} has shape {list(x.shape)}, and must have {expected}: {why}")
        if x.device != self._device:
            raise ValueError(f"{name} is on {x.device}, but the model was compiled for {self._device}")
        if x.dtype != dtype and x.numel() and not (x.dtype in ID_TYPES and dtype in ID_TYPES):
            raise TypeError(f"{name} is {x.dtype}, but the example was {dtype}")
        if x.dtype == torch.int64 and dtype == torch.int32:  # so that a huge id does not wrap round to a valid one
            x = x.clamp(-(2**31), 2**31 - 1)
        return x.to(dtype)


def guard(inputs: Sequence[Tensor], free: Sequence[bool]) -> Callable[..., bool]:
    """Whether inputs have these ones' shapes, strides, types and device, in a tenth of the time that Python takes.

    A vector that is `free` may have any length. PyTorch keeps this test private. Without it, every call is checked in
    full.
    """
    if len(set(map(id, inputs))) < len(inputs):  # one guard would refuse the same tensor twice
        guards = [guard([x], [own]) for x, own in zip(inputs, free, strict=True)]
        return lambda *given: all(map(operator.call, guards, given))
    sizes: Any = [[None] if own and x.stride() == (1,) else list(x.shape) for x, own in zip(inputs, free, strict=True)]
    strides: Any = [list(x.stride()) for x in inputs]
    try:
        return torch._C._dynamo.guards.TensorGuards(
            *inputs, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
    except (AttributeError, TypeError):
        return lambda *given: False


class Uncompiled(Compiled):
    """The model itself, for a forward pass that cannot be compiled."""

    def __init__(self, plan: Plan, model: torch.nn.Module, signature: Signature) -> None:
        self.plan, self._model, self._signature = plan, model, signature

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(self._signature.shared):
            inputs = list(zip(self._signature.flatten(arguments, keywords), self._signature.shared, strict=True))
            rows = next(len(x) for x, shared in inputs if not shared)
            repeated = [x.expand(rows, *x.shape[1:]).contiguous() if shared else x for x, shared in inputs]
            arguments, keywords = self._signature.nest(repeated), {}
        with torch.no_grad():
            return self._model(*arguments, **keywords)


class AllButOneRow(Compiled):
    """For a model that treats a batch of one row apart, as `squeeze()` does. The model itself takes those batches."""

    def __init__(self, fast: Executor, model: Uncompiled) -> None:
        self.plan, self._fast, self._model = fast.plan, fast, model

    def warm(self, *batch_sizes: int) -> None:
        self._fast.warm(*batch_sizes)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._model if self._fast.has_one_row(arguments, keywords) else self._fast)(*arguments, **keywords)
