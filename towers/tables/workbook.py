"""Excel and OpenDocument workbooks, with each cell as the text that it stands for."""

import re
import warnings
import zipfile
from collections.abc import Callable
from contextlib import closing
from datetime import date, datetime, time
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from towers.errors import InputError
from towers.tables.layout import HEAD_ROWS, body_batch, find_layout
from towers.tables.names import find_column
from towers.tables.options import ReadOptions
from towers.tables.places import Batch
from towers.values import as_text

Sheet = list[list[Any]]
_NOT_DATA = re.compile(r"notes?|read ?me|info|about|instructions|cover|legend|help|summary|metadata", re.IGNORECASE)


def workbook_batch(
    file: IO[bytes], name: str, options: ReadOptions, keep_text: bool, note: Callable[[str], None]
) -> tuple[Batch, set[str]] | None:
    """The table, and the columns that hold true fractions, whose decimal mark is beyond doubt. None if it is empty."""
    members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    if members and {"[Content_Types].xml", "mimetype"}.isdisjoint(members):
        raise InputError(f"{name}: is an archive, and not a workbook: set read.compression to zip")
    file.seek(0)
    read = _read_xlsx if "xl/workbook.xml" in members else _read_other
    sheets = read(file, partial(_chosen, wanted=options.sheet, name=name))
    sheets = {title: rows for title, rows in sheets.items() if any(_filled(row) for row in rows)}
    if not sheets:
        return None
    title = _data_sheet(sheets, name)
    if len(sheets) > 1:
        note(f"{name}: read the sheet {title!r}; set read.sheet for another")
    cells = sheets[title][(top := options.skip_rows or 0) :]
    if not (used := [i for row in cells for i, cell in enumerate(row) if cell not in (None, "")]):
        return None
    left, right = min(used), max(used) + 1
    top += next(i for i, row in enumerate(cells) if _filled(row))
    cells = [[*row, *[None] * (right - len(row))][left:right] for row in sheets[title][top:]]
    rows = [[_text(cell) for cell in row] for row in cells]
    layout = find_layout(rows[:HEAD_ROWS], name, options, note)
    lines = np.arange(layout.body, len(rows)) + top + 1
    columns = [pa.array(column[layout.body :], pa.string()) for column in zip(*rows, strict=True)]
    fractions = {layout.names[i] for row in cells for i, cell in enumerate(row) if type(cell) is float and cell % 1}
    return body_batch(columns, layout, f"{name}, sheet {title}, row", lines, keep_text, note), fractions


def _chosen(is_visible: dict[str, bool], wanted: str | None, name: str) -> list[str]:
    titles = list(is_visible)
    if wanted is None:
        return [title for title in titles if is_visible[title]]
    if title := find_column(titles, wanted) or {str(i): title for i, title in enumerate(titles, 1)}.get(wanted):
        return [title]
    raise InputError(f"{name}: has no sheet {wanted!r} of cells: set read.sheet to one of {', '.join(titles)}")


def _read_xlsx(file: IO[bytes], choose: Callable[[dict[str, bool]], list[str]]) -> dict[str, Sheet]:
    """Through openpyxl, which unlike calamine shows error cells, and the formats that give ids their zeros."""
    import openpyxl

    with (
        warnings.catch_warnings(action="ignore"),  # about styles and extensions that it would not write back
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        sheets: list[Any] = [book[t] for t in choose({s.title: s.sheet_state == "visible" for s in book.worksheets})]
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state a size of one cell
        return {sheet.title: [[_as_shown(cell) for cell in row] for row in sheet.iter_rows()] for sheet in sheets}


def _as_shown(cell: Any) -> Any:
    value = cell.value
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    return value


def _read_other(file: IO[bytes], choose: Callable[[dict[str, bool]], list[str]]) -> dict[str, Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(file)
    titles = choose({sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in book.sheets_metadata})
    return {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in titles}


def _filled(row: list[Any]) -> int:
    return sum(bool(_text(cell).strip()) for cell in row)


def _data_sheet(sheets: dict[str, Sheet], name: str) -> str:
    titles = [title for title in sheets if not _NOT_DATA.fullmatch(title)] or list(sheets)
    titles = [title for title in titles if sum(_filled(row) > 1 for row in sheets[title][:HEAD_ROWS]) > 1] or titles
    if len(titles) > 1:
        raise InputError(
            f"{name}: has a table on each of the sheets {', '.join(titles)}: "
            f"set read.sheet, or name the file as {name}#{titles[0]}"
        )
    return titles[0]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float) and value % 1:
        value = float(f"{value:.15g}")  # a spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3
    return "" if value is None else as_text(value) or str(value)
