"""Launching the passes of `rules.cu`."""

import numpy as np
import torch
from torch import Tensor

from kernels.masks.launch import BLOCK, WORDS_A_WARP, grid, kernel, on_device
from kernels.masks.programs import LANES, Programs
from kernels.transfer import to_device

_FEW_JOBS = 32  # as in rules.cu. On an H100 machine a copy costs the host 20 µs, as much as a launch
_BY_VALUE = np.dtype([("jobs", np.int64, (_FEW_JOBS, 4))])  # CuPy passes an array of one record as a struct
_FEW_ROWS = 32_768
_FEW_LINES = 2_048
_FEW_SHARED_BYTES = 48 * 1024
_MARKING_BLOCKS = 8_192
_KERNELS = ("mark_atoms", "run_one", "mask_one", "by_atom", "run_many", "mask_many", "mask_few")


class CudaRules:
    def __init__(self, programs: Programs, device: torch.device) -> None:
        self._device = device
        self._kernels = {name: kernel("rules.cu", name, device) for name in _KERNELS}
        self._postings, self._ranges, steps, groups, self._rule_of_row = (on_device(a, device) for a in programs[1:])
        self._mark_words, self._groups = -(-programs.atoms // 32), len(groups) - 1
        self._program = (steps, groups, np.int32(self._groups))
        self._shared_bytes = 4 * self._mark_words + LANES * self._groups
        self._few = (
            len(self._rule_of_row) <= _FEW_ROWS and len(steps) <= _FEW_LINES and self._shared_bytes <= _FEW_SHARED_BYTES
        )

    def __call__(self, jobs: np.ndarray, users: int, live: Tensor) -> Tensor:
        sent = self._send(jobs)
        atoms, mark_words = (self._postings, self._ranges), np.int32(self._mark_words)
        rows = (self._rule_of_row, live, np.int32(live.shape[1]))
        masks = self._words(users, live.shape[1])
        if self._few:
            arguments = (*sent, np.int32(len(jobs)), *atoms, mark_words, *self._program, *rows, masks)
            self._kernels["mask_few"]((users,), (1024,), *arguments, shared_bytes=self._shared_bytes)
            return masks
        marks = torch.zeros(users, self._mark_words, dtype=torch.int32, device=self._device)
        blocks_a_job = min(grid(self._mark_words, 4)[0], _MARKING_BLOCKS // (len(jobs) + 1) + 1)
        self._kernels["mark_atoms"]((len(jobs), blocks_a_job), BLOCK, *sent, *atoms, marks, mark_words)
        if users == 1:
            self._one(marks, rows, masks)
        else:
            for first in range(0, users, 32):
                self._many(marks[first : first + 32], rows, masks[first : first + 32])
        return masks

    def _send(self, jobs: np.ndarray) -> tuple[Tensor | None, np.ndarray]:
        few = np.zeros((_FEW_JOBS, 4), np.int64)
        if len(jobs) <= _FEW_JOBS:
            few[: len(jobs)] = jobs
            return None, np.frombuffer(few, _BY_VALUE)
        return to_device(jobs, self._device), np.frombuffer(few, _BY_VALUE)

    def _one(self, marks: Tensor, rows: tuple[object, ...], mask: Tensor) -> None:
        answers = self._words(self._groups, LANES // 4)
        self._kernels["run_one"](grid(self._groups, 1), BLOCK, marks, *self._program, answers)
        self._kernels["mask_one"](grid(mask.shape[1], WORDS_A_WARP), BLOCK, answers, *rows, mask)

    def _many(self, marks: Tensor, rows: tuple[object, ...], masks: Tensor) -> None:
        users, mark_words = np.int32(len(marks)), np.int32(self._mark_words)
        by_atom, answers = self._words(self._mark_words, 32), self._words(self._groups, LANES)
        self._kernels["by_atom"](grid(self._mark_words, WORDS_A_WARP), BLOCK, marks, users, mark_words, by_atom)
        self._kernels["run_many"](grid(self._groups * LANES, 32), BLOCK, by_atom, *self._program, answers)
        self._kernels["mask_many"](grid(masks.shape[1], WORDS_A_WARP), BLOCK, answers, *rows, users, masks)

    def _words(self, lines: int, width: int) -> Tensor:
        return torch.empty(lines, width, dtype=torch.int32, device=self._device)
