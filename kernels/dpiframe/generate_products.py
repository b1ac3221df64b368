"""A product on Hopper as a CUDA kernel: `hopper.cuh` multiplies, and the step's stages finish each vector."""

from kernels.dpiframe.generate_cuda import KernelForm, KernelWriter, block, flag, loads
from kernels.dpiframe.hopper import ALONE_BYTES, Tiled
from kernels.dpiframe.stages import Address, Stage


def multiplications(columns: int) -> str:
    """The tensor cores' instruction for this width, with its left operand in shared memory or in registers."""
    count = columns // 2
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {_registers(0, count)}"
    sums = ", ".join(f'"+f"(sums[{number}])' for number in range(count))
    head = f"DEVICE void multiply(float (&sums)[{count}], "
    return (
        f"{head}unsigned long long left, unsigned long long right) {{\n"
        f'  asm volatile("{instruction}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums}\n'
        f'    : "l"(left), "l"(right));\n}}\n'
        f"{head}unsigned (&left)[4], unsigned long long right) {{\n"
        f'  asm volatile("{instruction}, {_registers(count, 4)}, %{count + 4}, 1, 1, 1, 0;" : {sums}\n'
        f'    : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));\n}}\n'
    )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + number}" for number in range(count)) + "}"


class ProductWriter(KernelWriter):
    """Its arguments are the left operand's tensor map, and the usual words followed by the weights' address."""

    def form(self) -> KernelForm:
        tiled: Tiled = self.launch.detail
        tiles, turns, columns, _ = tiled.weight.shape
        items, stages, result = tiled.outputs // tiled.lanes, self.launch.stages, self.launch.result
        assert result is not None
        self.inside = f"j < {items}" if tiled.outputs % columns else "true"
        self.team = items  # as far as registers go, one thread for each vector
        local = [result, *(target for stage in stages for target in stage.targets if target.place == "local")]
        self.private = dict.fromkeys(local, tiled.lanes)
        self.before = ["[[maybe_unused]] const char* pool = (const char*)words.at[0];"]
        self.lines.append(f"{self.name_of(result)}[k] = y;")
        self.declare_buffers("((const i64*)words.at[1] + zero)")
        ahead: dict[str, None] = {}
        for number, stage in enumerate(stages):
            self.lines += block("", [*self.values(stage), *self._ending(stage, number)])
            for buffer, address in loads(stage):
                if buffer.place == "pool" and buffer.dtype.is_floating_point:
                    self.before.append(f"prefetch<{columns}>({self.name_of(buffer)}, {buffer.pitch});")
                elif buffer.place == "work" and not buffer.shared and address == Address(per_item=tiled.lanes):
                    ahead[f"prefetch_row<{columns}>({self.name_of(buffer)}, {buffer.pitch});"] = None
        sizes, count = "nullptr", 0
        if tiled.split:
            sizes, count = "(const float*)words.at[3]", self.work[1].pitch  # the second buffer that it reads
        shape = (tiled.rows, columns, tiled.slots, turns, count)
        settings = ", ".join(map(str, [flag(tiled.split), *shape, flag(tiled.looped)]))
        operands = f"&left, (const char*)words.at[{2 + len(self.work)}], {sizes}, (const i64*)words.at[1]"
        declarations = ["[[maybe_unused]] const i64 rows = ((const i64*)words.at[1] + zero)[0];", *self.declarations]
        prepare = block("const auto prepare = [&](int zero, i64 row)", [*declarations, *ahead] if tiled.looped else [])
        finish = block(
            f"const auto finish = [&](int zero, i64 row, int r, int j, bool last, Vec<float, {tiled.lanes}> y)",
            [f"[[maybe_unused]] const int k = 0, i = {self.inside} ? j : {items - 1};", *declarations, *self.lines],
        )
        body = [*self.before, *prepare, ";", *finish, ";", f"product<{settings}>({operands}, prepare, finish);"]
        name, words = f"step{self.number}", f"const __grid_constant__ Words<{3 + len(self.work)}> words"
        head = f"PRODUCT({tiled.threads}) {name}({words}, const __grid_constant__ TensorMap left)"
        text = "\n".join(block(head, body))
        return KernelForm(
            name, text, (tiled.threads, 1), tiled.rows, tiled.shared_bytes, tiles, ALONE_BYTES, tiled.looped
        )

    def _ending(self, stage: Stage, number: int) -> list[str]:
        """A reduction leaves one number for each row of the tile."""
        if stage.reduction is None:
            return self.store(stage, f"v{len(stage.values) - 1}", self.inside)
        start, step = self.accumulate(stage, self.inside)
        restart = start.removeprefix("auto ")  # for the block's next tile
        self.before += [start.replace("total", f"total{number}_{r}") for r in range(2)]
        summing, (target,) = flag(stage.reduction == "sum"), stage.targets
        finish = [
            f"const auto partial = across_warp<{summing}, 1, 4>(across_lanes<{summing}>(total));",
            f"if (j % 4 == 0) store<true>({self.name_of(target)} + blockIdx.y, partial);",
            restart,
        ]
        return [f"auto& total = r ? total{number}_1 : total{number}_0;", step, *block("if (last)", finish)]
