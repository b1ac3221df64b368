"""Where each row came from, so that a message can name the file and line, and what the reader decided on the way."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

_KEY = b"adframe.origin"


@dataclass(frozen=True)
class Batch:
    """Rows of one part, and the number of each one's line (or row, in a format with no lines)."""

    table: pa.Table
    where: str  # such as "ads.csv, line"
    lines: np.ndarray
    separator: str | None = None  # of a text file, which hints at its locale
    fractions: Collection[str] = ()  # a workbook's columns of true fractions, whose decimal mark is beyond doubt

    @property
    def file(self) -> str:
        return self.where.rpartition(", ")[0]

    def place(self, row: int) -> str:
        return f"{self.where} {self.lines[row]}"

    def cut(self, start: int, stop: int | None = None) -> "Batch":
        return replace(self, table=self.table[start:stop], lines=self.lines[start:stop])

    def without(self, rows: np.ndarray | Sequence[int]) -> "Batch":
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), rows)
        return replace(self, table=self.table.take(kept), lines=self.lines[kept])


def with_origin(table: pa.Table, batches: Sequence[Batch], notes: Sequence[str]) -> pa.Table:
    """`table`, which holds the rows of `batches`, with `notes` and runs of consecutive lines as its metadata."""
    runs, start = [], 0
    for batch in batches:
        breaks = np.flatnonzero(np.diff(batch.lines, prepend=-1) != 1)
        runs.append([batch.where, (start + breaks).tolist(), batch.lines[breaks].tolist()])
        start += len(batch.lines)
    return table.replace_schema_metadata({_KEY: json.dumps({"rows": start, "runs": runs, "notes": notes})})


def place_of(table: pa.Table, row: int, source: str) -> str:
    """Such as `events.csv, line 12` for a table as it was read; for any other, `source` and the row's number."""
    origin = _origin(table)
    if origin.get("rows") == table.num_rows:
        for where, starts, lines in reversed(origin["runs"]):
            if (run := np.searchsorted(starts, row, side="right") - 1) >= 0:
                return f"{where} {lines[run] + row - starts[run]}"
    return f"{source}, row {row + 1}"


def notes_of(table: pa.Table) -> list[str]:
    """What the reader guessed or left out, such as a decimal mark or a row of totals."""
    return _origin(table).get("notes", [])


def _origin(table: pa.Table) -> dict:
    return json.loads((table.schema.metadata or {}).get(_KEY, "{}"))
