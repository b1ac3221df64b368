"""Where each row came from, so that a message can name the file and line."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

_KEY = b"adframe.places"


@dataclass(frozen=True)
class Batch:
    """Rows of one part, and the number of each one's line (or row, in a format with no lines)."""

    table: pa.Table
    where: str  # such as "ads.csv, line"
    lines: np.ndarray

    def place(self, row: int) -> str:
        return f"{self.where} {self.lines[row]}"


def with_places(table: pa.Table, batches: list[Batch]) -> pa.Table:
    """`table`, which holds the rows of `batches`, with their places as metadata: runs of consecutive lines."""
    runs, start = [], 0
    for batch in batches:
        breaks = np.flatnonzero(np.diff(batch.lines, prepend=-1) != 1)
        runs.append([batch.where, (start + breaks).tolist(), batch.lines[breaks].tolist()])
        start += len(batch.lines)
    return table.replace_schema_metadata({_KEY: json.dumps({"rows": start, "runs": runs})})


def place_of(table: pa.Table, row: int, source: str) -> str:
    """Such as `events.csv, line 12` for a table as it was read; for any other, `source` and the row's number."""
    places = json.loads((table.schema.metadata or {}).get(_KEY, "{}"))
    if places.get("rows") == table.num_rows:
        for where, starts, lines in reversed(places["runs"]):
            if (run := np.searchsorted(starts, row, side="right") - 1) >= 0:
                return f"{where} {lines[run] + row - starts[run]}"
    return f"{source}, row {row + 1}"
