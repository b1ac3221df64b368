"""Spreading a kernel's rows over the CPU's cores.

The kernels release the GIL and run on plain threads. Numba's own pools are either unsafe from several threads or spin
against PyTorch's.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from kernels.search.inverted_list import TILE
from kernels.search.launch import ceil_div

T = TypeVar("T")
_LEAST_WORK = 4 * TILE  # rows times queries: about half a millisecond, against a tenth to wake a thread and wait for it


def row_spans(rows: int, queries: int) -> list[tuple[int, int]]:
    """Ranges of whole tiles, one for each thread that is worth waking. PyTorch's thread count is the limit."""
    threads = max(1, min(torch.get_num_threads(), rows * queries // _LEAST_WORK))
    step = TILE * ceil_div(rows, TILE * threads)
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def run_spans(spans: list[tuple[int, int]], work: Callable[..., T], *arguments: object) -> list[T]:
    """`work(*arguments, start, stop)` for each span. The caller's thread takes the first."""
    others = [_pool(os.getpid()).submit(work, *arguments, *span) for span in spans[1:]]
    try:
        first = work(*arguments, *spans[0])
    finally:
        rest = [other.result() for other in others]
    return [first, *rest]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="search")
