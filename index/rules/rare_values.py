"""The values of fields that few ads have. They share one table, so their cost does not grow as ads times names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from towers.storage import read_arrow, write_arrow
from towers.values import texts_of

RARE = "\0rare"  # the column that holds them in a table of fields
_FILE = "rare.arrow"
_PAIRS = pa.large_list(pa.struct({"name": pa.large_string(), "text": pa.large_string()}))
_SCHEMA = pa.schema({"name": pa.large_string(), "row": pa.int32(), "text": pa.large_string()})
_EMPTY = _SCHEMA.empty_table()


def rare_column(records: Sequence[Mapping[str, Any]], names: set[str]) -> pa.Array:
    pairs = [
        [(name, text) for name, value in record.items() if name in names for text in texts_of(value)]
        for record in records
    ]
    return pa.array(pairs, _PAIRS)


class RareValues:
    def __init__(self, table: pa.Table) -> None:
        """`table` is in order of name, and then of row."""
        self._table = table
        if not len(table):
            self.names: dict[str, int] = {}
            return
        runs = pc.run_end_encode(table["name"].combine_chunks(), run_end_type=pa.int64())
        self._starts = np.concatenate([[0], runs.run_ends.to_numpy()])
        self.names = {name: number for number, name in enumerate(runs.values.to_pylist())}

    @classmethod
    def build(cls, columns: Iterable[tuple[int, pa.ChunkedArray]]) -> Self:
        """From the `RARE` columns of consecutive chunks, each with its first row."""
        parts = [_EMPTY]
        for first, column in columns:
            lists = column.combine_chunks()
            names, texts = lists.flatten().flatten()
            rows = (first + lists.value_parent_indices().to_numpy()).astype(np.int32)
            parts.append(pa.table([names, rows, texts], schema=_SCHEMA))
        return cls(pa.concat_tables(parts).sort_by("name") if len(parts) > 1 else parts[0])

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_arrow(folder / _FILE) if (folder / _FILE).exists() else _EMPTY)

    def save(self, folder: Path) -> None:
        if self.names:
            write_arrow(folder / _FILE, self._table)

    def of(self, name: str) -> list[tuple[np.ndarray, pa.ChunkedArray]]:
        """The rows and the texts of a field's values, if it has any here."""
        if (number := self.names.get(name)) is None:
            return []
        part = self._table[self._starts[number] : self._starts[number + 1]]
        return [(part["row"].to_numpy(), part["text"])]
