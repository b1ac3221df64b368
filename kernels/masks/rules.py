"""Running compiled rules for a batch of users, on either device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kernels.masks.programs import Programs
from kernels.masks.rules_cpu import CpuRules
from kernels.masks.rules_cuda import CudaRules

Masker = Callable[[np.ndarray, int, Tensor], Tensor]


def rule_masker(programs: Programs, device: torch.device) -> Masker:
    """A function of (jobs, number of users, live mask) that gives each user's mask of live rows that pass."""
    return CudaRules(programs, device) if device.type == "cuda" else CpuRules(programs)
