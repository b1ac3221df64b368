"""DPIFrame: a compiler for click models. `docs/dpiframe.md` is its manual.

trace -> lower -> passes -> fuse -> schedule -> stages -> generate -> run
"""

from kernels.dpiframe.compiled import Compiled
from kernels.dpiframe.compiler import compile
from kernels.dpiframe.plan import Options, Plan

__all__ = ["Compiled", "Options", "Plan", "compile"]
