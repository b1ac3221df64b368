"""Turning users into the jobs that mark their atoms. This is all the Python that a request spends on its values."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from index.rules.atoms import Lookup
from index.rules.language import is_unicode, texts_of
from index.rules.leaves import term_prefix
from index.rules.quantities import FLOAT_EXACT, Quantity, as_quantity, sort_key
from kernels.masks.programs import POSTINGS
from towers.names import Names

# Users repeat their countries and ages, so each value's jobs are kept.
_REMEMBERED_VALUES = 1 << 15
_REMEMBERED_LENGTH = 128
Job = tuple[int, int, int]  # less the user


class JobMaker:
    def __init__(self, lookup: Lookup) -> None:
        self._tests = {field.name: (term_prefix(field.name), *field[1:]) for field in lookup.fields}
        self._terms, self._term_offsets = Names(lookup.terms), lookup.term_offsets
        self._bounds, self._floats = lookup.bounds, np.ascontiguousarray(lookup.bounds.real).data
        self._remembered: dict[tuple[str, str | int], list[Job]] = {}

    def __call__(self, users: Sequence[Mapping[str, Any]]) -> np.ndarray:
        jobs: list[int] = []
        for number, user in enumerate(users):
            for field in filter(self._tests.__contains__, user):
                value = user[field]
                own = self._remembered.get((field, value)) if type(value) in (str, int) else None  # True equals 1
                for job in self._jobs_of(field, value) if own is None else own:
                    jobs.append(number)
                    jobs += job
        return np.array(jobs, np.int64).reshape(-1, 4)

    def _jobs_of(self, field: str, value: Any) -> list[Job]:
        if not (texts := texts_of(value)):
            return []
        prefix, listed, required, first_range, end_range = self._tests[field]
        terms = [prefix] * required + [prefix + text for text in set(texts) if listed and is_unicode(text)]
        offset, found = self._term_offsets.item, self._terms.find(terms).tolist()
        jobs = [(offset(at), offset(at + 1), POSTINGS) for at in found if at >= 0]
        if first_range < end_range:
            plain = type(value) in (int, float) and abs(value) < FLOAT_EXACT
            jobs += [(first_range, end_range, rank) for rank in ((self._rank(value),) if plain else self._ranks(texts))]
        if type(value) in (str, int) and len(texts[0]) <= _REMEMBERED_LENGTH:
            if len(self._remembered) >= _REMEMBERED_VALUES:
                self._remembered = {}
            self._remembered[field, value] = jobs
        return jobs

    def _ranks(self, texts: list[str]) -> list[int]:
        """In order, which lets a CPU test many of them in one pass."""
        return sorted({self._rank(quantity) for quantity in map(as_quantity, texts) if quantity is not None})

    def _rank(self, quantity: Quantity) -> int:
        if abs(quantity) < FLOAT_EXACT:
            return bisect_left(self._floats, quantity) + bisect_right(self._floats, quantity)
        key = sort_key(quantity)
        return int(self._bounds.searchsorted(key, "left") + self._bounds.searchsorted(key, "right"))
