"""From a module to a plan, and from the plan to a callable."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernels.cuda import architecture
from kernels.dpiframe.compiled import Compiled, Executor, Runner, Signature, Uncompiled
from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.lower import lower
from kernels.dpiframe.plan import Launch, Options, Plan, make_plan
from kernels.dpiframe.trace import PROBE_ROWS, UnsupportedError, trace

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
    inputs, options = signature.flatten(examples, {}), options or Options()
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
    return Executor(plan, _runner(plan, device, options), signature, nesting, device)


def plan_model(
    model: nn.Module, signature: Signature, inputs: Sequence[Tensor], *, target: str, precision: str, options: Options
) -> tuple[Plan, pytree.TreeSpec]:
    """The plan for `cpu`, `cuda` or `hopper`, wherever the model is, and how the outputs nest."""
    sizes = {x.shape[:1] for x, shared in zip(inputs, signature.shared, strict=True) if not shared}
    if len(sizes) > 1 or any(x.dim() == 0 for x in inputs):
        raise UnsupportedError("its inputs do not all have a row for each row of the batch")
    evaluating = _evaluating(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        probes = [[_probe(x, rows) for x in inputs] for rows in PROBE_ROWS]
        shapes = [Shape((1, *x.shape[1:]), 0, x.dtype) for x in inputs]
        with trace(lambda *flat: evaluating(*signature.nest(flat)), probes) as (traced, nesting):
            graph, outputs = lower(traced, signature.shared, inputs[0].device)
        return make_plan(graph, shapes, outputs, target=target, precision=precision, options=options), nesting


def _probe(example: Tensor, rows: int) -> Tensor:
    if not len(example):
        return example.new_zeros(rows, *example.shape[1:])
    return example.detach()[torch.arange(rows, device=example.device) % len(example)].contiguous()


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
