"""The three passes of `programs` in Numba. Indices are unsigned, which spares the test for negative ones."""

import numba
import numpy as np
import torch
from torch import Tensor

from kernels.masks.programs import ATOM_SHIFT, FLIP, LANES, NEGATE, POP, POSTINGS, PUSH, STACK, Programs

u32 = np.uint32


class CpuRules:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def __call__(self, jobs: np.ndarray, users: int, live: Tensor) -> Tensor:
        atoms, postings, ranges, steps, groups, rule_of_row = self._programs
        marks = np.zeros((users, -(-atoms // 32)), u32)
        _mark_atoms(jobs, postings, ranges, marks)
        live_words = live.numpy().view(u32)[0]
        masks = np.empty((users, len(live_words)), u32)
        for first in range(0, users, 32):
            if users - first == 1:
                _mask_one(_run_one(marks[first], steps, groups), rule_of_row, live_words, masks[first])
            else:
                answers = _run_many(_by_atom(marks[first : first + 32]), steps, groups)
                _mask_many(answers, rule_of_row, live_words, masks[first : first + 32])
        return torch.from_numpy(masks.view(np.int32))


@numba.njit(cache=True, nogil=True)
def _mark_atoms(jobs: np.ndarray, postings: np.ndarray, ranges: np.ndarray, marks: np.ndarray) -> None:
    for job in range(len(jobs)):
        words, begin, end, rank = marks[jobs[job, 0]], jobs[job, 1], jobs[job, 2], jobs[job, 3]
        if rank == POSTINGS:
            for posting in range(begin, end):
                words[postings[posting, 0]] |= postings[posting, 1]
            continue
        for word in range(begin >> 5, (end + 31) >> 5):
            bits = 0
            for atom in range(max(begin, 32 * word), min(end, 32 * word + 32)):
                bits |= ((ranges[u32(atom), 0] <= rank) & (rank <= ranges[u32(atom), 1])) << (atom & 31)
            words[word] |= bits


@numba.njit(cache=True, nogil=True)
def _run_one(marks: np.ndarray, steps: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For one user, the value is bit 0 of a word and the stack lies above it, so that no step branches."""
    answers = np.empty((len(groups) - 1, LANES), np.uint8)
    states, fetched = np.empty(LANES, u32), np.empty(LANES, u32)
    for group in range(len(groups) - 1):
        states[:] = 1
        for line in range(groups[group], groups[group + 1]):
            for lane in range(LANES):
                fetched[lane] = marks[u32(steps[line, lane] >> (ATOM_SHIFT + 5))]
            for lane in range(LANES):
                step, state = steps[line, lane], states[lane]
                state = u32((state >> 1) & (state | ~1)) if step & POP else state
                state = u32(state << 1 | 1) if step & PUSH else state
                met = u32(fetched[lane] >> u32((step >> ATOM_SHIFT) & 31)) ^ (step & NEGATE)
                states[lane] = (state & (met | ~1)) ^ ((step & FLIP) >> 1)
        for lane in range(LANES):
            answers[group, lane] = states[lane] & 1
    return answers.reshape(-1)


@numba.njit(cache=True, nogil=True)
def _mask_one(answers: np.ndarray, rule_of_row: np.ndarray, live: np.ndarray, mask: np.ndarray) -> None:
    rules = rule_of_row.reshape(-1, 32)
    for word in range(len(live)):
        bits = 0
        for bit in range(32):
            bits |= np.int64(answers[rules[word, bit]]) << bit
        mask[word] = bits & live[word]


@numba.njit(cache=True, nogil=True, inline="always")
def _transpose(square: np.ndarray) -> None:
    """Of 32 x 32 bits, in place: swap the off-diagonal halves, then quarters, and so on."""
    for width, keep in ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        for start in range(0, 32, 2 * width):
            for upper in range(start, start + width):
                moved = ((square[u32(upper)] >> width) ^ square[u32(upper + width)]) & keep
                square[u32(upper + width)] ^= moved
                square[u32(upper)] ^= moved << width


@numba.njit(cache=True, nogil=True)
def _by_atom(marks: np.ndarray) -> np.ndarray:
    """A word for each atom, with a bit for each of up to 32 users."""
    words = np.zeros((marks.shape[1], 32), u32)
    for word in range(len(words)):
        for user in range(len(marks)):
            words[word, user] = marks[user, word]
        _transpose(words[word])
    return words.reshape(-1)


@numba.njit(cache=True, nogil=True)
def _run_many(marks: np.ndarray, steps: np.ndarray, groups: np.ndarray) -> np.ndarray:
    answers = np.full((len(groups) - 1, LANES), 0xFFFFFFFF, u32)
    stacks, depths = np.empty((STACK, LANES), u32), np.zeros(LANES, np.int64)
    for group in range(len(groups) - 1):
        for line in range(groups[group], groups[group + 1]):
            for lane in range(LANES):
                step, value = steps[line, lane], answers[group, lane]
                if step & (POP | PUSH):
                    if step & POP:
                        depths[lane] -= 1
                        value &= stacks[depths[lane], lane]
                    if step & PUSH:
                        stacks[depths[lane], lane] = value
                        depths[lane] += 1
                        value = u32(0xFFFFFFFF)
                met = marks[u32(step >> ATOM_SHIFT)] ^ -(step & NEGATE)
                answers[group, lane] = (value & met) ^ -((step & FLIP) >> 1)
    return answers.reshape(-1)


@numba.njit(cache=True, nogil=True)
def _mask_many(answers: np.ndarray, rule_of_row: np.ndarray, live: np.ndarray, masks: np.ndarray) -> None:
    rules, square = rule_of_row.reshape(-1, 32), np.empty(32, u32)
    for word in range(len(live)):
        for bit in range(32):
            square[bit] = answers[rules[word, bit]]
        _transpose(square)
        for user in range(len(masks)):
            masks[user, word] = square[user] & live[word]
