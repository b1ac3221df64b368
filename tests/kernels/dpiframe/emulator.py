"""Runs a GPU plan with no GPU: its kernels through a C++ compiler, and its products through PyTorch."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import kernels.dpiframe
from kernels.dpiframe import Options
from kernels.dpiframe.compiled import Executor, Signature
from kernels.dpiframe.compiler import plan_model
from kernels.dpiframe.generate_cuda import generate
from kernels.dpiframe.run_cuda import bucket_of


def gpu_plan(model, inputs, precision="float32", shared=(), **options):
    return _planned(model, inputs, precision, shared, Options(**options))[0]


def emulate(model, inputs, precision="float32", shared=(), options=None):
    plan, nesting, signature = _planned(model, inputs, precision, shared, options or Options())
    return Executor(plan, Emulator(plan), signature, nesting, torch.device("cpu"))


def _planned(model, inputs, precision, shared, options):
    signature = Signature(model.forward, inputs, shared)
    flat = signature.flatten(inputs, {})
    return *plan_model(model, signature, flat, target="cuda", precision=precision, options=options), signature


class Emulator:
    max_rows = 16

    def __init__(self, plan):
        if shutil.which("g++") is None:
            pytest.skip("needs g++")
        self.plan = plan
        source, self.forms = generate(plan)
        hardware = Path(kernels.dpiframe.__file__).with_name("hardware.cuh").read_text()
        source = source.replace(hardware, Path(__file__).with_name("emulator.h").read_text())
        source += "".join(f"EMULATE({form.name})\n" for form in self.forms.values())
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                "-std=c++17",
                "-w",
                "-shared",
                "-fPIC",
                "-fsanitize=alignment",
                "-fsanitize-undefined-trap-on-error",
            ]
            subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", f"{folder}/k.so"], input=source.encode(), check=True)
            self.library = ctypes.CDLL(f"{folder}/k.so")
        self.pool = torch.frombuffer(bytearray(plan.pool or b"\0"), dtype=torch.uint8).clone()
        self.work = [torch.zeros(1 if b.shared else self.max_rows, b.pitch, dtype=b.dtype) for b in plan.work]

    def __call__(self, inputs, rows):
        outputs = [shape.empty(rows, "cpu").fill_(1) for shape in self.plan.outputs]
        call = [rows, *(x.data_ptr() for x in (*inputs, *outputs))]
        record = torch.zeros(len(call), dtype=torch.int64)
        for number, launch in enumerate(self.plan.launches):
            size = 1 if launch.shared else bucket_of(rows)
            work = [self.work[buffer.number][:size] for buffer in launch.buffers if buffer.place == "work"]
            if launch.kind == "torch":
                launch.detail.run(size, work[: len(launch.reads)], work[len(launch.reads) :])
            elif launch.kind == "product":
                dense = launch.detail
                y = work[0].view(size * dense.repeat, -1).float() @ dense.weight.float().T
                y = y if dense.bias is None else y + dense.bias
                work[1].view(y.shape).copy_(y.relu() if dense.relu else y)
            else:
                form = self.forms[number]
                words = torch.tensor([x.data_ptr() for x in (self.pool, record, *work)] + (call if number == 0 else []))
                run = getattr(self.library, f"run_{form.name}")
                run(ctypes.c_void_p(words.data_ptr()), size // form.rows, form.team, form.rows)
        return outputs
