"""Sums of the events by the hour, the ad and its owners, the generation, the ranker and the position.

Batches are folded into the sums some time after they were stored, many at once. Each fold appends a part to its hours,
and parts are merged later. With a row of SQL for each sum, a fold would write a page for nearly every event.
"""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, chunks, upsert
from index.delivery.events import COLUMN_ROWS, Entry, as_columns
from index.delivery.ledger import decode_entries
from index.delivery.traffic import HOUR

FOLD_EVENTS = 20_000  # in one part
_FOLD_BATCHES = 2_000
_FULL_ROWS = 250_000  # a part of this size is merged no more
_KEYS = {
    "hour": pa.int64(),
    **dict.fromkeys(("ad", "campaign", "advertiser", "generation", "ranker"), pa.string()),
    "position": pa.int32(),
}
FIGURES = {
    **dict.fromkeys(("impressions", "clicks", "conversions"), pa.int64()),
    "conversion_value": pa.float64(),  # whole millionths too: exact to 2**53, and callers cannot make it overflow
    **dict.fromkeys(("spend", "unbilled"), pa.int64()),
    "predicted_clicks": pa.float64(),
}
SCHEMA = pa.schema(_KEYS | FIGURES)
_SHOWN = pa.schema(_KEYS | {"time": pa.float64(), "ctr": pa.float64()}).remove(0)  # the time gives the hour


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
            waiting = [(batch.id, batch.events) for batch in unfolded(connection)]
            ids = _first_ids(waiting, FOLD_EVENTS)
            if not ids or ids[0] > end:
                return
            logs = connection.scalars(sa.select(batches.entries).where(batches.id.between(ids[0], ids[-1]))).all()
        entries = itertools.chain.from_iterable(map(decode_entries, logs))
        terms = pa.concat_tables(map(_terms, chunks(entries, COLUMN_ROWS))).combine_chunks()
        hours = pc.unique(terms["hour"]).to_pylist()
        parts = [_part(hour, terms.filter(pc.field("hour") == hour)) for hour in hours]
        with database.write() as connection:
            if connection.execute(ledger.update().where(ledger.c.folded < ids[0]).values(folded=ids[-1])).rowcount:
                upsert(connection, tables.totals, parts)


def merge_parts(database: Database) -> bool:
    """Merge the first of each hour's small parts. False if there were none to merge."""
    totals, small = tables.totals, defaultdict(list)
    with database.read() as connection:
        query = sa.select(totals.c.hour, totals.c.id, totals.c.size).where(totals.c.size < _FULL_ROWS)
        for hour, part, size in connection.execute(query.order_by(totals.c.size)):
            small[hour].append((part, size))
    groups = {
        hour: _first_ids(parts, 2 * _FULL_ROWS)[:_FOLD_BATCHES] for hour, parts in small.items() if len(parts) > 1
    }
    for hour, ids in groups.items():
        with database.read() as connection:
            parts = connection.scalars(sa.select(totals.c.sums).where(totals.c.id.in_(ids))).all()
        merged = _part(hour, pa.concat_tables([SCHEMA.empty_table(), *map(unpacked, parts)]))
        with database.write() as connection:
            if connection.scalar(sa.select(sa.func.count()).where(totals.c.id.in_(ids))) == len(ids):
                connection.execute(totals.delete().where(totals.c.id.in_(ids)))
                upsert(connection, totals, [merged])
    return bool(groups)


def summed(rows: pa.Table, keys: Iterable[str]) -> pa.Table:
    keys = list(keys)
    sums = rows.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in FIGURES])
    return sums.select([*keys, *(f"{name}_sum" for name in FIGURES)]).rename_columns([*keys, *FIGURES])


def unpacked(part: bytes) -> pa.Table:
    return pa.ipc.open_stream(part, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _part(hour: int, rows: pa.Table) -> tuple[str, int, int, bytes]:
    sums, sink = summed(rows, _KEYS), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)) as out:
        out.write_table(sums.combine_chunks())
    return uuid.uuid4().hex, hour, len(sums), sink.getvalue().to_pybytes()


def _first_ids(sized: Iterable[tuple[Any, int]], enough: int) -> list[Any]:
    ids, count = [], 0
    for key, size in sized:
        ids.append(key)
        count += size
        if count >= enough:
            break
    return ids


def _terms(entries: list[Entry]) -> pa.Table:
    """What each adds to the sums. Most are plain impressions, which go by the column."""
    shown = as_columns([entry for entry in entries if entry.kind == "impression" and not entry.earlier_click], _SHOWN)
    ones = np.ones(len(shown), np.int64)
    columns = dict.fromkeys(FIGURES, 0 * ones) | dict(zip(_SHOWN.names, shown.columns, strict=True))
    columns |= {"hour": shown["time"].to_numpy() // HOUR, "impressions": ones, "predicted_clicks": shown["ctr"]}
    others = pa.array(list(_other_terms(entries)), pa.struct(SCHEMA))
    return pa.concat_tables([pa.table(columns, SCHEMA), pa.Table.from_struct_array(others)])


def _other_terms(entries: Iterable[Entry]) -> Iterator[tuple[Any, ...]]:
    """As rows of `SCHEMA`."""
    for entry in (entry for entry in entries if entry.kind != "impression" or entry.earlier_click):
        kind, hour, position = entry.kind, int(entry.time // HOUR), entry.position
        keys = (entry.ad, entry.campaign, entry.advertiser, entry.generation, entry.ranker)
        if click := entry.earlier_click:  # it was counted before its position was known, so it moves
            hour = int(click.time // HOUR)
            yield hour, *keys, click.position, -1, -1, 0, 0.0, -click.spend, -click.unbilled, -entry.ctr
            yield hour, *keys, position, 1, 1, 0, 0.0, click.spend, click.unbilled, entry.ctr
        elif kind == "click":
            shown = int(entry.implies_impression)
            yield hour, *keys, position, shown, 1, 0, 0.0, entry.spend, entry.unbilled, shown * entry.ctr
        elif kind == "conversion":
            yield hour, *keys, position, 0, 0, 1, float(entry.value), 0, 0, 0.0
