"""Compiling CPU kernels with Numba, with a cache that is never stale and never required."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

_CONSTANTS = (int, float, str, bytes, tuple, np.generic, np.ndarray)
_PACKAGES = ("app", "scheduler", "index", "towers", "kernels")


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached on the disk. Where no folder can be written, each process compiles for itself."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = numba.njit(**options)(function)
        _file_digest(function.__code__.co_filename)  # now, since an upgrade may replace the file before the first call
        with contextlib.suppress(RuntimeError):  # Numba's word for "no folder"
            kernel._cache = _Cache(function)
        return kernel

    return decorate


class _Cache(FunctionCache):
    """Numba watches only a kernel's own file, though it compiles in the constants and functions of others."""

    def _index_key(self, *arguments: Any) -> Any:
        inputs = sorted(set(_inputs(self._py_func, set())))
        return super()._index_key(*arguments), hashlib.sha256(repr(inputs).encode()).hexdigest()

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk
            super().save_overload(*arguments)


def _inputs(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """The file of each of our functions that compiling this one reaches, and the value of each constant."""
    seen.add(function)
    yield _file_digest(function.__code__.co_filename)
    names = set(_names(function.__code__))
    scopes = [function.__globals__]
    scopes += [vars(value) for name in names if inspect.ismodule(value := scopes[0].get(name)) and _is_ours(value)]
    for name, value in ((name, scope[name]) for scope in scopes for name in names & scope.keys()):
        plain = getattr(value, "py_func", None) or getattr(value, "_defn", value)  # of a kernel, or of an intrinsic
        if isinstance(value, _CONSTANTS):
            yield f"{function.__module__}.{name} = {value.tolist() if isinstance(value, np.ndarray) else value!r}"
        elif inspect.isfunction(plain) and _is_ours(plain) and plain not in seen:
            yield from _inputs(plain, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", value.__name__).partition(".")[0] in _PACKAGES


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
