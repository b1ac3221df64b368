"""HitMatch and both plans beside their peers, on the `ads-N` workload."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.report import publish
from benchmarks.retrieval.measure import Case, Row, exact_alone
from benchmarks.retrieval.plot import draw
from benchmarks.retrieval.workload import Workload
from kernels.device import describe_device, select_device

__all__ = ["Workload", "main"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks retrieval", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ads", type=_size, nargs="*", help="such as 1M (default: 1M and 10M on a GPU, 1M on a CPU)")
    parser.add_argument("--queries", type=int, nargs="+", help="batch sizes (default: 1 and 32 on a GPU, 1 on a CPU)")
    parser.add_argument("--harder", action="store_true", help="also weights times 4, and vectors with no clusters")
    parser.add_argument("--faiss-alone", action="store_true", help="also Faiss flat and IVF by themselves")
    parser.add_argument("--scale", type=_size, nargs="+", default=[], help="`exact` alone on a GPU, such as 10M 100M")
    parser.add_argument("--plot", type=Path, help="draw the last size into this image")
    options = parser.parse_args(arguments)
    device = select_device(options.device)
    on_gpu = device.type == "cuda"
    if options.scale and not on_gpu:
        parser.error("--scale needs a GPU")
    options.ads = ([10**6, 10**7] if on_gpu else [10**6]) if options.ads is None else options.ads
    options.queries = options.queries or ([1, 32] if on_gpu else [1])
    rows = []
    for row in _measure(options, device):
        print(f"{row['ads']} ads, {row['form']}, {row['job']} x {row['queries']}: {row['µs']:.0f} µs", file=sys.stderr)
        rows.append(row)
    publish("retrieval", rows, device)
    if options.plot:
        draw(rows, describe_device(device), options.plot)


def _measure(options: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    for size in options.ads:
        case = Case(Workload(size, device))
        for batch in options.queries:
            yield from case.searching("plain", batch)
        if device.type == "cuda":
            yield case.list_building()
        if options.faiss_alone:
            yield from case.faiss_alone(options.queries)
        if options.harder:
            for batch in options.queries:
                yield from case.searching("weights x 4", batch, 4)
            del case
            case = Case(Workload(size, device, clustered=False))
            for batch in options.queries:
                yield from case.searching("no clusters", batch)
        del case
    for size in options.scale:
        yield from exact_alone(size, device, options.queries)


def _size(text: str) -> int:
    return int(float(text.upper().replace("K", "e3").replace("M", "e6")))
