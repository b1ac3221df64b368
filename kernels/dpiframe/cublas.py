"""Matrix products on a GPU, through the cuBLASLt that PyTorch has loaded.

PyTorch's own wrappers give every graph captured on a stream the same scratch memory, so two models that replay at once
could overwrite each other's. Here the caller owns it.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from kernels.dpiframe.graph import Dense

SCRATCH_BYTES = 4 << 20

_TYPES = {torch.float32: 0, torch.float16: 2}
_COMPUTE_32F = 68
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8  # attributes of a product
_PLAIN, _RELU, _BIAS = 1, 2, 4  # epilogues
_MAX_WORKSPACE_BYTES = 1


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_uint64 * 8), ("workspace", ctypes.c_size_t), ("rest", ctypes.c_int * 6))


@functools.cache
def _library() -> Any:
    major = str(torch.version.cuda).split(".")[0]
    return ctypes.CDLL(f"libcublasLt.so.{major}")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


@functools.cache
def _handle(device: torch.device) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        _call("Create", ctypes.byref(handle))
    return handle


class ProductLaunch:
    """`result[:rows] = source[:rows] @ weight.T`, summed in float32, with the bias and ReLU if there are any."""

    def __init__(self, dense: Dense, source: Tensor, result: Tensor, rows: int, scratch: Tensor) -> None:
        self._owned: list[tuple[Any, ctypes.c_void_p]] = []
        outputs, inputs = dense.weight.shape
        rows *= dense.repeat
        product = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        epilogue = _RELU * dense.relu + _BIAS * (dense.bias is not None) or _PLAIN
        self._set("MatmulDesc", product, _TRANSPOSE_A, ctypes.c_int32(1))
        self._set("MatmulDesc", product, _EPILOGUE, ctypes.c_uint32(epilogue))
        if dense.bias is not None:
            self._set("MatmulDesc", product, _BIAS_POINTER, ctypes.c_void_p(dense.bias.data_ptr()))
        # cuBLAS counts by columns, so it sees each of these matrices transposed.
        a, b, c = (
            (
                ctypes.c_void_p(matrix.data_ptr()),
                self._create("MatrixLayout", _TYPES[matrix.dtype], *map(ctypes.c_int64, (width, height, width))),
            )
            for matrix, height, width in (
                (dense.weight, outputs, inputs),
                (source, rows, inputs),
                (result, rows, outputs),
            )
        )
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE_BYTES, ctypes.c_uint64(SCRATCH_BYTES))
        handle, self._best, found = _handle(result.device), _Heuristic(), ctypes.c_int()
        layouts = (a[1], b[1], c[1], c[1])
        answer = (ctypes.byref(self._best), ctypes.byref(found))
        _call("MatmulAlgoGetHeuristic", handle, product, *layouts, preference, 1, *answer)
        if not found.value:
            raise RuntimeError(f"cuBLASLt has no kernel for a product of {rows} x {inputs} x {outputs}")
        one, zero = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(0))
        space = (ctypes.c_void_p(scratch.data_ptr()), ctypes.c_size_t(SCRATCH_BYTES))
        self._arguments = (handle, product, one, *a, *b, zero, *c, *c, ctypes.byref(self._best), *space)

    def start(self, stream: int) -> None:
        _call("Matmul", *self._arguments, ctypes.c_void_p(stream))

    def __del__(self) -> None:
        for destroy, descriptor in self._owned:
            destroy(descriptor)

    def _create(self, kind: str, *arguments: Any) -> ctypes.c_void_p:
        descriptor = ctypes.c_void_p()
        _call(f"{kind}Create", ctypes.byref(descriptor), *arguments)
        self._owned.append((getattr(_library(), f"cublasLt{kind}Destroy"), descriptor))
        return descriptor

    def _set(self, kind: str, descriptor: ctypes.c_void_p, attribute: int, value: Any) -> None:
        _call(f"{kind}SetAttribute", descriptor, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value)))
