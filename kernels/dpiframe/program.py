"""All of a plan's CUDA kernels as source text."""

from dataclasses import replace
from pathlib import Path

from kernels.cuda import read_source
from kernels.dpiframe.generate_cuda import KernelForm, RowWriter
from kernels.dpiframe.generate_products import ProductWriter, multiplications
from kernels.dpiframe.plan import Plan


def generate(plan: Plan) -> tuple[str, dict[int, KernelForm]]:
    """The text that all kernels start with, and each generated launch. Neither depends on weights or table lengths."""
    forms = {
        number: (RowWriter if launch.kind == "fused" else ProductWriter)(plan, launch, number).form()
        for number, launch in enumerate(plan.launches)
        if launch.stages
    }
    parts = [read_source(Path(__file__).with_name("vectors.cuh"))]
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
