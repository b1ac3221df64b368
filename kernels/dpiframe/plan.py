"""Running the passes, and the plan that they end in. Nothing here launches anything, so a plan needs no GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kernels.dpiframe import bilinear, matrices, operands, passes
from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.fuse import Step, group_nodes, make_steps
from kernels.dpiframe.graph import Graph, Node
from kernels.dpiframe.hopper import Tiled
from kernels.dpiframe.inputs import Ragged
from kernels.dpiframe.memory import Buffer, Memory
from kernels.dpiframe.panels import Panels
from kernels.dpiframe.schedule import ORDERS, schedule
from kernels.dpiframe.stages import Stage, StageBuilder, local_buffers


@dataclass(frozen=True)
class Options:
    """Switches for measuring what each part gives. The defaults are the fastest."""

    merge_lookups: bool = True
    fuse: bool = True
    order: str = "breadth"
    graphs: bool = True
    own_products: bool = True  # on Hopper; otherwise cuBLAS multiplies, as on other GPUs

    def __post_init__(self) -> None:
        if self.order not in ORDERS:
            raise ValueError(f"unknown order {self.order!r}: use one of {', '.join(ORDERS)}")


@dataclass
class Launch:
    kind: str  # fused, product, bilinear or torch
    stream: int
    after: list[int]  # the launches that it waits for
    summary: str
    shared: bool = False
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)  # of a generated kernel
    result: Buffer | None = None  # where the stages of a generated product find it
    detail: Any = None  # a product's `Dense`, `Tiled` or `Panels`, or PyTorch's `Fallback`

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.reads + self.writes))

    def fall_back(self, rows: int, work: Sequence[torch.Tensor]) -> None:
        """Run PyTorch's operator on the first rows of the work buffers."""
        reads, writes = ([work[buffer.number][:rows] for buffer in side] for side in (self.reads, self.writes))
        for matrix, result in zip(writes, self.detail(rows, reads), strict=True):
            matrix.view(result.shape).copy_(result)


@dataclass
class Plan:
    """What one call launches, in order."""

    title: str
    launches: list[Launch]
    inputs: list[Shape] = field(default_factory=list)
    outputs: list[Shape] = field(default_factory=list)
    work: list[Buffer] = field(default_factory=list)
    pool: bytes = b""
    tables: list[torch.Tensor] = field(default_factory=list)  # the pool holds their addresses
    one_row_reason: str = ""  # why a batch of one row is left to PyTorch, if it is

    @cached_property
    def has_bags(self) -> bool:
        return any(isinstance(shape, Ragged) for shape in self.inputs)

    @property
    def record_length(self) -> int:
        """The words of a call: its rows, the addresses of its inputs and outputs, and the extents of `Runner.run`."""
        return 1 + len(self.inputs) + len(self.outputs) + self.has_bags * (1 + len(self.inputs))

    def allocate(self, rows: int, device: torch.device) -> list[torch.Tensor]:
        """Work buffers for up to this many rows, which calls may use in inference mode or out of it."""
        with torch.inference_mode(False):
            return [torch.zeros(1 if b.shared else rows, b.pitch, dtype=b.dtype, device=device) for b in self.work]

    def tensors(self) -> list[torch.Tensor]:
        """The weights that its launches read."""
        dense = [launch.detail for launch in self.launches if launch.kind == "product"]
        calls = [launch.detail.arguments for launch in self.launches if launch.kind == "torch"]
        return [
            *self.tables,
            *(leaf for leaf in pytree.tree_leaves(calls) if isinstance(leaf, torch.Tensor) and leaf.is_cuda),
            *(x for layer in dense for x in (layer.weight, getattr(layer, "bias", None)) if x is not None),
        ]

    def __str__(self) -> str:
        kinds = Counter(launch.kind for launch in self.launches)
        streams = len({launch.stream for launch in self.launches})
        lines = [
            f"{self.title}: fused kernels {kinds['fused']}, products {kinds['product'] + kinds['bilinear']}, "
            f"left to PyTorch {kinds['torch']}, streams {streams}"
        ]
        for number, launch in enumerate(self.launches):
            after = "after " + ",".join(map(str, launch.after)) if launch.after else ""
            once = "once: " if launch.shared else ""
            lines.append(f"{number:>3}  stream {launch.stream}  {after:<11} {launch.kind:<8} {once}{launch.summary}")
        if self.one_row_reason:
            lines.append(f"a batch of one row is left to PyTorch, because {self.one_row_reason}")
        return "\n".join(lines)

    __repr__ = __str__


