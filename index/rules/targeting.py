"""The ads' targeting rules, compiled, and tested against users on a device."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from index.names import Names
from index.rules.atoms import FieldTests, Lookup, term_prefix
from index.rules.compiler import compile_rules
from index.rules.language import is_unicode, texts_of
from index.rules.quantities import as_quantity, sort_key
from index.rules.records import RecordFile, write_records
from kernels.masks import Programs, rule_masker
from kernels.masks.programs import LANES, POSTINGS
from towers.storage import read_document, write_document

_KIND, _VERSION = "targeting", 1
_ARRAYS = {
    "postings": pa.uint32(),
    "ranges": pa.int32(),
    "steps": pa.uint32(),
    "groups": pa.int64(),
    "rule_of_row": pa.uint32(),
    "terms": pa.large_string(),
    "term_offsets": pa.int64(),
    "bounds": pa.float64(),
}


class Targeting:
    """One rule a row. It is immutable, and `mask` may be called from several threads."""

    def __init__(self, programs: Programs, lookup: Lookup, has_rules: bool, device: torch.device) -> None:
        self.fields = frozenset(field.name for field in lookup.fields)
        self._programs, self._lookup = programs, lookup
        self._masker = rule_masker(programs, device) if has_rules else None
        self._tests = {field.name: (term_prefix(field.name), *field[1:]) for field in lookup.fields}
        self._terms = Names(lookup.terms)
        # Each bound, then the least key above it: the number of these up to a key is that key's rank.
        self._edges = np.repeat(lookup.bounds, 2)
        self._edges.imag[1::2] += 0.5

    @classmethod
    def compile(cls, rules: pa.Array | pa.ChunkedArray, device: torch.device) -> Self:
        """`rules` holds the JSON text of rules that `check_rule` accepted, and null where a row has none."""
        has_rules = rules.null_count < len(rules)
        return cls(*compile_rules(rules if has_rules else pa.nulls(1)), has_rules, device)

    def save(self, folder: Path) -> None:
        programs, lookup = self._programs, self._lookup
        fields = [field._asdict() for field in lookup.fields]
        body = {"has_rules": self._masker is not None, "atoms": programs.atoms, "fields": fields}
        write_document(folder / "targeting.json", _KIND, _VERSION, body)
        arrays = programs._asdict() | lookup._asdict() | {"bounds": lookup.bounds.view(np.float64)}
        write_records(folder / "targeting.arrow", _ARRAYS, [arrays])

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        document = read_document(folder / "targeting.json", _KIND, _VERSION)
        arrays = RecordFile(folder / "targeting.arrow", _ARRAYS).read(0)
        programs = Programs(
            atoms=document["atoms"],
            postings=arrays["postings"].reshape(-1, 2),
            ranges=arrays["ranges"].reshape(-1, 2),
            steps=arrays["steps"].reshape(-1, LANES),
            groups=arrays["groups"],
            rule_of_row=arrays["rule_of_row"],
        )
        fields = [FieldTests(**field) for field in document["fields"]]
        lookup = Lookup(fields, arrays["terms"], arrays["term_offsets"], arrays["bounds"].view(np.complex128))
        return cls(programs, lookup, document["has_rules"], device)

    def mask(self, users: Sequence[Mapping[str, Any]], live: Tensor) -> Tensor:
        """For each user, the rows of `live` [1, words] whose rule they meet. With no rules, it is `live` itself."""
        if self._masker is None:
            return live
        shape = (1, len(self._programs.rule_of_row) // 32)
        if live.shape != shape or live.dtype != torch.int32:
            raise ValueError(f"the live mask must be int32 {shape}, not {live.dtype} {tuple(live.shape)}")
        return self._masker(self._jobs(users), len(users), live.contiguous())

    def _jobs(self, users: Sequence[Mapping[str, Any]]) -> np.ndarray:
        terms, askers, keys, spans = [], [], [], []
        for number, user in enumerate(users):
            for field, value in user.items():
                if field not in self._tests or not (texts := set(texts_of(value))):
                    continue
                prefix, listed, required, first_range, end_range = self._tests[field]
                if required:
                    terms.append(prefix)
                    askers.append(number)
                for text in texts:
                    if listed and is_unicode(text):
                        terms.append(prefix + text)
                        askers.append(number)
                    if first_range < end_range and (quantity := as_quantity(text)) is not None:
                        keys.append(sort_key(quantity))
                        spans.append((number, first_range, end_range))
        offset = self._lookup.term_offsets.item
        found = zip(askers, self._terms.find(terms).tolist(), strict=True)
        jobs = {(user, offset(term), offset(term + 1), POSTINGS) for user, term in found if term >= 0}
        if keys:
            ranks = self._edges.searchsorted(keys, side="right").tolist()
            jobs.update((*span, rank) for span, rank in zip(spans, ranks, strict=True))
        return np.array(list(jobs), np.int64).reshape(-1, 4)
