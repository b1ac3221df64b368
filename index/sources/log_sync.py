"""What the events and the interactions give the catalogue: histories, and the ads and profiles of a joined log."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.catalog.database import put_document
from index.catalog.users import Span, load_from_source
from index.sources.ad_rows import read_ads
from index.sources.ads import follow_source
from index.sources.reading import Warn, profiles, read_events, read_interactions, rows_of
from index.workspace import Workspace
from towers.progress import Progress
from towers.tables import find_column

_STARTS = "log_starts"  # the document of the earliest time that each log has ever held
_COMPACT_ROWS = 2_000_000


def sync_log(workspace: Workspace, force: bool, progress: Progress, warn: Warn, *, is_first: bool) -> None:
    """Of clicks and interactions at one moment, or with no times, the interactions come first, as in training."""
    schema, sources = workspace.schema, workspace.config.sources
    length = workspace.config.training.history_length
    ad_columns = [schema.ad_id, *sources.ad_columns, *(field.name for field in schema.with_role("ad"))]
    user_columns = [schema.user_id, *(field.name for field in schema.with_role("user"))]
    readers = {"interactions": read_interactions, "events": read_events}
    clicks = _Latest(schema.user_id, length)
    ads = {title: _Latest(schema.ad_id, 1) for title in readers}
    users = {title: _Latest(schema.user_id, 1) for title in readers}
    starts: dict[str, float] = {}
    for title, read in readers.items():
        done = 0
        for table in read(workspace, warn):
            times = table[schema.time] if schema.time else pa.nulls(len(table), pa.float64())
            if (start := pc.min(times).as_py()) is not None:
                starts[title] = min(start, starts.get(title, start))
            if not (sources.ads or sources.ad_ids):
                ads[title].add(_select(table, ad_columns), times)
            if schema.user_id in table.column_names:
                wanted = pc.is_valid(table[schema.ad_id])
                if title == "events" and schema.label:
                    wanted = pc.and_(wanted, pc.greater(table[schema.label], 0))
                clicks.add(table.select([schema.user_id, schema.ad_id]).filter(wanted), times.filter(wanted))
                if not sources.users and (own := _select(table, user_columns)).num_columns > 1:
                    users[title].add(own, times)
            progress(f"reading {title}", done := done + len(table), 0)
    if not (sources.ads or sources.ad_ids):
        source = workspace.locate(sources.events or sources.interactions or "")
        rows = read_ads(((source, row) for row in _merged(ads, schema.ad_id)), schema, set(), warn)
        follow_source(workspace, source, rows, None, force=force, progress=progress, warn=warn)
    load_from_source(workspace.database, "profile", profiles(_merged(users, schema.user_id), schema.user_id), 0)
    rotated = _rotated(workspace, starts, is_first=is_first)
    if (latest := clicks.result()) is not None:
        histories = _histories(latest, schema.user_id, schema.ad_id)
        load_from_source(workspace.database, "history", histories, length, rotated)


def _rotated(workspace: Workspace, starts: Mapping[str, float], *, is_first: bool) -> Sequence[Span]:
    """The spans that each log once covered and no longer does. It records where they start now."""
    earliest = workspace.database.document(_STARTS)
    if earliest is None:  # events that were read with no such record may have started at any time
        earliest = {} if is_first else {"events": 0}
    earliest = earliest | {title: min(start, earliest.get(title, start)) for title, start in starts.items()}
    with workspace.database.write() as connection:
        put_document(connection, _STARTS, earliest)
    return [(start, starts.get(title, math.inf)) for title, start in earliest.items() if start != starts.get(title)]


class _Latest:
    """The latest rows of each key among tables that arrive in any order, in memory bounded by what is kept."""

    TIME = "\0time"

    def __init__(self, key: str, count: int) -> None:
        self._key, self._count = key, count
        self._parts: list[pa.Table] = []
        self._pending = 0

    def add(self, table: pa.Table, times: pa.Array) -> None:
        self._parts.append(table.append_column(self.TIME, times).filter(pc.is_valid(table[self._key])))
        self._pending += len(table)
        if self._pending > max(_COMPACT_ROWS, len(self._parts[0])):
            self._parts, self._pending = [self.result()], 0

    def result(self) -> pa.Table | None:
        """Grouped by key, oldest first. Rows of equal time keep their order."""
        if not self._parts:
            return None
        table = pa.concat_tables(self._parts, promote_options="permissive")
        keys = table[self._key].combine_chunks().dictionary_encode().indices.to_numpy()
        order = np.lexsort((table[self.TIME].fill_null(-np.inf).to_numpy(), keys))
        ends = np.cumsum(np.bincount(keys))[keys[order]]
        return table.take(order[ends - np.arange(len(order)) <= self._count])


def _merged(latest: Mapping[str, _Latest], key: str) -> Iterator[dict[str, Any]]:
    """Each key's latest row in the events. Its latest in the interactions gives what that lacks."""

    def rows(title: str) -> Iterable[dict[str, Any]]:
        table = latest[title].result()
        return () if table is None else rows_of(table.drop_columns(_Latest.TIME))

    organic = {row[key]: row for row in rows("interactions")}
    for row in rows("events"):
        yield row | {name: value for name, value in organic.pop(row[key], {}).items() if row.get(name) is None}
    yield from organic.values()


def _select(table: pa.Table, names: Iterable[str]) -> pa.Table:
    found = (find_column(table.column_names, name) for name in names)
    return table.select(list(dict.fromkeys(name for name in found if name)))


def _histories(clicks: pa.Table, user: str, ad: str) -> Iterator[tuple[str, tuple[list[str], list[float | None]]]]:
    runs = pc.run_end_encode(clicks[user].combine_chunks())
    first = 0
    for user_id, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
        part = clicks.slice(first, end - first)
        yield user_id, (part[ad].to_pylist(), part[_Latest.TIME].to_pylist())
        first = end
