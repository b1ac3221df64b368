"""Preparing cases side by side, since compiling takes far longer than timing, and then timing each alone."""

import multiprocessing
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.ctr.cases import Inputs
from benchmarks.timing import median_seconds
from kernels.device import synchronize

Row = dict[str, Any]
Measure = Callable[[], list[Row]]
Prepare = Callable[[Any, torch.device], Measure]

_prepared: list[Measure] = []  # in a worker


class Harness(ExitStack):
    def __init__(self, device: torch.device, workers: int) -> None:
        super().__init__()
        self.device = device
        spawn = multiprocessing.get_context("spawn")
        self._workers = [
            self.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(workers if workers > 1 else 0)
        ]

    def run(self, prepare: Prepare, items: Sequence[Any]) -> list[Row]:
        if not self._workers:
            return [row for item in items for row in prepare(item, self.device)()]
        count = min(len(self._workers), len(items))
        owners = [self._workers[place * count // len(items)] for place in range(len(items))]
        jobs = [owner.submit(_prepare, prepare, item, self.device) for owner, item in zip(owners, items, strict=True)]
        for job in jobs:
            job.result()
        return [row for owner in owners for row in owner.submit(_measure).result()]


def _prepare(prepare: Prepare, item: Any, device: torch.device) -> None:
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _prepared.append(prepare(item, device))
    synchronize(device)


def _measure() -> list[Row]:
    return _prepared.pop(0)()


def microseconds(calls: Mapping[str, Callable[..., Any]], inputs: Sequence[Inputs], repeats: int = 60) -> Row:
    """The median time of each call and the wait for its result."""
    device = inputs[0][0].device
    rotating = {name: partial(_rotate, call, inputs) for name, call in calls.items()}
    slow = device.type == "cpu" and max(map(len, inputs[0])) > 100
    times = median_seconds(rotating, device, repeats=15 if slow else repeats, warmup=1 if slow else 5)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def side_by_side(
    contestants: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]], device: torch.device, repeats: int
) -> Row:
    """As `microseconds`, for large batches that each call takes in a form of its own."""
    rotating = {name: partial(_rotate, *contestant) for name, contestant in contestants.items()}
    times = median_seconds(rotating, device, repeats=repeats)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def _rotate(call: Callable[..., Any], inputs: Sequence[Inputs], step: int) -> Any:
    return call(*inputs[step % len(inputs)])


def checked_error(answer: torch.Tensor, expected: torch.Tensor, limit: float = 5e-6) -> float:
    error = float((answer.float() - expected).abs().max())
    if not error <= limit:
        raise AssertionError(f"the answers differ by {error}, which is over {limit}")
    return error


def kernel_spans(call: Callable[..., Any], inputs: Sequence[Inputs]) -> list[list[tuple[float, float, int, str]]]:
    """For each call, its kernels: start and end in microseconds from the first's start, stream, and name."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for given in inputs:
            call(*given)
            torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    spans = sorted((k.time_range.start, k.time_range.end, k.device_resource_id, k.name) for k in kernels)
    each = len(spans) // len(inputs)
    calls = [spans[first : first + each] for first in range(len(spans) % each, len(spans), each)]
    return [[(start - one[0][0], end - one[0][0], *rest) for start, end, *rest in one] for one in calls]


def busy_microseconds(call: Callable[..., Any], inputs: Sequence[Inputs]) -> float:
    """The median time in a call for which at least one kernel runs."""
    totals = []
    for spans in kernel_spans(call, inputs):
        busy = reached = 0.0
        for start, end, _, _ in spans:
            busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
        totals.append(busy)
    return statistics.median(totals)


def with_means(rows: list[Row]) -> list[Row]:
    """With a last row of geometric means, and of the largest of each error."""
    label, *columns = rows[0]
    means = {key: (max if "error" in key else statistics.geometric_mean)([row[key] for row in rows]) for key in columns}
    return [*rows, {label: "geometric mean", **means}]
