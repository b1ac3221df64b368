"""A source's parts, in any mix of formats, read as one table, as batches, or row by row."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from towers.errors import InputError
from towers.tables.arrays import python_values
from towers.tables.decoding import text_blocks
from towers.tables.delimited import delimited_batches
from towers.tables.jsonl import Records, json_array, json_records, looks_like_json, records_table
from towers.tables.line_ends import LineEnds
from towers.tables.names import find_column
from towers.tables.nesting import flat_table, whole_objects, without_types
from towers.tables.options import DETECT, ReadOptions
from towers.tables.parts import Part, list_parts, open_part, random_access
from towers.tables.places import Batch, with_origin
from towers.tables.spelling import Speller, with_iso_dates
from towers.tables.workbook import workbook_batch

_MAGIC = {b"PAR1\x15": "parquet", b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel"}
_PARQUET_ROWS, _PARQUET_BUFFER = 65_536, 1 << 20
_MOST_NOTES = 20


def read_table(source: str | Path, options: ReadOptions = DETECT, *, keep_text: bool = False) -> pa.Table:
    """The whole table. Text formats give text, with null for an empty cell; `keep_text` rewrites no cell at all."""
    reading = _Reading(source, options, keep_text)
    return _join(list(reading.batches()), reading.notes)


def read_batches(
    source: str | Path,
    options: ReadOptions = DETECT,
    rows: int = 200_000,
    *,
    keep_text: bool = False,
    ends: LineEnds | None = None,
) -> Iterator[pa.Table]:
    """`read_table` in tables of `rows` rows, and always at least one. Parts may differ in columns, so these may too."""
    if rows < 1:
        raise InputError(f"a batch needs at least one row, not {rows}")
    reading = _Reading(source, options, keep_text, ends)
    pending: list[Batch] = []
    room, is_first = rows, True
    for batch in reading.batches():
        while len(batch.lines) >= room:
            yield _join([*pending, batch.cut(0, room)], reading.notes)
            pending, batch, room, is_first = [], batch.cut(room), rows, False
        pending.append(batch)
        room -= len(batch.lines)
    if room < rows or is_first:
        yield _join(pending, reading.notes)


def read_records(
    source: str | Path,
    options: ReadOptions = DETECT,
    *,
    note: Callable[[str], None] | None = None,
    ends: LineEnds | None = None,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, such as `ads.csv, line 12`. Empty cells are None, and absent keys of JSON absent.

    `note` is told what the reader guessed or left out, which a table carries for `notes_of`.
    """
    reading = _Reading(source, options, keep_text=False, ends=ends)
    for part, piece in reading.pieces():
        if isinstance(piece, Batch):
            where, lines, names = piece.where, piece.lines.tolist(), piece.table.column_names
            columns = [_record_values(piece.table[name], name) for name in names]
            records: Any = (dict(zip(names, row, strict=False)) for row in zip(*columns, strict=True))
        else:
            where, lines, records = piece
        for line, record in zip(lines, records, strict=True):
            if options.day_first is not None:
                record = with_iso_dates(record, options.day_first)
            yield f"{where} {line}", part.partition | record if part.partition else record
    if note:
        for message in reading.notes:
            note(message)


