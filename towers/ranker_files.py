"""Users' files as the rows that a ranker learns from or scores."""

from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path

import pyarrow as pa

from towers.columns import conform
from towers.encoder.imported import ImportedCoder
from towers.errors import InputError
from towers.inference import infer_flat
from towers.ranker import Ranker
from towers.schema import Field, Schema
from towers.tables import ReadOptions, find_column, read_batches
from towers.tables.options import DETECT
from towers.tables.places import notes_of

_BATCH_ROWS = 100_000


class FlatTable:
    """A labelled table that can be read again and again. Its fields are inferred from its first batch."""

    def __init__(
        self, source: str | Path, label: str, ignore: Collection[str], options: ReadOptions, warn: Callable[[str], None]
    ) -> None:
        self._source, self._options, self._warn = source, options, cache(warn)  # each warning once
        first = next(read_batches(source, options, _BATCH_ROWS))
        if not first.num_rows:
            raise InputError(f"{source}: has no rows to learn from")
        self._whole = [first] if first.num_rows < _BATCH_ROWS else None
        inference = infer_flat(first, label=label, ignore=list(ignore))
        self._schema, self._told = inference.schema, notes_of(first)
        self.fields, self.label, self.notes = inference.schema.fields, inference.schema.label or label, inference.notes
        for warning in inference.warnings:
            self._warn(warning)

    def batches(self) -> Iterator[pa.Table]:
        for batch in self._whole or read_batches(self._source, self._options, _BATCH_ROWS):
            for note in notes_of(batch):
                if note not in self._told:
                    self._warn(note)
            yield conform(batch, self._schema, source=str(self._source), options=self._options, warn=self._warn)


def read_rows(
    ranker: Ranker, source: str | Path, *, read_options: ReadOptions = DETECT, warn: Callable[[str], None]
) -> Iterator[pa.Table]:
    """Batches for `ranker.encode_table`, with a row for each row of the source. Absent columns draw a warning."""
    warn, coders = cache(warn), ranker.encoder.coders
    # An imported ranker knows its texts exactly as they were written, so the reader must not respell those.
    exact = {coder.source for coder in coders if isinstance(coder, ImportedCoder) and coder.column_dtype == "str"}
    numbers = {coder.source for coder in coders if coder.field.type == "numeric"}
    checked = Schema(fields=tuple(Field(name, "numeric", "context") for name in sorted(numbers)))
    written = read_batches(source, read_options, _BATCH_ROWS, keep_text=True)
    for batch in read_batches(source, read_options, _BATCH_ROWS):
        found = {name: find_column(batch.column_names, name) for name in ranker.input_names}
        absent = [name for name, column in found.items() if column is None]
        if len(absent) == len(found):
            raise InputError(f"{source}: has none of the columns that the ranker reads: {', '.join(absent)}")
        for note in notes_of(batch):
            warn(note)
        if absent:
            warn(f"{source}: has no column {', '.join(absent)}; read as missing")
        conform(batch, checked, source=str(source), options=read_options, warn=warn)  # reports words among numbers
        raw = next(written) if exact else batch
        yield pa.table({name: (raw if name in exact else batch)[column] for name, column in found.items() if column})
