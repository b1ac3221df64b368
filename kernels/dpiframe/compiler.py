"""From a module to a plan, and from the plan to a callable."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernels.cuda import architecture
from kernels.dpiframe.batch import squeezes_batch
from kernels.dpiframe.compiled import AllButOneRow, Compiled, Executor, Runner, Signature, Uncompiled
from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.graph import Graph
from kernels.dpiframe.inputs import Ragged, possible_shapes, probe
from kernels.dpiframe.lower import lower
from kernels.dpiframe.other_sizes import differs_for_one_row
from kernels.dpiframe.plan import Launch, Options, Plan, make_plan
from kernels.dpiframe.ragged import RaggedExecutor
from kernels.dpiframe.trace import PROBE_ROWS, ProbeError, UnsupportedError, record_once, trace

PRECISIONS = ("float32", "half")


def compile(
    model: nn.Module,
    example_inputs: Sequence[Any] | Tensor,
    precision: str = "float32",
    shared: Sequence[str] = (),
    *,
    options: Options | None = None,
) -> Compiled:
    """A faster callable that gives what the model gives in evaluation mode, for batches of any size.

    It runs on the device of the model and the inputs. `shared` names the parameters of `forward` that will be passed
    as one row for the whole batch. Embedding tables are not copied, so compile again after changing any weight.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}: use {' or '.join(PRECISIONS)}")
    examples = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)
    signature = Signature(model.forward, examples, (shared,) if isinstance(shared, str) else shared)
    inputs = signature.flatten(examples, {})
    options = options or Options()
    device = inputs[0].device
    if others := {x.device for x in chain(inputs, model.parameters())} - {device}:
        raise ValueError(f"the model and the inputs must be on one device, but are on {device} and {others.pop()}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot compile for {device}: use a CPU or a CUDA device")
    hopper = device.type == "cuda" and options.own_products and architecture(device.index) == "sm_90a"
    target = "hopper" if hopper else device.type
    try:
        plan, nesting = plan_model(model, signature, inputs, target=target, precision=precision, options=options)
    except UnsupportedError as reason:
        plan = Plan(device.type, [Launch("torch", 0, [], f"the whole model, because {reason}")])
        return Uncompiled(plan, _evaluating(model), signature)
    fast = executor(plan, _runner(plan, device, options), signature, nesting, device)
    return AllButOneRow(fast, Uncompiled(plan, _evaluating(model), signature)) if plan.one_row_reason else fast


def executor(
    plan: Plan, runner: Runner, signature: Signature, nesting: pytree.TreeSpec, device: torch.device
) -> Executor:
    batch_first = not any(shape.axis or isinstance(shape, Ragged) for shape in plan.inputs)
    return (Executor if batch_first else RaggedExecutor)(plan, runner, signature, nesting, device)


def plan_model(
    model: nn.Module, signature: Signature, inputs: Sequence[Tensor], *, target: str, precision: str, options: Options
) -> tuple[Plan, pytree.TreeSpec]:
    """The plan for `cpu`, `cuda` or `hopper`, wherever the model is, and how the outputs nest."""
    evaluating = _evaluating(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        graph, shapes, outputs, nesting, one_row_reason = _read(
            lambda *flat: evaluating(*signature.nest(flat)), signature, inputs
        )
        plan = make_plan(graph, shapes, outputs, target=target, precision=precision, options=options)
    plan.one_row_reason = one_row_reason
    return plan, nesting


def _read(
    forward: Callable[..., Any], signature: Signature, inputs: Sequence[Tensor]
) -> tuple[Graph, list[Shape], list[Shape], pytree.TreeSpec, str]:
    """The graph, the shapes of its inputs and outputs, how those nest, and any `Plan.one_row_reason`.

    Each place of the batch is tried in turn.
    """
    failures: list[UnsupportedError] = []
    for shapes in possible_shapes(forward, inputs, signature.shared):
        batch_first = not any(shape.axis for shape in shapes if not isinstance(shape, Ragged))
        probes = [[probe(x, shape, rows) for x, shape in zip(inputs, shapes, strict=True)] for rows in PROBE_ROWS]
        try:
            with trace(forward, probes) as (traced, nesting):
                graph, outputs = lower(traced, shapes, signature.shared, inputs[0].device)
                squeezes = squeezes_batch(traced)
        except UnsupportedError as reason:
            if batch_first and not isinstance(reason, ProbeError):
                raise
            failures.append(reason)
            continue
        if batch_first or not any(shape.axis for shape in outputs):
            reason_for_one = "its Python takes another path" if differs_for_one_row(forward, inputs, shapes) else ""
            return graph, shapes, outputs, nesting, "`squeeze` drops its dimension" if squeezes else reason_for_one
    if failures and (error := failures[0].__cause__) and isinstance(record_once(forward, inputs)[1], ProbeError):
        raise error  # the example itself is wrong
    sizes = ", ".join(f"{name} is {list(x.shape)}" for name, x in zip(signature.names, inputs, strict=True))
    unclear = f"its inputs have no batch dimension in common, first or second ({sizes})"
    raise UnsupportedError(f"{failures[0]} ({sizes})" if failures else unclear)


def _evaluating(model: nn.Module) -> nn.Module:
    """The model in evaluation mode, with the same weights. The caller's keeps its own mode."""
    if not any(module.training for module in model.modules()):
        return model
    twin = object.__new__(type(model))
    twin.__dict__.update(model.__dict__)
    twin._modules = {name: child if child is None else _evaluating(child) for name, child in model._modules.items()}
    twin.training = False
    return twin


def _runner(plan: Plan, device: torch.device, options: Options) -> Runner:
    if device.type == "cuda":
        from kernels.dpiframe.run_cuda import CudaRunner

        return CudaRunner(plan, device, graphs=options.graphs)
    from kernels.dpiframe.run_cpu import CpuRunner

    return CpuRunner(plan)
