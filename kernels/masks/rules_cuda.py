"""Launching the passes of `rules.cu`."""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kernels.cuda import kernel
from kernels.masks.launch import BLOCK, WORDS_A_WARP, grid
from kernels.masks.programs import LANES, Programs
from kernels.scratch import scratch
from kernels.transfer import to_kernel, upload

_SOURCE = Path(__file__).with_name("rules.cu")
_FEW_ROWS = 32_768
_FEW_LINES = 2_048
_FEW_SHARED_BYTES = 48 * 1024
_MARKING_BLOCKS = 8_192
_KERNELS = ("clear_marks", "mark_atoms", "run_one", "mask_one", "by_atom", "run_many", "mask_many", "mask_few")


class CudaRules:
    def __init__(self, programs: Programs, device: torch.device) -> None:
        self._device = device
        self._kernels = {name: kernel(_SOURCE, name, device) for name in _KERNELS}
        self._postings, self._ranges, steps, groups, self._rule_of_row = (upload(a, device) for a in programs[1:])
        self._mark_words, self._groups = -(-programs.atoms // 32), len(groups) - 1
        self._program = (steps, groups, self._groups)
        self._shared_bytes = 4 * self._mark_words + LANES * self._groups
        self._few = (
            len(self._rule_of_row) <= _FEW_ROWS and len(steps) <= _FEW_LINES and self._shared_bytes <= _FEW_SHARED_BYTES
        )

    def __call__(self, jobs: np.ndarray, users: int, live: Tensor) -> Tensor:
        sent, atoms = to_kernel(jobs, self._device), (self._postings, self._ranges)
        words, mark_words, run = live.shape[1], self._mark_words, self._kernels
        rows = (self._rule_of_row, live, words)
        masks = scratch((users, words), torch.int32, self._device)
        if self._few:
            arguments = (*sent, len(jobs), *atoms, mark_words, *self._program, *rows, masks)
            run["mask_few"]((users,), (1024,), *arguments, shared_bytes=self._shared_bytes)
            return masks

        # One allocation holds the rules' answers, the marks by atom, and the marks by user.
        sizes = (LANES // 4 * self._groups, 0) if users == 1 else (LANES * self._groups, 32 * mark_words)
        memory = scratch((sum(sizes) + users * mark_words,), torch.int32, self._device)
        answers, by_atom, marks = itertools.accumulate((4 * size for size in sizes), initial=memory.data_ptr())
        run["clear_marks"](grid(users * mark_words, 32 * WORDS_A_WARP), BLOCK, marks, users * mark_words)
        blocks_a_job = min(grid(mark_words, 4)[0], _MARKING_BLOCKS // (len(jobs) + 1) + 1)
        run["mark_atoms"]((len(jobs), blocks_a_job), BLOCK, *sent, *atoms, marks, mark_words)
        if users == 1:
            run["run_one"](grid(self._groups, 1), BLOCK, marks, *self._program, answers)
            run["mask_one"](grid(words, WORDS_A_WARP), BLOCK, answers, *rows, masks)
            return masks
        for first in range(0, users, 32):
            some, own = min(32, users - first), marks + 4 * first * mark_words
            run["by_atom"](grid(mark_words, WORDS_A_WARP), BLOCK, own, some, mark_words, by_atom)
            run["run_many"](grid(self._groups * LANES, 32), BLOCK, by_atom, *self._program, answers)
            run["mask_many"](
                grid(words, WORDS_A_WARP), BLOCK, answers, *rows, some, masks.data_ptr() + 4 * first * words
            )
        return masks
