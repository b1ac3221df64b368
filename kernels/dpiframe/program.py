"""All of a plan's CUDA kernels as source text."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kernels.cuda import read_source
from kernels.dpiframe.generate_cuda import BilinearWriter, KernelForm, RowWriter
from kernels.dpiframe.generate_products import ProductWriter, multiplications
from kernels.dpiframe.plan import Plan

_WRITERS: dict[str, Any] = {"fused": RowWriter, "product": ProductWriter, "bilinear": BilinearWriter}


def generate(plan: Plan) -> tuple[str, dict[int, KernelForm]]:
    """The text that all kernels start with, and each generated launch. Neither depends on weights or table lengths."""
    forms = {
        number: _WRITERS[launch.kind](plan, launch, number).form()
        for number, launch in enumerate(plan.launches)
        if launch.stages
    }
    headers = ["vectors.cuh", *["bags.cuh"] * plan.has_bags]
    if any(stage.routine for launch in plan.launches for stage in launch.stages):
        headers += ["tensor_cores.cuh", "matrices.cuh", "bilinear.cuh"]
    parts = [read_source(Path(__file__).with_name(header)) for header in headers]
    if widths := {launch.detail.weight.shape[2] for launch in plan.launches if launch.result}:
        parts += [*map(multiplications, sorted(widths)), read_source(Path(__file__).with_name("hopper.cuh"))]
    return "\n".join(parts), forms


def large_products(plan: Plan) -> dict[int, KernelForm]:
    """The generated products again, for batches of more tiles than the GPU takes at once."""
    return {
        number: ProductWriter(plan, replace(launch, detail=launch.detail.for_large_batches()), number).form()
        for number, launch in enumerate(plan.launches)
        if launch.result
    }
