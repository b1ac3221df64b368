"""Logs that hold a whole page of impressions in one cell, as MIND's `N12-1 N34-0` does."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from towers.columns import id_column
from towers.errors import InputError
from towers.schema.renames import flag
from towers.tables.arrays import count, is_list, list_lengths, matching, plain
from towers.tables.places import place_of

_LABELLED = r"[^\s,;|]+[-:][01]([\s,;|]+[^\s,;|]+[-:][01])+"
_BRACKETED = r"\[.*[\s,].*\]|\{.*,.*\}"
_ROWS = 10_000


def check_unpacked(log: pa.Table, name: str, title: str, known: pa.Array | None = None, *, sure: bool = False) -> None:
    """`name` is, or might be, the ad's id. `known` are the ads' ids. With `sure`, a separator alone proves nothing."""
    cells = plain(log[name][:_ROWS])
    if is_list(cells.type):
        packed, advice = pc.is_valid(cells), ""
    else:
        cells = id_column(cells)
        packed, advice = matching(cells, f"{_LABELLED}|{_BRACKETED}"), ""
        if not count(packed) and not sure:
            packed, advice = _separated(cells, known), f". If each cell is one id, say so with {flag(name, 'ad_id')}"
        if known is not None:
            packed = pc.and_(packed, pc.invert(pc.is_in(cells, known)))
    if count(packed):
        row = pc.index(packed, True).as_py()
        raise InputError(
            f"{place_of(log, row, title)}, column {name}: {cells[row].as_py()!r:.60} packs several ads into one cell. "
            f"Write one row for each ad that was shown, and name its columns with --ad-id and --label{advice}"
        )


def check_no_pages(log: pa.Table, title: str) -> None:
    """For a log in which no column is named like the ad's id."""
    for name in log.column_names:
        cells = plain(log[name][:_ROWS])
        is_named = re.search("impression|slate|shown|candidate", name, re.IGNORECASE)
        if is_named or (pa.types.is_string(cells.type) and count(matching(cells, _LABELLED))):
            check_unpacked(log, name, title)


def _separated(cells: pa.Array, known: pa.Array | None) -> pa.Array:
    """Ids such as `Blue Lamp` or `sku7|red` have parts too, but those differ in kind from place to place."""
    split = pc.split_pattern_regex(cells, r"[\s,;|^]+")
    lengths = list_lengths(split)
    several = pa.array(lengths > 1)
    if count(several):
        parts = split.filter(several).flatten()
        if known is not None:
            are_ids = count(pc.is_in(parts, known)) > len(parts) / 2
        else:
            shapes = pc.replace_substring_regex(parts, r"\d+", "0").unique().to_pylist()
            are_ids = len(shapes) == 1 and "0" in shapes[0] and count(several) > len(cells) / 10
        if are_ids:
            return several
    return pa.repeat(False, len(cells))
