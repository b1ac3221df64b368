"""Freeing a generation beside requests."""

import ctypes
import gc
import sys
import time

_MOST_PARTS = 200  # what has more goes as one piece
_STALL_SECONDS = 0.0005


def free_slowly(held: list[object]) -> None:
    """Empty the list, and free a piece at a time whatever only it kept alive.

    Dropped at once, a million ads' arrays and graphs hold the GIL for 10 to 15 ms.
    """
    item = object()
    alone, stalled = sys.getrefcount(item), 0.0
    while held:
        item = held.pop()
        if sys.getrefcount(item) == alone and len(parts := gc.get_referents(item)) <= _MOST_PARTS:
            held += parts
        started = time.monotonic()
        item = parts = []
        stalled += time.monotonic() - started
        if stalled > _STALL_SECONDS:
            time.sleep(min(5 * stalled, 0.02))
            stalled = 0.0
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep the gaps that are left
        trim(0)
