"""Running a plan on a CPU. A call holds its buffers alone, so calls need no lock."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from kernels.dpiframe import generate_cpu
from kernels.dpiframe.plan import Plan

# Waking the other threads costs about as much as computing this many numbers.
_PARALLEL_NUMBERS = 50_000
_CPU = torch.device("cpu")
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _torch_symbol(name: str) -> Any:
    """A C function of the libraries that PyTorch has loaded, if this build has it."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


@functools.cache
def _library_lanes() -> int:
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    symbols = {
        name: _torch_symbol(name) for name in (f"Sleef_{op}f{lanes}_u10" for op in generate_cpu.LIBRARY_FUNCTIONS)
    }
    if not all(symbols.values()):
        return 0
    for name, function in symbols.items():
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return lanes


@functools.lru_cache(maxsize=64)
def _engine(source: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False  # doubles the time to compile, and gains nothing beside the products
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class CpuRunner:
    max_rows = 2048  # larger batches go through in pieces, whose buffers stay in the cache

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._engine = _engine(generate_cpu.generate(plan.launches, _library_lanes()))
        self._pool = torch.frombuffer(bytearray(plan.pool or b"\0"), dtype=torch.uint8).clone()
        self._team = _torch_symbol("GOMP_parallel")
        first = {"input": 0, "output": len(plan.inputs), "work": len(plan.inputs) + len(plan.outputs)}
        self._idle: dict[tuple[int, bool], list[Tensor]] = {}
        self._steps = []
        for number, launch in enumerate(plan.launches):
            slots = [first[buffer.place] + buffer.number for buffer in launch.buffers]
            work: Any = launch.detail
            if launch.kind == "fused":
                size = sum(stage.turns * stage.items * stage.lanes for stage in launch.stages)
                words = ctypes.c_int64 * (generate_cpu.HEADER + len(slots))
                work = (_KERNEL(self._engine.get_function_address(f"step{number}")), words, size)
            elif launch.kind == "product":
                work = launch.detail.weight.T
            self._steps.append((launch, slots, work))

    def warm(self, rows: int) -> None:
        """Everything was compiled with the plan."""

    def __call__(self, inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
        outputs = [shape.empty(rows, _CPU) for shape in self._plan.outputs]
        form = (rows, torch.is_inference_mode_enabled())
        work = self._idle.pop(form, None) or [
            torch.empty(1 if buffer.shared else rows, buffer.pitch, dtype=buffer.dtype, device=_CPU)
            for buffer in self._plan.work
        ]
        tensors = [*inputs, *outputs, *work]
        for launch, slots, task in self._steps:
            count = 1 if launch.shared else rows
            if launch.kind == "fused":
                self._run_kernel(task, count, [tensors[slot].data_ptr() for slot in slots])
            elif launch.kind == "product":
                source, result = tensors[slots[0]], tensors[slots[1]]
                if launch.detail.repeat > 1:
                    source, result = source.view(-1, len(task)), result.view(-1, task.shape[1])
                torch.mm(source, task, out=result)
            else:
                matrices = [tensors[slot] for slot in slots]
                task.run(count, matrices[: len(launch.reads)], matrices[len(launch.reads) :])
        self._idle = {form: work}  # new pages would cost a large batch a tenth of its time
        return outputs

    def _run_kernel(self, task: tuple[Any, Any, int], rows: int, addresses: list[int]) -> None:
        kernel, word_array, size = task
        words = word_array(rows, 0, 0, self._pool.data_ptr(), *addresses)
        if self._team is not None and rows * size > _PARALLEL_NUMBERS and (threads := torch.get_num_threads()) > 1:
            self._team(kernel, words, threads, 0)  # PyTorch's own OpenMP threads, which the products keep awake
        else:
            kernel(words)
        if words[generate_cpu.BAD_ID]:
            raise IndexError("an id is negative, or past the end of its embedding table")
