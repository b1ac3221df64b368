"""Running the passes, and the plan that they end in. Nothing here launches anything, so a plan needs no GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernels.dpiframe import passes
from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.fuse import Step, group_nodes, make_steps
from kernels.dpiframe.graph import Graph
from kernels.dpiframe.memory import Buffer, Memory
from kernels.dpiframe.schedule import ORDERS, schedule
from kernels.dpiframe.stages import Stage, StageBuilder, plan_storage


@dataclass(frozen=True)
class Options:
    """Switches for measuring what each part gives. The defaults are the fastest."""

    merge_lookups: bool = True
    fuse: bool = True
    order: str = "breadth"
    graphs: bool = True

    def __post_init__(self) -> None:
        if self.order not in ORDERS:
            raise ValueError(f"unknown order {self.order!r}: use one of {', '.join(ORDERS)}")


@dataclass
class Launch:
    kind: str  # fused, product or torch
    stream: int
    after: list[int]  # the launches that it waits for
    summary: str
    shared: bool = False
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)  # of a fused kernel
    detail: Any = None  # a product's `Dense`, or PyTorch's `Fallback`

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.reads + self.writes))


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

    def tensors(self) -> list[torch.Tensor]:
        """The weights that its launches read."""
        dense = [launch.detail for launch in self.launches if launch.kind == "product"]
        return [*self.tables, *(x for layer in dense for x in (layer.weight, layer.bias) if x is not None)]

    def __str__(self) -> str:
        kinds = Counter(launch.kind for launch in self.launches)
        streams = len({launch.stream for launch in self.launches})
        lines = [
            f"{self.title}: fused kernels {kinds['fused']}, products {kinds['product']}, "
            f"left to PyTorch {kinds['torch']}, streams {streams}"
        ]
        for number, launch in enumerate(self.launches):
            after = "after " + ",".join(map(str, launch.after)) if launch.after else ""
            once = "once: " if launch.shared else ""
            lines.append(f"{number:>3}  stream {launch.stream}  {after:<11} {launch.kind:<8} {once}{launch.summary}")
        return "\n".join(lines)

    __repr__ = __str__


def make_plan(
    graph: Graph, inputs: list[Shape], outputs: list[Shape], *, target: str, precision: str, options: Options
) -> Plan:
    """`target` is `cpu` or `cuda`, wherever the weights are."""
    if options.merge_lookups:
        passes.merge_siblings(graph)
    half = target == "cuda" and precision == "half"
    passes.fold_into_products(graph, relu=half)
    passes.prepare_products(graph, target, precision)
    passes.join_operands(graph)
    keys = group_nodes(graph, fuse=options.fuse, merge_lookups=options.merge_lookups)
    if half:
        passes.read_halves(graph, keys)
    steps = schedule(make_steps(graph, keys), options.order if target == "cuda" else "single")
    memory = Memory()
    launches = _launches(graph, steps, memory, target)
    title = f"{target}, {'half' if half else 'float32'}"
    return Plan(title, launches, inputs, outputs, memory.work, bytes(memory.pool), graph.tables)


def _launches(graph: Graph, steps: Sequence[Step], memory: Memory, target: str) -> list[Launch]:
    readers = graph.readers()
    step_of = {node: step for step in steps for node in step.nodes}
    buffers = {n: Buffer("input", n.detail, n.dtype, n.width, n.shared) for n in readers if n.op == "input"}
    buffers |= {n: Buffer("output", number, n.dtype, n.width) for number, n in enumerate(graph.outputs)}
    launches = []
    for step in steps:
        first = step.nodes[0]
        if step.kind == "fused":
            local, stored = plan_storage(graph, step.nodes, readers)
        else:
            local, stored = set(), {node for node in step.nodes if node.op != "torch"}
        written = [node for node in step.nodes if node in stored]
        for node in written:
            if node not in buffers:
                buffers[node] = memory.allocate(node, step, {step_of[reader] for reader in readers[node]})
        sources = dict.fromkeys(source for node in step.nodes for source in graph.sources(node))
        after = sorted(steps.index(other) for other in step.after)
        launch = Launch(step.kind, step.stream, after, _summary(graph, step), step.shared)
        launch.reads = [buffers[source] for source in sources if source in buffers and step_of.get(source) is not step]
        launch.writes = [buffers[node] for node in written]
        if step.kind == "fused":
            builder = StageBuilder(graph, memory, buffers, [node for node in step.nodes if node in local], target)
            launch.stages = [stage for node in step.nodes for stage in builder.stages(node)]
        elif step.kind == "torch":
            launch.detail = first.detail.giving([node.detail for node in written])
        else:
            launch.detail = first.detail
        launches.append(launch)
    return launches


def _summary(graph: Graph, step: Step) -> str:
    first = step.nodes[0]
    if step.kind == "torch":
        return str(first.detail.operator)
    if step.kind == "product":
        dense = first.detail
        form = "split halves" if graph.sources(first)[0].op == "split" else str(dense.weight.dtype).split(".")[1]
        extras = [name for name, used in (("bias", dense.bias is not None), ("relu", dense.relu)) if used]
        inputs = dense.weight.shape[1] // (3 if form == "split halves" else 1)
        return ", ".join([f"{inputs} -> {len(dense.weight)} in {form}", *extras])
    counts = Counter(node.op for node in step.nodes)
    places = [graph.values(node.operands[1]) for node in step.nodes if node.op == "lookup"]
    tables = len({number for place in places if place is not None for number in (place >> 32).tolist()})
    words = [f"lookup in {tables} table{'s' * (tables > 1)}"] if counts.pop("lookup", 0) else []
    return ", ".join(words + [op if count == 1 else f"{op} x{count}" for op, count in counts.items()])
