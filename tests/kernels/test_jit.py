"""Numba's cache, in processes of their own, on a package whose kernel takes from another file."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
KERNEL = """
from kernels import other
from kernels.jit import jit
from kernels.other import WIDTH, double

@jit()
def total():
    return double(WIDTH) + other.EXTRA
"""
OTHER = """
from kernels.jit import jit

WIDTH, EXTRA = {}, {}

@jit(inline="always")
def double(value):
    return value * {}
"""


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "kernels").mkdir()
    for name in ("__init__.py", "jit.py"):
        shutil.copy(ROOT / "kernels" / name, folder)
    (folder / "mine.py").write_text(KERNEL)
    return folder


def run(package, *numbers):
    """The kernel's result, and whether it came from the cache."""
    (package / "other.py").write_text(OTHER.format(*numbers))
    script = "from kernels.mine import total; print(total(), len(total.stats.cache_hits))"
    options = {"cwd": package.parent, "env": {"HOME": str(package / "mine.py")}, "text": True}
    return tuple(map(int, subprocess.check_output([sys.executable, "-B", "-c", script], **options).split()))


def test_a_cached_kernel_lasts_until_what_it_takes_from_another_file_changes(package):
    assert [run(package, 4, 0, 2), run(package, 4, 0, 2)] == [(8, 0), (8, 1)]
    assert [run(package, 5, 1, 2), run(package, 5, 1, 3)] == [(11, 0), (16, 0)]


def test_kernels_run_where_no_folder_can_be_written(package):
    (package / "__pycache__").touch()  # a file, as HOME is, since permissions would not stop root
    assert run(package, 4, 0, 2) == (8, 0)


def test_no_kernel_uses_numbas_own_cache():
    files = [
        path for name in ("app", "scheduler", "index", "towers", "kernels") for path in (ROOT / name).rglob("*.py")
    ]
    assert len(files) > 100
    assert [path for path in files if "cache=True" in path.read_text()] == []


def test_no_numba_is_allowed_whose_llvm_cannot_read_the_generated_code():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (numba,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "numba")
    assert [version in numba.specifier for version in ("0.61.2", "0.62.0")] == [False, True]