class _Reading:
    """One pass over a source."""

    def __init__(self, source: str | Path, options: ReadOptions, keep_text: bool, ends: LineEnds | None = None) -> None:
        self._ends = ends
        self.notes: list[str] = []
        self._source, self._options, self._keep_text = source, options, keep_text
        self._parts = list_parts(source)
        self._names: list[str] = []
        self._whole = whole_objects(options.as_written or ())
        self._speller = Speller(options, self._note, self._again)

    def batches(self) -> Iterator[Batch]:
        for part, piece in self.pieces():
            if not isinstance(piece, Batch):
                where, lines, records = piece
                table = records_table(records)
                if records and not table.num_columns:
                    raise InputError(f"{where} {lines[0]}: the objects from here on have no keys")
                piece = self._aligned(Batch(table, where, np.array(lines, np.int64)))
            table = piece.table
            for name, value in part.partition.items():
                if find_column(table.column_names, name) is None and table.num_columns:
                    table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
            yield replace(piece, table=table)

    def pieces(self) -> Iterator[tuple[Part, Batch | Records]]:
        is_empty = True
        for part in self._parts:
            with open_part(part, self._options.compression) as stream:
                for piece in self._read(part, stream):
                    is_empty = False
                    yield part, self._aligned(piece, must_share=True) if isinstance(piece, Batch) else piece
        if is_empty:
            raise InputError(f"{self._parts[0].name}: is empty")

    def _read(self, part: Part, stream: io.BufferedReader) -> Iterator[Batch | Records]:
        options, head = self._options, stream.peek()
        form = options.format or next((form for magic, form in _MAGIC.items() if head.startswith(magic)), None)
        if not head:
            return
        if form == "parquet" or (head.startswith(b"PAR1") and b"\0" in head):
            with random_access(part, stream) as file:
                yield from _parquet_batches(file, part.name, self._whole)
        elif form == "excel":
            with random_access(part, stream) as file:
                options = replace(options, sheet=part.sheet or options.sheet)
                sheet = workbook_batch(file, part.name, options, self._keep_text, self._note)
            if sheet:
                yield self._spelled(*sheet)
        else:
            blocks = text_blocks(stream, part.name, options.encoding, self._ends)
            first = next(blocks, "")
            if not first.strip():
                return
            named_json = re.search(r"\.(nd)?jsonl?(\.\w+)?$", part.name, re.IGNORECASE)
            if form == "jsonl" or (form is None and (named_json or looks_like_json(first))):
                yield from json_records(chain([first], blocks), part.name, self._whole)
                return
            for batch in delimited_batches(chain([first], blocks), part.name, options, self._keep_text, self._note):
                yield self._spelled(batch)

    def _spelled(self, batch: Batch, fractions: Collection[str] = ()) -> Batch:
        batch = replace(batch, table=without_types(batch.table, self._options.as_written or (), not self._keep_text))
        return batch if self._keep_text else self._speller.rewrite(batch, fractions)

    def _aligned(self, batch: Batch, must_share: bool = False) -> Batch:
        """With each column named as the first part that had it names it."""
        own = batch.table.column_names
        absent = [name for name in self._names if name not in own]
        names: list[str] = []
        for name in own:
            known = None if name in self._names else find_column(absent, name.strip())
            known = known or name.strip()
            names.append(name if known in names or known in own else known)
        if len(set(names)) < len(names):
            raise InputError(f"{batch.file}: two of its columns have the same name")
        if must_share and self._names and set(names).isdisjoint(self._names):
            raise InputError(
                f"{batch.file}: has none of the columns of {self._parts[0].name}: "
                "keep one table in a folder, or set read.column_names if only the first part has a header"
            )
        self._names += [name for name in names if name not in self._names]
        return replace(batch, table=batch.table.rename_columns(names))

    def _again(self) -> Iterator[Batch]:
        if all(part.info["type"] == "file" for part in self._parts):  # a pipe can be read only once
            yield from _Reading(self._source, self._options, keep_text=True, ends=self._ends).batches()

    def _note(self, message: str) -> None:
        if message not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(message)


def _parquet_batches(file: Any, name: str, whole: Collection[str]) -> Iterator[Batch]:
    # Spark's INT96 times overflow nanoseconds past the year 2262, and "9999-12-31" is a usual end.
    # With no `buffer_size`, each row group is read whole, and a file may be one row group.
    parquet = pyarrow.parquet.ParquetFile(
        file, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=_PARQUET_BUFFER
    )
    yield Batch(flat_table(parquet.schema_arrow.empty_table(), whole), f"{name}, row", np.arange(0))
    row = 1
    for records in parquet.iter_batches(_PARQUET_ROWS, use_threads=False):
        table = flat_table(pa.Table.from_batches([records]), whole)
        yield Batch(table, f"{name}, row", np.arange(row, row + len(records)))
        row += len(records)


def _record_values(column: pa.ChunkedArray, name: str) -> list[Any]:
    values = python_values(column)
    # A struct has the keys of all its rows, so in a rule or a history a null is a key that this row never had.
    return _without_nulls(values) if column.type.num_fields and name != "fields" else values


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _join(batches: list[Batch], notes: list[str]) -> pa.Table:
    tables = [batch.table for batch in batches]
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(table.column_names for table in tables)):
        pieces = [table[name] if name in table.column_names else pa.nulls(len(table)) for table in tables]
        kinds = {piece.type for piece in pieces if piece.null_count < len(piece)}
        kinds = kinds or {next((piece.type for piece in pieces if piece.type != pa.null()), pa.null())}
        if len(kinds) > 1:
            columns[name] = json_array(list(chain.from_iterable(map(python_values, pieces))))
        else:
            kind = kinds.pop()
            chunks = (p.chunks if p.type == kind != pa.null() else [pa.nulls(len(p), kind)] for p in pieces)
            columns[name] = pa.chunked_array(list(chain.from_iterable(chunks)), kind)
    parents = {name[:i] for name in columns for i, character in enumerate(name) if character == "."}
    absent = [name for name in parents & set(columns) if columns[name].null_count == len(columns[name])]  # "user": null
    return with_origin(pa.table(columns).drop_columns(absent), batches, notes)
