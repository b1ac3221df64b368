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
from kernels.dpiframe.compiled import Signature
from kernels.dpiframe.compiler import executor, plan_model
from kernels.dpiframe.generate_products import multiplications
from kernels.dpiframe.program import generate
from kernels.dpiframe.run_cuda import bucket_of

BLOCK_ROWS = 128  # the most that a block takes, all of which it reads and writes
# Stands in for hopper.cuh. A block is one warp, which hands 8 rows of ready results to the generated code.
PRODUCT = """
#define PRODUCT(threads) extern "C" void
template <int> DEVICE void prefetch(const float*, int) {}
template <bool SPLIT, int, int COLUMNS, int, int, int, bool, class Prepare, class Finish>
DEVICE void product(const TensorMap* map, const char*, const float*, const i64*, Prepare, Finish finish) {
  constexpr int N = SPLIT ? 4 : 8, ITEMS = COLUMNS / N;
  const int row = blockIdx.x * 8 + threadIdx.x / 4;
  for (int item = threadIdx.x % 4, j = blockIdx.y * ITEMS + item; item < ITEMS; item += 4, j += 4)
    finish(0, row, 0, j, item >= ITEMS - 4, load<float, N, false>(map->results + row * map->pitch + N * j));
}
"""


def tiled_product(tiled, left, sizes):
    """What hopper.cuh computes, with each index worked out as the hardware does."""
    tiles, turns, columns, _ = tiled.weight.shape
    column, k = torch.arange(tiles * columns)[:, None], torch.arange(64)
    group = 4 * tiled.lanes
    dealt = column // group * group + column % 8 // 2 * tiled.lanes + column % group // 8 * 2 + column % 2
    right = torch.empty(tiles * columns, turns, 64)
    right[dealt[:, 0]] = tiled.weight[
        column // columns, :, column % columns, (k // 8 ^ column % 8) * 8 + k % 8
    ].mT.float()
    left = torch.nn.functional.pad(left.float(), (0, turns * (32 if tiled.split else 64) - left.shape[1]))
    if not tiled.split:
        return left @ right.flatten(1).T
    assert torch.equal(sizes.amax(1).nan_to_num(), left.abs().amax(1).nan_to_num())
    unit = torch.exp2(sizes.amax(1, keepdim=True).log2().floor().clamp(min=-112) - 14)
    left = (left / unit).unflatten(1, (turns, 32))[..., k[:32] % 8 // 2 * 8 + k[:32] // 8 * 2 + k[:32] % 2].flatten(1)
    high, (right_high, right_low) = left.half().float(), (part.flatten(1).T for part in right.split(32, 2))
    return ((left - high).half().float() @ right_high + high @ right_low + high @ right_high) * unit


def gpu_plan(model, inputs, precision="float32", shared=(), target="cuda", **options):
    return _planned(model, inputs, precision, shared, target, Options(**options))[0]


def emulate(model, inputs, precision="float32", shared=(), target="hopper"):
    plan, nesting, signature = _planned(model, inputs, precision, shared, target, Options())
    return executor(plan, Emulator(plan), signature, nesting, torch.device("cpu"))


def _planned(model, inputs, precision, shared, target, options):
    signature = Signature(model.forward, inputs, shared)
    flat = signature.flatten(inputs, {})
    return *plan_model(model, signature, flat, target=target, precision=precision, options=options), signature


class Emulator:
    max_rows = 16

    def __init__(self, plan):
        if shutil.which("g++") is None:
            pytest.skip("needs g++")
        self.plan = plan
        source, self.forms = generate(plan)
        hardware = Path(kernels.dpiframe.__file__).with_name("hardware.cuh").read_text()
        source = source.replace(hardware, Path(__file__).with_name("emulator.h").read_text())
        source = source.replace(Path(kernels.dpiframe.__file__).with_name("hopper.cuh").read_text(), PRODUCT)
        tensor_cores = Path(kernels.dpiframe.__file__).with_name("tensor_cores.cuh").read_text()
        source = source.replace(tensor_cores, Path(__file__).with_name("tensor_cores.h").read_text())
        for columns in range(32, 257, 32):
            source = source.replace(multiplications(columns), "")
        source += "".join(f"{form.text}\nEMULATE({form.name})\n" for form in self.forms.values())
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
        self.work = plan.allocate(BLOCK_ROWS, "cpu")

    def run(self, inputs, rows, extents=()):
        outputs = [shape.empty(rows, "cpu").fill_(1) for shape in self.plan.outputs]
        call = [rows, *(x.data_ptr() for x in (*inputs, *outputs)), *extents]
        record = torch.zeros(len(call), dtype=torch.int64)
        for number, launch in enumerate(self.plan.launches):
            size = 1 if launch.shared else bucket_of(rows)
            work = [self.work[buffer.number][:size] for buffer in launch.buffers if buffer.place == "work"]
            if launch.kind == "torch":
                launch.fall_back(size, self.work)
            elif not launch.stages:
                dense = launch.detail
                y = work[0].view(size * dense.repeat, -1).float() @ dense.weight.float().T
                y = y if dense.bias is None else y + dense.bias
                work[1].view(y.shape).copy_(y.relu() if dense.relu else y)
            else:
                form = self.forms[number]
                words = torch.tensor([x.data_ptr() for x in (self.pool, record, *work)] + (call if number == 0 else []))
                run = getattr(self.library, f"run_{form.name}")
                y, shape = torch.empty(0, 0), (*form.grid(size), *form.threads)
                if launch.kind == "product":
                    y, shape = (
                        tiled_product(launch.detail, work[0], work[1]).contiguous(),
                        (size // 8, form.column_tiles, 32, 1),
                    )
                    words = torch.cat([words, torch.tensor([0])])
                run(ctypes.c_void_p(words.data_ptr()), ctypes.c_void_p(y.data_ptr()), y.shape[1], *shape)
        return outputs
