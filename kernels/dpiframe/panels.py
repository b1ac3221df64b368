"""A product on a CPU: its weights laid out once, and the loop that multiplies a block of rows by them.

A BLAS lays the weights out anew in every call, and its threads meet after every product, so that on a busy machine
each waits for the slowest. With this loop, a thread takes its rows through the whole model alone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernels.dpiframe.assembly import Function

TILE_ROWS = 6  # of sums in registers, each a panel wide: 12 of AVX2's 16, or 24 of the 32 of AVX-512 or NEON
# On an AMD EPYC a core does 82 to 90 GFLOP/s with these, and 77 to 83 with MKL. Half or twice either is no faster.
BLOCK_ROWS, _DEPTH = 16 * TILE_ROWS, 640


@dataclass(frozen=True)
class Panels:
    """A row of the batch holds `repeat` rows of the left operand."""

    weight: Tensor  # [panels, inputs, columns of a panel]
    repeat: int

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.weight) * self.weight.shape[2]


def pack(weight: Tensor, repeat: int) -> Panels:
    """From [outputs, inputs]. The last panel is filled up with zeros."""
    columns = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" and len(weight) > 32 else 16
    padded = pad(weight, (0, 0, 0, -len(weight) % columns))
    return Panels(padded.unflatten(0, (-1, columns)).mT.clone(memory_format=torch.contiguous_format), repeat)


class PanelWriter(Function):
    """`result[first:end] = left[first:end] @ weight.T`, taking up to `_DEPTH` inputs at a time."""

    def __init__(self, panels: Panels, declarations: dict[str, None]) -> None:
        super().__init__(declarations)
        self.panels, self.lanes = panels, panels.weight.shape[2]
        self.floats = self.vector("float")
        self.depth = math.ceil(panels.inputs / math.ceil(panels.inputs / _DEPTH))

    def text(self, name: str) -> str:
        inputs, outputs = self.panels.inputs, self.panels.outputs
        first, end = (self.let(f"mul i64 {bound}, {self.panels.repeat}") for bound in ("%first", "%end"))
        last = self.let(f"sub i64 {end}, 1")
        with (
            self.loop(inputs, step=self.depth) as start,
            self.loop(outputs, step=self.lanes) as column,
            self.loop(end, start=first, step=TILE_ROWS) as top,
        ):
            # Rows past the end repeat the last, and store what it stores.
            rows = [self.smaller(self.let(f"add i64 {top}, {n}"), last) for n in range(TILE_ROWS)]
            weights = self.at(self.at("%weight", f"[{inputs} x float]", column), self.floats, start)
            lefts = [self.at(self.at("%left", f"[{inputs} x float]", row), "float", start) for row in rows]
            count = self.smaller(self.let(f"sub i64 {inputs}, {start}"), self.depth)
            tile = self.let(f"udiv i64 {self.let(f'sub i64 {top}, {first}')}, {TILE_ROWS}")
            sums = self._multiply(lefts, weights, count, tile)
            results = [self.at(self.at("%result", f"[{outputs} x float]", row), "float", column) for row in rows]
            with self.branch(self.let(f"icmp ne i64 {start}, 0")):
                for total, result in zip(sums, results, strict=True):
                    self._store(self.let(f"fadd {self.floats} {self._load(total)}, {self._load(result)}"), total)
            for total, result in zip(sums, results, strict=True):
                self._store(self._load(total), result)
        return self.define(f"@{name}(ptr %left, ptr %result, ptr %weight, i64 %first, i64 %end)")

    def _multiply(self, lefts: list[str], weights: str, count: str, tile: str) -> list[str]:
        """Each tile of a block also prefetches its share of the next panel, which gains a tenth."""
        sums = [self.variable(self.floats) for _ in lefts]
        for total in sums:
            self._store("zeroinitializer", total)
        piece = f"[{self.lanes * TILE_ROWS // BLOCK_ROWS} x float]"
        share = self.at(self.at(weights, self.floats, self.panels.inputs), f"[{self.depth} x {piece}]", tile)
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        with self.loop(count) as k:
            self.lines.append(f"call void @llvm.prefetch.p0(ptr {self.at(share, piece, k)}, i32 0, i32 2, i32 1)")
            right = self._load(self.at(weights, self.floats, k))
            for left, total in zip(lefts, sums, strict=True):
                x = self.splat(self.let(f"load float, ptr {self.at(left, 'float', k)}"), "float")
                self._store(
                    self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, x, right, self._load(total)), total
                )
        return sums

    def _load(self, pointer: str) -> str:
        return self.let(f"load {self.floats}, ptr {pointer}, align 4")

    def _store(self, value: str, pointer: str) -> None:
        self.lines.append(f"store {self.floats} {value}, ptr {pointer}, align 4")
