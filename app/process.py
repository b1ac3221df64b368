"""What a process that only serves asks of its interpreter and its allocators."""

import ctypes
import gc
import sys

import pyarrow as pa

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers for them


def tune_allocators() -> None:
    """Before loading. Allocators keep what a generation has freed for the thread that took it, and any thread may load
    the next: left alone, a process with 100,000 ads grew by 100 MiB in eight swaps.
    """
    pa.set_memory_pool(pa.system_memory_pool())
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_MMAP_THRESHOLD, 1 << 20)
        tune(_TRIM_THRESHOLD, 2 << 20)
        tune(_ARENA_MAX, 2)  # with one for each thread, their gaps came to 40 MiB in 30 swaps, and now to 12


def tune_interpreter() -> None:
    """Once loaded."""
    # A batch gives up the GIL a dozen times, and would wait the default 5 ms for it each time that a loader runs.
    sys.setswitchinterval(0.0001)
    # A full collection would walk every object that the imports made, and stall all threads for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
