"""Recording a forward pass as a `torch.fx` graph of ATen operators.

The model really runs, so Python that looks at shapes needs no support. It runs at two batch sizes: what differs
between the two graphs is what depends on the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# Above 1, which squeezes and broadcasts, and small, since every value of both runs is kept.
PROBE_ROWS = (3, 5)
BAGS = (aten._embedding_bag, aten._embedding_bag_forward_only)
_UNINITIALIZED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_READS_VALUES = {"tolist", "numpy", "__array__", "item"}
_SHARES_OUT = {"chunk", "unsafe_chunk", "tensor_split"}
_RANDOM_ONLY_IN_TRAINING = ("attention", "lstm", "gru", "rnn")


class UnsupportedError(Exception):
    """The forward pass is not one fixed computation on each row, so all of it is left to PyTorch."""


class ProbeError(UnsupportedError):
    """The model fails or takes another path at a probe's size, as it does if the wrong dimension was resized."""


@dataclass(frozen=True)
class Sized:
    """An integer argument that grows with the batch."""

    per_row: int
    rest: int

    def at(self, rows: int) -> int:
        return self.per_row * rows + self.rest


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def overwrite(old: Tensor, written: Tensor, places: Tensor) -> Tensor:
    """What an alias holds after a write: the element of `written` at `places`, or its own where that is -1."""
    return torch.where(places >= 0, written.flatten()[places], old)


@contextmanager
def trace(
    forward: Callable[..., Any], probes: Sequence[Sequence[Tensor]]
) -> Iterator[tuple[fx.Graph, pytree.TreeSpec]]:
    """The graph, and how its outputs nest.

    A node's `meta` has `values`, its result in each run, and `varies`, whether it depends on the inputs. A
    constant `differs` if its arguments change in a way that `Sized` cannot say. All are dropped afterwards: a graph has
    cycles, and would hold the weights until the garbage collector ran.
    """
    first, second = _Recorder(), _Recorder()
    try:
        nesting = first.record(forward, probes[0])
        second.record(forward, probes[1])
        if [node.target for node in first.graph.nodes] != [node.target for node in second.graph.nodes]:
            raise ProbeError("its operators change with the batch size")
        for node, twin in zip(first.graph.nodes, second.graph.nodes, strict=True):
            node.meta["values"] = (node.meta.pop("value", None), twin.meta.get("value"))
            try:
                node.args, node.kwargs = _compare(node.args, twin.args), _compare(node.kwargs, twin.kwargs)
            except UnsupportedError:
                if node.meta["varies"] or node.op == "output":
                    raise
                node.meta["differs"] = True
        if any(a != b and (a[0] % a[1] or b[0] % b[1]) for a, b in zip(first.shares, second.shares, strict=False)):
            raise UnsupportedError("it cuts the batch into parts that are not always equal")
        yield first.graph, nesting
    finally:
        for node in (*first.graph.nodes, *second.graph.nodes):
            node.meta.clear()


def record_once(forward: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[fx.Graph, UnsupportedError | None]:
    """The operators of one run, with no values, up to what stopped it, if anything did."""
    recorder = _Recorder()
    try:
        recorder.record(forward, inputs)
    except UnsupportedError as reason:
        return recorder.graph, reason
    finally:
        for node in recorder.graph.nodes:
            node.meta.clear()
    return recorder.graph, None


def name_of(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target))


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return leaves


