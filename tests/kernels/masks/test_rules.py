import numpy as np
import pytest

from kernels.masks.programs import ATOM_SHIFT, FLIP, LANES, NEGATE, POP, POSTINGS, PUSH, Programs
from kernels.masks.rules import rule_masker
from tests.index.rules.cases import packed, unpacked

ATOMS, RANGES, POSTING_COUNT = 9_001, 3_003, 2_000


def random_programs(random, rows):
    groups = np.cumsum([0, 9, 5, 4, 1])
    steps = random.integers(0, ATOMS, (groups[-1], LANES)) << ATOM_SHIFT
    steps |= random.choice([0, NEGATE, FLIP, NEGATE | FLIP], steps.shape)
    for line, flags in {1: PUSH, 3: PUSH, 5: POP | PUSH, 6: POP, 8: POP, 10: PUSH, 13: POP}.items():
        steps[line, ::2] |= flags
    words, bits = random.integers(1, ATOMS // 32, POSTING_COUNT), 1 << random.integers(0, 32, (3, POSTING_COUNT))
    postings = np.stack([words, np.bitwise_or.reduce(bits)], axis=1).astype(np.uint32)
    ranges = random.integers(0, 50, (RANGES, 2), np.int32)
    rule_of_row = random.integers(0, 4 * LANES, -(-rows // 32) * 32, np.uint32)
    return Programs(ATOMS, postings, ranges, steps.astype(np.uint32), groups, rule_of_row)


def reference(programs, jobs, users):
    marks = np.zeros((ATOMS, users), bool)
    for user, begin, end, rank in jobs:
        if rank == POSTINGS:
            words, bits = programs.postings[begin:end].T
            postings, places = np.nonzero(bits[:, None] >> np.arange(32) & 1)
            marks[32 * words[postings] + places, user] = True
        else:
            low, high = programs.ranges[begin:end].T
            marks[begin:end, user] |= (low <= rank) & (rank <= high)
    answers = []
    for group in np.split(programs.steps, programs.groups[1:-1]):
        for program in group.T.tolist():
            value, stack = True, []
            for step in program:
                if step & POP:
                    value = value & stack.pop()
                if step & PUSH:
                    stack.append(value)
                    value = True
                value = (value & (marks[step >> ATOM_SHIFT] ^ bool(step & NEGATE))) ^ bool(step & FLIP)
            answers.append(value)
    return np.array(answers).T[:, programs.rule_of_row]


@pytest.mark.parametrize("users", [1, 2, 32, 33])
@pytest.mark.parametrize("rows", [1, 4_097, 33_001])
def test_programs_run_as_they_are_described(device, rows, users):
    random = np.random.default_rng([rows, users])
    programs, alive = random_programs(random, rows), random.random(rows) < 0.9
    jobs = np.array(
        [
            (user, *np.sort(random.integers(1, size, 2)), rank)
            for user in range(users)
            for size, rank in ((POSTING_COUNT, POSTINGS), (RANGES, random.integers(50)), (40, random.integers(50)))
        ]
    )
    masker = rule_masker(programs, device)
    for some in (jobs, jobs[:0]):
        masks = unpacked(masker(some, users, packed(alive, device)), rows)
        assert np.array_equal(masks, reference(programs, some, users)[:, :rows] & alive)
