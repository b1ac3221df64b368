"""Turning a rule's shape, its groups without its tests, into the steps of `kernels.masks.programs`."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernels.masks.programs import ATOM_SHIFT, FLIP, NEGATE, POP, PUSH

_NO_LEAF = NEGATE  # stands for leaf number 0, which is false


class _Conjunction(NamedTuple):
    """The AND of leaves and of the opposites of other conjunctions. De Morgan's laws bring every rule to this."""

    leaves: list[int]  # a leaf's number << ATOM_SHIFT, with NEGATE for its opposite
    opposed: list["_Conjunction"]


def steps_of(shape: str) -> tuple[int, ...]:
    """The program, with leaves in place of atoms. They are numbered from 1 in the order of the text."""
    return _common_steps_of(shape) if len(shape) < 200 else _steps_of(shape)


def _steps_of(shape: str) -> tuple[int, ...]:
    return tuple(_steps(_conjunction(json.loads(shape), False, itertools.count(1)))[0])


_common_steps_of = functools.lru_cache(4096)(_steps_of)


def _conjunction(shape: Any, negated: bool, numbers: Iterator[int]) -> _Conjunction:
    if not isinstance(shape, dict):
        return _Conjunction([next(numbers) << ATOM_SHIFT | (NEGATE if negated else 0)], [])
    ((key, members),) = shape.items()
    if key == "not":
        return _conjunction(members, not negated, numbers)
    if len(members) == 1:
        return _conjunction(members[0], negated, numbers)
    whole = _Conjunction([], [])
    for member in members:
        leaves, opposed = _conjunction(member, key == "any", numbers)
        whole.leaves.extend(leaves)
        whole.opposed.extend(opposed)
    return whole if (key == "any") == negated else _Conjunction([], [whole])


def _steps(conjunction: _Conjunction) -> tuple[list[int], int]:
    """The steps, and the stack that they need. The deepest part runs first, so the need grows as log2 of the size."""
    steps: list[int] = []
    need = pop = 0
    for part, part_need in sorted(map(_steps, conjunction.opposed), key=lambda found: -found[1]):
        part[-1] ^= FLIP
        if steps:
            part[0] |= pop | PUSH
            pop = POP
        need = max(need, part_need + bool(steps))
        steps += part
    for leaf in conjunction.leaves or ([_NO_LEAF] if pop else []):
        steps.append(leaf | pop)
        pop = 0
    return steps, need
