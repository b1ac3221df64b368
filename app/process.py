"""What a process that only serves asks of its interpreter and its allocators."""

import ctypes
import gc
import sys

import pyarrow as pa


def tune_interpreter() -> None:
    """For a process that only serves, once it has loaded."""
    share_interpreter(saturated=False)
    # A full collection would walk every object that the imports made, and stall all threads for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def share_interpreter(*, saturated: bool) -> None:
    """Set how long a thread may keep the GIL from another.

    The engine gives it up a dozen times a batch, so a loader must hand it back quickly. Once requests queue, though,
    the handing over between them is all that is gained: long turns answered a fifth more retrievals a second.
    """
    sys.setswitchinterval(0.003 if saturated else 0.0001)


def release_memory() -> None:
    """Allocators keep what a generation has freed for the thread that took it, and another thread may load the next."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
