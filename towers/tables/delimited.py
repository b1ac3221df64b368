"""CSV and its kin. Arrow parses each block; `csv` takes those with broken lines, since it can say where they are."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from towers.errors import InputError
from towers.tables.layout import HEAD_ROWS, Row, body_batch, find_layout, is_wordy, text_table
from towers.tables.options import ReadOptions
from towers.tables.places import Batch

_SEPARATORS = ("\t", "\x01", ";", ",", "|")  # in a tie, the one that is rarest inside cells wins
_FOOTER = re.compile(r"(```|\([0-9]+ rows?( affected)?\))\s*")  # as Markdown and SQL shells end a table
_ESCAPED_QUOTE = re.compile(r'(?m)(?:^|[,;|\t])"[^"\n]*\\"[^",;|\t\n]')
_DOUBLED_QUOTE = re.compile(r'[^\\",;|\t\n]""[^",;|\t\n]')
_LONGEST_CELL = 1 << 26
_HEAD_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quotes: bool
    trim: bool = True

    def reader(self, lines: list[str], strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.trim, strict=strict)


def delimited_batches(
    blocks: Iterator[str], name: str, options: ReadOptions, keep_text: bool, note: Callable[[str], None]
) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * _LONGEST_CELL))
    text, line = next(blocks, ""), 1 + (options.skip_rows or 0)
    text = "".join(text.split("\n", line - 1)[line - 1 :])
    separator = options.separator
    if hint := re.match(r'"?sep=(.)"?\1*\n', text, re.IGNORECASE):
        separator, text, line = separator or hint[1], text[hint.end() :], line + 1
    quotes = options.quotes is not False
    if quotes:
        blocks = _with_doubled_quotes(chain([text], blocks))
        text = next(blocks)
    head = _lines(text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None])
    dialect = _Dialect(separator or _find_separator(head, quotes, name), quotes, trim=not keep_text)
    reader = dialect.reader(head)
    rows, ends = [], [0]
    for row in islice(reader, HEAD_ROWS):
        rows.append(row)
        ends.append(reader.line_num)
    if not any(cell.strip() for row in rows for cell in row):
        return
    layout = find_layout(rows, name, options, note)
    above = ends[layout.body]
    if layout.body and "\n" in "".join(rows[layout.body - 1]):
        _check_quotes(head[ends[layout.body - 1] : above], dialect, name, line + ends[layout.body - 1])
    text, line, rest = text[sum(map(len, head[:above])) :], line + above, ""
    for block in chain([text], blocks):
        block = rest + block
        size = block.count("\n")
        if columns := _parse_quickly(block, size, dialect, len(layout.names)):
            lines, rest = np.arange(line, line + size), ""
        else:
            rows, lines, rest = _parse_carefully(block, dialect, len(layout.names), name, line)
            columns = text_table(rows, len(layout.names))
        line += size - rest.count("\n")
        batch = body_batch(columns, layout, f"{name}, line", lines, keep_text, note)
        yield replace(batch, separator=dialect.separator)
    if rest:
        raise _open_quote(name, line)


def _with_doubled_quotes(blocks: Iterator[str]) -> Iterator[str]:
    """Spark and MySQL put a backslash before a quote inside a cell, which no file with doubled quotes can look like."""
    escapes = False
    for block in blocks:
        escapes = escapes or (
            '\\"' in block and bool(_ESCAPED_QUOTE.search(block)) and not _DOUBLED_QUOTE.search(block)
        )
        yield re.sub(r'(\\[\\"])', lambda escape: '""' if escape[0] == '\\"' else "\\", block) if escapes else block


def _lines(text: str) -> list[str]:
    return [line + "\n" for line in text.split("\n")[:-1]]


def _find_separator(head: list[str], quotes: bool, name: str) -> str:
    """The one that cuts a header into clean names, and then most rows into as many cells."""

    def score(separator: str) -> tuple[bool, int]:
        rows = [row for row in islice(_Dialect(separator, quotes).reader(head), HEAD_ROWS) if len(row) > 1]
        if not rows:
            return False, 0
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width))
        top = next(row for row in rows if len(row) == width)
        clean = any(is_wordy(row) and not set("".join(row)) & set(_SEPARATORS) for row in (rows[0], top))
        return clean and 2 * len(rows) >= min(len(head), HEAD_ROWS) / 5, widths[width]

    best = max(_SEPARATORS, key=score)
    if score(best)[1]:
        return best
    widths = {len(line.split()) for line in head[:HEAD_ROWS] if line.strip()}
    spaced = len(widths) == 1 and widths != {1} and len(head) > 1 and not re.search(r"\.[ct]sv\b", name, re.IGNORECASE)
    return " " if spaced else ","


def _parse_quickly(block: str, size: int, dialect: _Dialect, width: int) -> list[pa.Array] | None:
    """The columns, if each of the block's `size` lines is one whole row."""
    if not size or (dialect.trim and ' "' in block and re.search(f'{re.escape(dialect.separator)} +"', block)):
        return None
    data = block.encode()
    names = [str(i) for i in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != size or table.column(width - 1)[-1].as_py().endswith("\n"):
        return None
    return [column.combine_chunks() for column in table.columns]


def _parse_carefully(
    block: str, dialect: _Dialect, width: int, name: str, first_line: int
) -> tuple[list[Row], np.ndarray, str]:
    """The rows, the line on which each starts, and the text of a last row whose quoted cell runs past the block."""
    lines = _lines(block)
    reader = dialect.reader([*lines, "\n"])  # only a cell that is still open takes in the extra line
    rows: list[Row] = []
    starts, start, rest = [], 0, ""
    for row in reader:
        if reader.line_num > len(lines):
            rest = "".join(lines[start:])
            break
        if reader.line_num > start + 1:
            _check_quotes(lines[start : reader.line_num], dialect, name, first_line + start)
        if len(row) >= width and not "".join(row[width:]).strip():
            rows.append(row[:width])
            starts.append(first_line + start)
        elif "".join(row).strip() and not _FOOTER.fullmatch(lines[start]):
            advice = "put quotes around a cell that holds it" if len(row) > width else "complete or remove the line"
            raise InputError(
                f"{name}, line {first_line + start}: the table has {width} columns and this line {len(row)}, "
                f"in {lines[start].rstrip()!r:.60}. The separator is {dialect.separator!r}: {advice}, "
                "or set read.separator or read.skip_rows"
            )
        start = reader.line_num
    if len(rest) > _LONGEST_CELL:
        raise _open_quote(name, first_line + start)
    return rows, np.array(starts, np.int64), rest


def _check_quotes(lines: list[str], dialect: _Dialect, name: str, line: int) -> None:
    """A stray quote swallows every line up to the next one, so a row of several lines must be quoted properly."""
    try:
        list(dialect.reader(lines, strict=True))
    except csv.Error:
        raise _open_quote(name, line) from None


def _open_quote(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a quote opens and is not closed: close it, "
        "or set read.quotes to false if quotes are ordinary characters in this file"
    )