def _compare(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and first.keys() == second.keys():
        return {key: _compare(value, second[key]) for key, value in first.items()}
    if isinstance(first, list | tuple) and len(first) == len(second):
        return (list if isinstance(first, list) else tuple)(map(_compare, first, second))
    if repr(first) == repr(second):  # a node's is its name
        return first
    small, large = PROBE_ROWS
    if type(first) is type(second) is int and (second - first) % (large - small) == 0:
        per_row = (second - first) // (large - small)
        return Sized(per_row, first - per_row * small)
    raise UnsupportedError("an operator's arguments change with the batch size")


class _Recorder(OperatorMode):
    """Writes in place become new nodes, so that the graph is pure."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.known: dict[int, tuple[Tensor, fx.Node]] = {}  # holds each tensor, so that its id stays its own
        self.outside: set[int] = set()  # storages that the forward pass did not make
        self.shares: list[tuple[int, int]] = []  # each length that was cut into a number of parts, and that number

    def record(self, forward: Callable[..., Any], inputs: Sequence[Tensor]) -> pytree.TreeSpec:
        for number, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input{number}"), varies=True)
        with _ValueGuard(self), self:
            try:
                result = forward(*inputs)
            except (AssertionError, IndexError, RuntimeError, ValueError) as error:
                raise ProbeError(f"it fails at another batch size: {error}") from error
        outputs, nesting = pytree.tree_flatten(result)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise UnsupportedError("it returns something other than tensors")
        self.graph.output([self._node(output) for output in outputs]).meta["varies"] = False
        return nesting

    def varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self.known and self.known[id(tensor)][1].meta["varies"]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        nodes, keywords = _map_tensors(self._node, args), _map_tensors(self._node, kwargs)
        target, writes = func, func._schema.is_mutable
        if torch.Tag.nondeterministic_seeded in func.tags and not any(w in str(func) for w in _RANDOM_ONLY_IN_TRAINING):
            raise UnsupportedError(f"{func} is random")
        if writes:
            target = self._pure_form(func, args)
            aliases = [(t, node) for t, node in self.known.values() if _storage(t) == _storage(args[0])]
            for _, node in aliases:
                node.meta["value"] = node.meta["value"].clone()
        if func.overloadpacket in (aten.embedding, *BAGS):
            _check_ids(*args)
        if func.overloadpacket in BAGS:
            _check_offsets(*args)
        result = func(*args, **kwargs)
        if func.overloadpacket in _UNINITIALIZED:
            result.zero_()  # so that both runs, and all rows, agree in what the model has not written
        node = self.graph.create_node("call_function", target, tuple(nodes), keywords, name="op")
        varies = any(source.meta["varies"] for source in node.all_input_nodes)
        if isinstance(result, Tensor):
            self._bind(result, node, varies)
        else:
            node.meta.update(value=result, varies=varies)
            if varies and not isinstance(result, list | tuple):
                raise UnsupportedError("Python code in it reads the values of its inputs")
            for place, part in enumerate(result if isinstance(result, list | tuple) else ()):
                if isinstance(part, Tensor):
                    self._bind(part, self.graph.call_method("__getitem__", (node, place)), varies)
        if writes and torch.Tag.inplace_view not in func.tags:
            for alias, old in aliases:
                if alias is not result:
                    self._update(alias, old, result, node)
        return result

    def _pure_form(self, func: Any, args: Any) -> Any:
        name = func.overloadpacket.__name__
        family: Any = getattr(aten, name[:-1], None) if name.endswith("_") else None
        forms = [getattr(family, overload) for overload in family.overloads()] if family else []
        pure = next((form for form in forms if _parameters(form) == _parameters(func)), None)
        if pure is None or _storage(args[0]) in self.outside:
            raise UnsupportedError(f"{func} changes the model or writes to a given tensor")
        return pure

    def _update(self, alias: Tensor, old: fx.Node, written: Tensor, source: fx.Node) -> None:
        cells = torch.full((written.untyped_storage().nbytes() // written.element_size(),), -1)
        order = torch.arange(written.numel()).view(written.shape)
        cells.as_strided(written.shape, written.stride(), written.storage_offset()).copy_(order)
        places = cells.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        if bool((places >= 0).any()):
            node = self.graph.call_function(overwrite, (old, source, self._node(places)))
            self._bind(alias, node, old.meta["varies"] or source.meta["varies"])

    def _node(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self.known:
            self.outside.add(_storage(tensor))
            self._bind(tensor, self.graph.create_node("get_attr", "constant"), varies=False)
        return self.known[id(tensor)][1]

    def _bind(self, tensor: Tensor, node: fx.Node, varies: bool) -> None:
        node.meta.update(value=tensor, varies=varies)
        self.known[id(tensor)] = (tensor, node)


class _ValueGuard(TorchFunctionMode):
    """Catches the ways of reading a tensor that pass no operator, and would freeze the example into the graph.

    `chunk` is one: it divides a length and rounds, and its operator gets only the result.
    """

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _READS_VALUES and self.recorder.varies(args[0]):
            raise UnsupportedError("Python code in it reads the values of its inputs")
        result = func(*args, **kwargs)
        if name in _SHARES_OUT:
            given = dict(zip(("input", "chunks", "dim"), args, strict=False)) | kwargs
            count = given.get("chunks", given.get("sections", given.get("tensor_indices_or_sections")))
            if isinstance(count, int) or (isinstance(count, Tensor) and not count.dim()):
                dim = given.get("dim", given.get("axis", 0))
                self.recorder.shares.append((sum(part.shape[dim] for part in result), int(count)))
        return result


def _map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf)


def _parameters(operator: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments]


def _check_ids(table: Tensor, ids: Tensor, *rest: Any) -> None:
    """On a GPU, PyTorch's own check would leave the whole process unusable."""
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(table):
        raise IndexError(f"an id in the example is negative, or past the end of its table of {len(table)} rows")


def _check_offsets(table: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> None:
    if offsets.numel() and (offsets[0] != 0 or offsets[-1] > ids.numel() or (offsets.diff() < 0).any()):
        raise IndexError("the offsets in the example do not rise from 0 to at most the number of ids")


def _storage(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("it uses sparse or nested tensors")
    return tensor.untyped_storage()._cdata
