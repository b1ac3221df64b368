"""What each part of the method gives on a GPU. Times are in microseconds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.ctr.cases import BATCH, Case, Inputs, random_ids, spread_out
from benchmarks.ctr.harness import Harness, Measure, Row, busy_microseconds, checked_error, kernel_spans, microseconds
from benchmarks.ctr.peers import Call
from benchmarks.report import publish
from kernels import dpiframe
from kernels.cuda import Kernel, read_source
from kernels.dpiframe import Options
from towers.ctr import FieldEmbeddings

VARIANTS = {
    "everything": Options(),
    "a lookup a table": Options(merge_lookups=False),
    "no fusion": Options(fuse=False),
    "one stream": Options(order="single"),
    "depth-first": Options(order="depth"),
    "shorter branch first": Options(order="breadth-shortest"),
    "products by cuBLAS": Options(own_products=False),
    "none of the three": Options(merge_lookups=False, fuse=False, order="single"),
}
# DCNv2 stands apart: the other models' explicit branches fuse into the lookup, and leave one stream.
_ABLATED = [(Case("deepfm", "criteo", 16, 512), BATCH), *((Case("dcnv2", "criteo", 16, 512), n) for n in (BATCH, 128))]
# Fields, width and rows of a table: each is varied in turn from Criteo's 39, 32, and 100,000.
_LOOKUPS = [
    *((fields, 32, 100_000) for fields in (8, 39, 100)),
    *((39, width, 100_000) for width in (4, 16, 128)),
    *((39, 32, rows) for rows in (100, 1_000_000)),
]


def parts(harness: Harness) -> None:
    rows: dict[str, Row] = {}
    for row in harness.run(_parts_case, _ABLATED):
        rows.setdefault(row["variant"], {}).update(row)
    publish("ctr-parts", list(rows.values()), harness.device)


def _parts_case(item: tuple[Case, int], device: torch.device) -> Measure:
    """All variants take turns, since they differ by less than the host's speed does from one second to the next."""
    case, rows = item
    model, inputs = case.build(device), case.inputs(device, rows)
    columns = {f"{case.model} {rows}": True, f"{case.model} {rows}, no graph": False}
    calls = {
        f"{variant}: {column}": dpiframe.compile(model, inputs[0], options=replace(options, graphs=graphs))
        for variant, options in VARIANTS.items()
        for column, graphs in columns.items()
    }
    for fast in calls.values():
        checked_error(fast(*inputs[0]), model(*inputs[0]))

    def measure() -> list[Row]:
        times = microseconds(calls, inputs, 500)
        return [{"variant": name, **{column: times[f"{name}: {column}"] for column in columns}} for name in VARIANTS]

    return measure


def lookup(harness: Harness) -> None:
    """The kernels' own times, from the profiler."""
    publish("ctr-lookup", harness.run(_lookup_case, _LOOKUPS), harness.device)


def _lookup_case(item: tuple[int, int, int], device: torch.device) -> Measure:
    fields, width, rows = item
    with device:
        model = spread_out(FieldEmbeddings([rows] * fields, width))
    empty = torch.empty(BATCH, 0, device=device)
    inputs = [(ids, empty, empty.int(), empty) for ids in random_ids([rows] * fields, device, BATCH, 16)]
    kernel = Kernel(read_source(Path(__file__).with_name("input_first.cu")), "input_first", device)
    tables = torch.tensor([weight.data_ptr() for weight in model.parameters()], device=device)

    def input_first(ids: torch.Tensor, *unused: torch.Tensor) -> torch.Tensor:
        output = torch.empty(BATCH, fields, width, device=device)
        kernel([-(-ids.numel() // 128)], [128], tables, ids, output, *map(np.int32, (ids.numel(), fields, width // 4)))
        return output

    calls: dict[str, Call] = {"input-first": input_first, "output-first": dpiframe.compile(model, inputs[0])}
    for call in calls.values():
        checked_error(call(*inputs[0]), model(*inputs[0]), 0)

    def measure() -> list[Row]:
        times = {name: busy_microseconds(call, inputs) for name, call in calls.items()}
        return [
            {"fields": fields, "width": width, "rows": rows, **times, "x": times["input-first"] / times["output-first"]}
        ]

    return measure


def timeline(harness: Harness) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    case, colours = Case("dcnv2", "criteo", 16, 512), {"fused kernel": "#e08a1e", "product": "#2b6cb0"}
    rows = harness.run(_timeline_case, [case])
    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, row in zip(figure.subplots(len(rows), sharex=True, squeeze=False)[:, 0], rows, strict=True):
        streams = list(dict.fromkeys(stream for _, _, stream, _ in row["bars"]))
        for start, end, stream, kind in row["bars"]:
            axes.barh(streams.index(stream), end - start, left=start, color=colours[kind], edgecolor="white", alpha=0.8)
        axes.set_yticks(range(len(streams)), [f"stream {number}" for number in range(len(streams))])
        axes.set_ylim(max(2, len(streams)) - 0.5, -0.5)
        axes.set_title(row["title"], loc="left", fontsize=10)
    figure.supxlabel(
        f"microseconds under the profiler: {case}, batch {BATCH}, {torch.cuda.get_device_name()}", fontsize=10
    )
    figure.legend(
        handles=[Patch(color=colour, label=name) for name, colour in colours.items()],
        loc="outside upper right",
        ncols=2,
    )
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/dpiframe-streams.png", dpi=100)
    print("wrote results/dpiframe-streams.png")


def _timeline_case(case: Case, device: torch.device) -> Measure:
    model, inputs = case.build(device), case.inputs(device)
    variants = {
        "one stream, no graph": Options(order="single", graphs=False),
        "depth-first, no graph": Options(order="depth", graphs=False),
        "breadth-first, no graph": Options(graphs=False),
        "breadth-first in a graph (the default)": Options(),
    }
    calls = {title: dpiframe.compile(model, inputs[0], options=options) for title, options in variants.items()}
    for fast in calls.values():
        fast(*inputs[0])
    return lambda: [{"title": title, "bars": _bars(fast, inputs)} for title, fast in calls.items()]


def _bars(fast: dpiframe.Compiled, inputs: list[Inputs]) -> list[tuple[float, float, int, str]]:
    """A kernel may be started early, and wait. Its bar begins when what it reads is ready."""
    spans = kernel_spans(fast, inputs)[-1]
    ends = {name: end for _, end, _, name in spans}
    launches = {f"step{number}": launch for number, launch in enumerate(fast.plan.launches)}
    bars = []
    for start, end, stream, name in spans:
        launch = launches.get(name)
        ready = max((ends.get(f"step{number}", 0) for number in launch.after), default=0) if launch else 0
        bars.append(
            (max(start, ready), end, stream, "fused kernel" if launch and launch.kind == "fused" else "product")
        )
    return bars
