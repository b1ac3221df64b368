"""Each rank's share of the index's memory, and the recall of the merged lists, on the `ads-N` workload."""

import argparse
import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.report import publish
from benchmarks.retrieval.workload import Workload
from index.search import Queries, SearchIndex, build_index
from index.search.tuning import recall_of
from index.shards.slicing import Shard, write_search
from kernels.device import select_device

_K = 100


def index_bytes(holder: Any) -> int:
    """The bytes of every array in an index's contents."""
    if dataclasses.is_dataclass(holder):
        return sum(map(index_bytes, vars(holder).values()))
    return holder.nbytes if isinstance(holder, torch.Tensor | np.ndarray) else 0


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks shards", description=__doc__)
    parser.add_argument("--ads", type=int, default=500_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 8])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    device = select_device(options.device)
    workload = Workload(options.ads, device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build_index(folder, *workload.arrays(), device, sample=workload.queries(96, seed=1))
        whole, queries = SearchIndex.load(folder, device), workload.queries(32)
        publish("shards", [_measure(folder, whole, queries, size) for size in options.ranks], device)


def _measure(folder: Path, whole: SearchIndex, queries: Queries, size: int) -> dict[str, Any]:
    owners = np.fromiter(map(Shard(0, size).owner, map(str, range(whole.size))), np.int64)
    held, seconds, found = [], [], []
    for rank in range(size):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.process_time()
            write_search(folder, Path(scratch), np.flatnonzero(owners == rank))
            seconds.append(time.process_time() - started)
            part = SearchIndex.load(Path(scratch), whole.device)
        held.append(index_bytes(part.contents))
        found.append(part.search(queries, _K, plan="faiss").scores)
    truth = whole.search(queries, _K, plan="exact").scores
    return {
        "ads": whole.size,
        "ranks": size,
        "whole MiB": index_bytes(whole.contents) / 2**20,
        "largest rank MiB": max(held) / 2**20,
        "times 1/N": max(held) * size / index_bytes(whole.contents),
        "recall, merged": recall_of(torch.cat(found, 1).topk(_K).values, truth),
        "recall, whole": recall_of(whole.search(queries, _K, plan="faiss").scores, truth),
        "CPU s to cut": float(np.median(seconds)),
    }
