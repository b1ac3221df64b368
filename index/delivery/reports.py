"""Sums of the events by the hour, and the reports that are read from them.

Batches are folded into the sums some time after they were stored, many at once. A call that reports events then does
not wait for a page of the sums to be written for each of them.
"""

import csv
import hashlib
import io
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import sqlalchemy as sa

from index.ads import iso_time
from index.catalog import tables
from index.catalog.database import Database, upsert
from index.delivery.events import Entry
from index.delivery.ledger import decode_entries
from index.delivery.money import in_units
from towers.errors import InputError

KEYS = ("ad", "campaign", "advertiser", "day", "hour", "generation", "ranker", "position")
FIGURES = ("impressions", "clicks", "conversions", "conversion_value", "spend", "unbilled", "predicted_clicks")
MAX_ROWS = 100_000
FOLD_EVENTS = 10_000  # in one turn to write
_FOLD_BATCHES = 2_000
_HOUR = 3_600
_IMPRESSIONS, _CLICKS, _CONVERSIONS, _VALUE, _SPEND, _UNBILLED, _PREDICTED = range(len(FIGURES))
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # the last four are the wide forms


def unfolded(connection: sa.Connection) -> Sequence[Any]:
    """The id, time and count of the first batches that are not in the sums."""
    batches, folded = tables.batches.c, sa.select(tables.ledger.c.folded).scalar_subquery()
    query = sa.select(batches.id, batches.stored_at, batches.events).where(batches.id > folded)
    return connection.execute(query.order_by(batches.id).limit(_FOLD_BATCHES)).all()


def fold(database: Database) -> None:
    """Add to the sums every batch that is stored by now. Any number of processes may do so at once."""
    ledger, batches = tables.ledger, tables.batches.c
    with database.read() as connection:
        end = connection.scalar(sa.select(sa.func.max(batches.id))) or 0
    while True:
        with database.read() as connection:
            ids = _one_turn(unfolded(connection))
            if not ids or ids[0] > end:
                return
            logs = connection.scalars(sa.select(batches.entries).where(batches.id.between(ids[0], ids[-1]))).all()
        rows = _summed(entry for log in logs for entry in decode_entries(log))
        with database.write() as connection:
            if connection.execute(ledger.update().where(ledger.c.folded < ids[0]).values(folded=ids[-1])).rowcount:
                upsert(connection, tables.totals, rows, adding=FIGURES)


def _one_turn(waiting: Sequence[Any]) -> list[int]:
    ids, count = [], 0
    for batch in waiting:
        ids.append(batch.id)
        count += batch.events
        if count >= FOLD_EVENTS:
            break
    return ids


def _summed(entries: Iterable[Entry]) -> list[tuple[Any, ...]]:
    sums: dict[tuple[Any, ...], list[Any]] = defaultdict(lambda: [0, 0, 0, 0.0, 0, 0, 0.0])

    def sums_of(entry: Entry, time: float, position: int) -> list[Any]:
        hour = int(time // _HOUR)
        return sums[hour, entry.ad, entry.campaign, entry.advertiser, entry.generation, entry.ranker, position]

    def count_impression(figures: list[Any], ctr: float, sign: int = 1) -> None:
        figures[_IMPRESSIONS] += sign
        figures[_PREDICTED] += sign * ctr

    def count_click(figures: list[Any], spend: int, unbilled: int, sign: int = 1) -> None:
        figures[_CLICKS] += sign
        figures[_SPEND] += sign * spend
        figures[_UNBILLED] += sign * unbilled

    for entry in entries:
        if click := entry.earlier_click:  # it was counted before its position was known, so it moves
            for position, sign in ((click.position, -1), (entry.position, 1)):
                count_impression(sums_of(entry, click.time, position), entry.ctr, sign)
                count_click(sums_of(entry, click.time, position), click.spend, click.unbilled, sign)
        elif entry.kind != "interaction":
            figures = sums_of(entry, entry.time, entry.position)
            if entry.kind == "impression" or entry.implies_impression:
                count_impression(figures, entry.ctr)
            if entry.kind == "click":
                count_click(figures, entry.spend, entry.unbilled)
            elif entry.kind == "conversion":
                figures[_CONVERSIONS] += 1
                figures[_VALUE] += entry.value
    encode = msgspec.msgpack.encode
    rows = [
        (_first_id(key[0]) + hashlib.blake2b(encode(key), digest_size=12).hexdigest(), *key, *figures)
        for key, figures in sums.items()
    ]
    return sorted(rows, key=operator.itemgetter(0))


def _first_id(hour: int) -> str:
    """Ids start with the hour, so a span of time is a range of the table."""
    return f"{max(hour, 0):08d}"


def report(database: Database, by: Sequence[str], start: float | None, end: float | None) -> list[dict[str, Any]]:
    """Of every event that was acknowledged before the call, in the hours that the span touches."""
    fold(database)
    totals = tables.totals.c
    keys = [(totals.hour // sa.literal_column("24", sa.Integer)) if key == "day" else totals[key] for key in by]
    query = sa.select(*keys, *(sa.func.sum(totals[name]) for name in FIGURES)).group_by(*keys).order_by(*keys)
    query = query.where(totals.impressions + totals.clicks + totals.conversions > 0)
    if start is not None:
        query = query.where(totals.id >= _first_id(math.floor(start / _HOUR)))
    if end is not None:
        query = query.where(totals.id < _first_id(math.ceil(end / _HOUR)))
    with database.read() as connection:
        rows = connection.execute(query.limit(MAX_ROWS + 1)).all()
    if len(rows) > MAX_ROWS:
        raise InputError(f"the report has over {MAX_ROWS:,} rows: ask for fewer keys in by, or narrow from and to")
    return [{name: _shown(name, value) for name, value in zip((*by, *FIGURES), row, strict=True)} for row in rows]


def _shown(name: str, value: Any) -> Any:
    match name:
        case "day":
            return str(iso_time(value * 24 * _HOUR)).partition("T")[0]
        case "hour":
            return iso_time(value * _HOUR)
        case "conversion_value" | "spend" | "unbilled":
            return in_units(int(value or 0))
        case "predicted_clicks":
            return value or 0.0
        case "impressions" | "clicks" | "conversions" | "position":
            return int(value or 0)
    return value or None


def as_csv(by: Sequence[str], rows: Iterable[dict[str, Any]]) -> str:
    """Every text is quoted, so that a spreadsheet which splits at another separator starts no cell inside one."""
    text = io.StringIO()
    csv.writer(text).writerow((*by, *FIGURES))
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and (value[0] in "\t\r\n" or value.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{value}"
    return Decimal(f"{value:.6f}") if isinstance(value, float) else value
