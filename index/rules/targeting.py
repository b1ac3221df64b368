"""The ads' targeting rules, compiled, and tested against users on a device."""

import contextlib
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from index.rules.atoms import FieldTests, Lookup
from index.rules.compiler import compile_rules
from index.rules.jobs import JobMaker
from index.rules.records import RecordFile, write_records
from kernels.masks.programs import LANES, Programs
from kernels.masks.rules import rule_masker
from towers.storage import read_document, write_document
from towers.users import Profiles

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


class CompiledRules(NamedTuple):
    programs: Programs
    lookup: Lookup
    has_rules: bool


def compile_targeting(rules: pa.Array | pa.ChunkedArray) -> CompiledRules:
    """`rules` holds the JSON text of rules that `check_rule` accepted, and null where a row has none."""
    has_rules = rules.null_count < len(rules)
    return CompiledRules(*compile_rules(rules if has_rules else pa.nulls(1)), has_rules)


class Targeting:
    """One rule a row. It is immutable, and `mask` may be called from several threads."""

    def __init__(self, programs: Programs, lookup: Lookup, has_rules: bool, device: torch.device) -> None:
        self.fields = frozenset(field.name for field in lookup.fields)
        self._programs, self._lookup = programs, lookup
        self._masker = rule_masker(programs, device) if has_rules else None
        self._jobs = JobMaker(lookup) if has_rules else None

    @classmethod
    def compile(cls, rules: pa.Array | pa.ChunkedArray, device: torch.device) -> Self:
        return cls(*compile_targeting(rules), device)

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
        with contextlib.closing(RecordFile(folder / "targeting.arrow", _ARRAYS)) as file:
            arrays = file.read(0)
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

    def mask(self, users: Profiles, live: Tensor) -> Tensor:
        """For each user, the rows of `live` [1, words] whose rule they meet. With no rules, it is `live` itself."""
        if self._masker is None or self._jobs is None:
            return live
        shape = (1, len(self._programs.rule_of_row) // 32)
        if live.shape != shape or live.dtype != torch.int32:
            raise ValueError(f"the live mask must be int32 {shape}, not {live.dtype} {tuple(live.shape)}")
        return self._masker(self._jobs(users), users.users, live.contiguous())
