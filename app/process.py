"""What a process that only serves asks of its interpreter and its allocators."""

import ctypes
import gc
import sys

import pyarrow as pa


def tune_interpreter() -> None:
    """For a process that only serves, once it has loaded."""
    # The engine gives up the GIL at every launch, and would wait the default 5 ms for it each time that a loader runs.
    sys.setswitchinterval(0.0001)
    # A full collection would walk every object that the imports made, and stall all threads for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def release_memory() -> None:
    """Allocators keep what a generation has freed for the thread that took it, and another thread may load the next."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
