"""Turning users into the jobs that mark their atoms. This is all the Python that a request spends on its values."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from index.names import Names
from index.rules.atoms import Lookup
from index.rules.language import is_unicode, texts_of
from index.rules.leaves import term_prefix
from index.rules.quantities import FLOAT_EXACT, Quantity, as_quantity, sort_key
from kernels.masks.programs import POSTINGS

# Users repeat their countries and devices, and asking `Names` takes as long as all the rest together.
_REMEMBERED_TERMS = 1 << 15
_REMEMBERED_LENGTH = 128


class JobMaker:
    def __init__(self, lookup: Lookup) -> None:
        self._tests = {field.name: (term_prefix(field.name), *field[1:]) for field in lookup.fields}
        self._terms, self._term_offsets = Names(lookup.terms), lookup.term_offsets
        self._bounds, self._floats = lookup.bounds, np.ascontiguousarray(lookup.bounds.real).data
        self._remembered: dict[str, tuple[int, int]] = {}

    def __call__(self, users: Sequence[Mapping[str, Any]]) -> np.ndarray:
        jobs: list[int] = []
        terms: list[tuple[int, str]] = []
        for number, user in enumerate(users):
            for field, value in user.items():
                if field not in self._tests or not (texts := texts_of(value)):
                    continue
                prefix, listed, required, first_range, end_range = self._tests[field]
                if required:
                    terms.append((number, prefix))
                if listed:
                    for text in set(texts):
                        terms.append((number, prefix + text))
                if first_range < end_range:
                    plain = type(value) in (int, float) and abs(value) < FLOAT_EXACT
                    for rank in (self._rank(value),) if plain else self._ranks(texts):
                        jobs += number, first_range, end_range, rank
        self._add_postings(terms, jobs)
        return np.array(jobs, np.int64).reshape(-1, 4)

    def _ranks(self, texts: list[str]) -> set[int]:
        return {self._rank(quantity) for quantity in map(as_quantity, texts) if quantity is not None}

    def _rank(self, quantity: Quantity) -> int:
        if abs(quantity) < FLOAT_EXACT:
            return bisect_left(self._floats, quantity) + bisect_right(self._floats, quantity)
        key = sort_key(quantity)
        return int(self._bounds.searchsorted(key, "left") + self._bounds.searchsorted(key, "right"))

    def _add_postings(self, terms: list[tuple[int, str]], jobs: list[int]) -> None:
        spans = [self._remembered.get(term) for _, term in terms]
        if None in spans:
            found = self._find({term for (_, term), span in zip(terms, spans, strict=True) if span is None})
            spans = [span or found.get(term) for (_, term), span in zip(terms, spans, strict=True)]
        for (user, _), span in zip(terms, spans, strict=True):
            if span and span[0] < span[1]:
                jobs += user, *span, POSTINGS

    def _find(self, wanted: set[str]) -> dict[str, tuple[int, int]]:
        terms, offset = list(filter(is_unicode, wanted)), self._term_offsets.item
        spans = ((0, 0) if at < 0 else (offset(at), offset(at + 1)) for at in self._terms.find(terms).tolist())
        found = dict(zip(terms, spans, strict=True))
        self._remembered.update({term: span for term, span in found.items() if len(term) <= _REMEMBERED_LENGTH})
        if len(self._remembered) > _REMEMBERED_TERMS:
            self._remembered = {}
        return found
