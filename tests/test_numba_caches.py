"""Numba keeps a kernel until the text of its own file changes, whatever it compiled in from other files.

After an upgrade, a stale kernel would run with the old constant or the old callee. So such a file states a digest of
what it takes in, which changes its text whenever that changes.
"""

import ast
import hashlib
import importlib
import inspect
import textwrap
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
STAMP = "# For Numba's cache, a digest of what the kernels take from other files: "
PACKAGES = ("app", "scheduler", "index", "towers", "kernels")
CACHING = [
    path for folder in PACKAGES for path in sorted((ROOT / folder).rglob("*.py")) if "cache=True" in path.read_text()
]


def plain(value):
    """The Python function behind a kernel or an intrinsic."""
    return getattr(value, "py_func", None) or getattr(value, "_defn", value)


def is_ours(value):
    return inspect.isfunction(value) and value.__module__.split(".")[0] in PACKAGES


def reached(function, found):
    """By module and name, the source of each function and the value of each constant that compiling this one reads."""
    source = textwrap.dedent(inspect.getsource(function))
    found[function.__module__, function.__name__] = source
    for name in {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}:
        value = plain(function.__globals__.get(name))
        if is_ours(value) and (value.__module__, value.__name__) not in found:
            reached(value, found)
        elif isinstance(value, int | float | bytes | tuple | np.generic | np.ndarray):
            found[function.__module__, name] = repr(np.asarray(value).tolist())
    return found


def taken_in(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    imported = {
        alias.asname or alias.name
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    found = {}
    for value in vars(module).values():
        if hasattr(value, "py_func") and value.py_func.__module__ == module.__name__:
            reached(value.py_func, found)
    return sorted((name, text) for (owner, name), text in found.items() if owner != module.__name__ or name in imported)


@pytest.mark.parametrize("path", CACHING, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_file_of_kernels_changes_with_what_they_take_from_other_files(path):
    taken = taken_in(path)
    wanted = [f"{STAMP}{hashlib.sha256(repr(taken).encode()).hexdigest()[:8]}"] if taken else []
    assert [line for line in path.read_text().splitlines() if line.startswith(STAMP)] == wanted
