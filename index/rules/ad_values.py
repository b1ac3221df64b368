"""The ads' raw values, tested by a request's filter on a device."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from index.rules.bid_tests import BID, BidTests
from index.rules.filters import AnyOf, merged
from index.rules.language import Rule, bounds_of, texts_of
from index.rules.pieces import join_numbered, number_distinct
from index.rules.quantities import sort_key, sort_keys
from index.rules.rare_values import RARE, RareValues
from index.rules.records import RecordFile, write_records
from kernels.masks import CodeColumn, full_mask
from towers.columns import text_column
from towers.names import Names
from towers.storage import read_document, write_document
from towers.tables.arrays import is_list, list_lengths, plain

_KIND, _VERSION = "table of ad values", 1
_ARRAYS = {
    "texts": pa.large_string(),  # the distinct values: numbers first and in order, so that a range is a run of codes
    "keys": pa.float64(),  # the `sort_key` of each of those numbers
    "codes": pa.int32(),
    "rows": pa.int32(),  # the row of each code; null if there is one code a row, with -1 for missing
}

Record = Mapping[str, Any]
Chunks = list[tuple[int | np.ndarray, pa.ChunkedArray]]  # each with its first row, or the row of each cell


class AdValues:
    """A field is encoded or read, and moved to the device, when it is first filtered on. Safe across threads."""

    def __init__(
        self, size: int, readers: Mapping[str, Callable[[], Record]], rare: RareValues, device: torch.device
    ) -> None:
        self.fields = frozenset((*readers, *rare.names, BID))
        self._size, self._readers, self._rare, self._device = size, readers, rare, device
        self._columns: dict[str, _Column] = {}
        self._lock = threading.Lock()

    @classmethod
    def build(cls, tables: Iterable[pa.Table], device: torch.device) -> Self:
        """`tables` are consecutive chunks of the rows, which may differ in their columns and types."""
        size = 0
        chunks: dict[str, list[Any]] = {}
        for table in tables:
            for name, column in zip(table.column_names, table.columns, strict=True):
                if name != BID:
                    chunks.setdefault(name, []).append((size, column))
            size += len(table)
        rare = RareValues.build(chunks.pop(RARE, ()))
        readers = {name: functools.partial(_encode, parts + rare.of(name), size) for name, parts in chunks.items()}
        return cls(size, readers, rare, device)

    def save(self, folder: Path) -> None:
        write_document(folder / "values.json", _KIND, _VERSION, {"size": self._size, "fields": list(self._readers)})
        with self._lock:
            write_records(folder / "values.arrow", _ARRAYS, (read() for read in self._readers.values()))
        self._rare.save(folder)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        document = read_document(folder / "values.json", _KIND, _VERSION)
        file = RecordFile(folder / "values.arrow", _ARRAYS)
        readers = {name: functools.partial(file.read, number) for number, name in enumerate(document["fields"])}
        return cls(document["size"], readers, RareValues.load(folder), device)

    def mask(self, rule: Rule, bids: Callable[[], Tensor]) -> Tensor:
        """A new mask [1, words] of the rows that meet a checked rule. `bids` is called only if the rule tests one."""
        whole = merged(rule)
        tests_bids = any(field == BID for field, _ in whole.passes())
        return self._mask(whole, BidTests(whole, bids()) if tests_bids else None)

    def _mask(self, clause: AnyOf, bids: BidTests | None) -> Tensor:
        masks = itertools.chain(
            (self._pass(field, tests, bids) for field, tests in clause.tests.items()),
            (self._mask(member, bids) for member in clause.members),
        )
        mask = functools.reduce(Tensor.bitwise_or_, masks) if clause.tests or clause.members else self._nothing()
        return self._invert(mask) if clause.negated else mask

    def _pass(self, field: str, tests: Sequence[Rule], bids: BidTests | None) -> Tensor:
        if bids and field == BID:
            return bids.test(tests)
        if field not in self.fields:
            return self._nothing()
        if field not in self._columns:
            with self._lock:
                if field not in self._columns:
                    read = self._readers.get(field) or functools.partial(_encode, [*self._rare.of(field)], self._size)
                    self._columns[field] = _Column(read(), self._size, self._device)
        return self._columns[field].test(tests)

    def _nothing(self) -> Tensor:
        return torch.zeros((1, -(-self._size // 32)), dtype=torch.int32, device=self._device)

    def _invert(self, mask: Tensor) -> Tensor:
        return mask.bitwise_xor_(full_mask(self._size, self._device))


class _Column:
    def __init__(self, record: Record, size: int, device: torch.device) -> None:
        self._texts = Names(record["texts"])
        self._keys = record["keys"].view(np.complex128)
        self._codes = CodeColumn.from_arrays(size, record["codes"], record["rows"], device)

    def test(self, tests: Sequence[Rule]) -> Tensor:
        """The rows that meet any of these, in one pass."""
        runs = [self._run(test) for test in tests if "in" not in test]
        if len(runs) == len(tests) == 1:
            return self._codes.between(*runs[0])
        codes = self._texts.find([text for test in tests for text in texts_of(test.get("in"))])
        if not runs:
            return self._codes.among(codes[codes >= 0])
        wanted, reached = np.zeros(len(self._texts) + 1, bool), 0  # with one to spare, so that it is never empty
        wanted[codes[codes >= 0]] = True
        for low, end in sorted(runs):
            wanted[max(low, reached) : end] = True
            reached = max(reached, end)
        return self._codes.flagged(wanted)

    def _run(self, test: Rule) -> tuple[int, int]:
        """The first code that a range or `exists` holds, and the end of those codes."""
        if "exists" in test:
            return 0, len(self._texts)
        low, end = 0, len(self._keys)
        for key, bound in bounds_of(test).items():
            edge = int(self._keys.searchsorted(sort_key(bound), side="right" if key in ("gt", "lte") else "left"))
            low, end = (max(low, edge), end) if key in ("gt", "gte") else (low, min(end, edge))
        return low, end


def _encode(chunks: Chunks, size: int) -> Record:
    pieces, owners = [], []
    for first, column in chunks:
        cells = plain(column)
        rows = np.arange(first, first + len(cells), dtype=np.int32) if isinstance(first, int) else first
        if is_list(cells.type):
            cells, rows = plain(cells.flatten()), np.repeat(rows, list_lengths(cells))
        distinct, positions = number_distinct(text_column(cells) if pa.types.is_nested(cells.type) else cells)
        pieces.append((text_column(distinct), positions))
        owners.append(rows)
    texts, codes = join_numbered(pieces)
    codes, rows = codes[codes >= 0], np.concatenate(owners)[codes >= 0]
    if (rows[1:] < rows[:-1]).any():  # the field is rare in some chunks only
        ascending = np.argsort(rows, kind="stable")
        codes, rows = codes[ascending], rows[ascending]

    keys = sort_keys(texts)
    numbers, others = np.flatnonzero(~np.isnan(keys)), np.flatnonzero(np.isnan(keys))
    numbers = numbers[np.argsort(keys[numbers] if keys.imag.any() else keys.real[numbers])]
    order = np.concatenate([numbers, others])
    new_codes = np.empty(len(order), np.int32)
    new_codes[order] = np.arange(len(order), dtype=np.int32)
    record = {"texts": texts.take(order), "keys": keys[numbers].view(np.float64)}
    if 2 * len(rows) < size or (rows[1:] == rows[:-1]).any():
        return record | {"codes": new_codes[codes], "rows": rows}
    by_row = np.full(size, -1, np.int32)
    by_row[rows] = new_codes[codes]
    return record | {"codes": by_row, "rows": None}
