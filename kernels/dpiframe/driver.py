"""Launches straight through the CUDA driver, with arguments that are packed once.

At these sizes the host's time is much of a call's, and a launch through a framework costs several times the driver's.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from typing import Any

from kernels.dpiframe.generate_cuda import KernelForm

_MAX_DYNAMIC_SHARED_SIZE, _PROGRAMMATIC_STREAM_SERIALIZATION = 8, 6


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def library() -> Any:
    """Its calls keep the interpreter's lock: they are short, and winning it back from a busy thread is not."""
    return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def primary_context(device_index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    check(library().cuDeviceGet(ctypes.byref(device), device_index))
    check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


class KernelLaunch:
    """One generated kernel on a fixed number of rows. `early` lets it start while the kernel before it ends."""

    def __init__(
        self, function: int, form: KernelForm, rows: int, words: Sequence[int], *, record: int, early: bool
    ) -> None:
        self._function, self._launch = ctypes.c_void_p(function), library().cuLaunchKernelEx
        self._words = (ctypes.c_int64 * (len(words) + record))(*words)
        self._parameters = (ctypes.c_void_p * 1)(ctypes.addressof(self._words))
        self._attribute = (ctypes.c_int64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        grid, block = (rows // form.rows, 1, 1), (form.team, form.rows, 1)
        self._configuration = _Configuration(
            grid, block, form.shared_bytes, 0, ctypes.addressof(self._attribute), early
        )
        self._reference = ctypes.byref(self._configuration)
        self.set_record = functools.partial(struct.Struct(f"{record}q").pack_into, self._words, 8 * len(words))
        if form.shared_bytes > 48 * 1024:
            check(library().cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE, form.shared_bytes))

    def __call__(self, stream: int) -> None:
        self._configuration.stream = stream
        if status := self._launch(self._reference, self._function, self._parameters, None):
            check(status)
