"""The compiled form of one rule a row. `rules.cu` repeats the constants.

An *atom* is a test of one field, which rules may share. A mask is made in three passes: mark the atoms that a user
meets, run each rule's program over those marks, and give each row its rule's answer.

A program works on one truth value, which starts true. A step is `atom << ATOM_SHIFT | flags`, and does in turn:

1. POP: AND the value with the top of the stack, and drop that.
2. PUSH: put the value on the stack, and start again from true.
3. AND the value with the atom, or with its opposite if NEGATE.
4. FLIP: invert the value.

The first pass is given as *jobs*, int64 rows of (user, begin, end, rank). With the rank `POSTINGS`, a job marks the
atoms of `postings[begin:end]`. With any other, it marks those of the atoms `begin:end` whose range holds that rank.
"""

from typing import NamedTuple

import numpy as np

NEGATE, FLIP, PUSH, POP = 1, 2, 4, 8
ATOM_SHIFT = 4
MAX_ATOMS = 1 << (32 - ATOM_SHIFT)
NEVER = 0  # the atom that nothing marks
IDLE = NEVER << ATOM_SHIFT | NEGATE  # a step that changes nothing
STACK = 16  # a program that needs this depth has over 65,000 tests
LANES = 128  # rules that run side by side: a warp reads one step of them all with one 16-byte load a thread
POSTINGS = -1


class Programs(NamedTuple):
    """Rules are sorted by length and cut into groups of `LANES`, so that a group needs next to no padding."""

    atoms: int
    postings: np.ndarray  # uint32 [p, 2]: the number of a word of 32 atoms, and bits to set in it
    ranges: np.ndarray  # int32 [r, 2]: the lowest and highest rank of the first r atoms
    steps: np.ndarray  # uint32 [s, LANES]
    groups: np.ndarray  # int64 [g + 1]: group i runs steps[groups[i] : groups[i + 1]]
    rule_of_row: np.ndarray  # uint32 [32 * words]; past the last row it is 0, and the live mask hides it