def make_plan(
    graph: Graph, inputs: list[Shape], outputs: list[Shape], *, target: str, precision: str, options: Options
) -> Plan:
    """`target` is `cpu`, `cuda` or `hopper`, wherever the weights are."""
    bilinear.factor_outer_products(graph, target)
    if target == "cpu":  # which is bound by arithmetic; on a GPU, the shared product would be one more launch
        passes.sum_before_products(graph)
    if options.merge_lookups:
        passes.collapse_sums(graph)
        passes.merge_siblings(graph)
    half = target != "cpu" and precision == "half"
    passes.fold_into_products(
        graph, lambda product: matrices.is_within_row(product) or (half and not operands.is_tiled(product, target))
    )
    matrices.fuse_small_products(graph)
    operands.prepare_products(graph, target, precision)
    matrices.make_operands_strided(graph)
    passes.join_operands(graph)
    keys = group_nodes(graph, fuse=options.fuse, merge_lookups=options.merge_lookups)
    operands.read_operand_copies(graph, keys)
    steps = schedule(make_steps(graph, keys), "single" if target == "cpu" else options.order)
    memory = Memory()
    launches = _launches(graph, steps, memory, target, precision)
    title = f"{target}, {'half' if half else 'float32'}"
    return Plan(title, launches, inputs, outputs, memory.work, bytes(memory.pool), graph.tables)


def _launches(graph: Graph, steps: Sequence[Step], memory: Memory, target: str, precision: str) -> list[Launch]:
    readers = graph.readers()
    step_of = {node: step for step in steps for node in step.nodes}
    buffers = {n: Buffer("input", n.detail, n.dtype, n.width, n.shared) for n in readers if n.op == "input"}
    buffers |= {n: Buffer("output", number, n.dtype, n.width) for number, n in enumerate(graph.outputs)}
    launches = []
    for step in steps:
        first = step.nodes[0]
        generated = step.kind in ("fused", "bilinear") or isinstance(first.detail, Tiled)
        if generated:
            local, spaced, stored = local_buffers(graph, step.nodes, readers, target)
        else:
            stored = {node for node in step.nodes if node.op != "torch"}
        written = [node for node in step.nodes if node in stored]
        for node in written:
            if node not in buffers:
                buffers[node] = memory.allocate(node, step, {step_of[reader] for reader in readers[node]})
        sources = dict.fromkeys(source for node in step.nodes for source in graph.sources(node))
        after = sorted(steps.index(other) for other in step.after)
        launch = Launch(step.kind, step.stream, after, _summary(graph, step), step.shared)
        launch.reads = [buffers[source] for source in sources if source in buffers and step_of.get(source) is not step]
        launch.writes = [buffers[node] for node in written]
        if generated:
            builder = StageBuilder(graph, memory, buffers, local, spaced, target, precision)
            launch.stages = [stage for node in step.nodes for stage in builder.stages(node)]
            launch.result = builder.local[first] if step.kind == "product" else None
        if step.kind == "torch":
            launch.detail = first.detail.giving([node.detail for node in written])
        elif step.kind == "product":
            launch.detail = first.detail
        launches.append(launch)
    return launches


def _summary(graph: Graph, step: Step) -> str:
    first = step.nodes[0]
    if step.kind == "torch":
        return str(first.detail.operator)
    if step.kind == "bilinear":
        return f"{first.detail.wide} x {first.detail.narrow} -> {first.detail.outputs} at each position"
    if isinstance(tiled := first.detail, Tiled):
        words = [f"{tiled.inputs} -> {tiled.outputs} in {'split halves' if tiled.split else 'float16'}"]
        return ", then ".join(words + ([_operators(graph, step.nodes[1:])] if step.nodes[1:] else []))
    if isinstance(panels := first.detail, Panels):
        return f"{panels.inputs} -> {panels.outputs} in float32{', skipping zeros' * panels.sparse}"
    if step.kind == "product":
        dense = first.detail
        form = "split halves" if graph.sources(first)[0].op == "split" else str(dense.weight.dtype).split(".")[1]
        extras = [name for name, used in (("bias", dense.bias is not None), ("relu", dense.relu)) if used]
        inputs = dense.weight.shape[1] // (3 if form == "split halves" else 1)
        return ", ".join([f"{inputs} -> {len(dense.weight)} in {form}", *extras])
    return _operators(graph, step.nodes)


def _operators(graph: Graph, nodes: Sequence[Node]) -> str:
    counts = Counter(node.op for node in nodes)
    words = []
    for op in ("lookup", "bag"):
        if counts.pop(op, 0):
            places = [graph.values(node.operands[-1]) for node in nodes if node.op == op]
            tables = len({number for place in places if place is not None for number in (place >> 32).tolist()})
            words.append(f"{op} in {tables} table{'s' * (tables > 1)}")
    return ", ".join(words + [op if count == 1 else f"{op} x{count}" for op, count in counts.items()])
