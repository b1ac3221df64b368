"""Bringing the catalogue up to date with the sources that have changed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.ads import check_ad
from index.catalog.database import put_document
from index.catalog.users import clear_profiles_not_in, load_from_source
from index.sources.ad_rows import plain, read_ads
from index.sources.ads import follow_source
from index.sources.log import read_conformed, read_events
from index.sources.supplied import read_lines
from index.workspace import Workspace
from towers.errors import InputError
from towers.progress import Progress
from towers.tables import find_column, fingerprint, read_records

_DOCUMENT = "sources"
_ROWS = 10_000
_COMPACT_ROWS = 2_000_000
Warn = Callable[[str], None]


def source_stamps(workspace: Workspace) -> dict[str, str]:
    """For each source of the catalogue, a digest that changes with its files and with the settings that read them."""
    config, sources = workspace.config, workspace.config.sources
    settings = config.model_dump_json(include={"columns", "fields", "read"}) + repr(sources.ad_columns)
    named = {"ads": sources.ads or sources.ad_ids, "users": sources.users, "events": sources.events}
    return {
        name: hashlib.sha256(f"{fingerprint(workspace.locate(source))}{settings}".encode()).hexdigest()
        for name, source in named.items()
        if source
    }


def changed_sources(workspace: Workspace) -> dict[str, str]:
    last = workspace.database.document(_DOCUMENT) or {}
    return {name: stamp for name, stamp in source_stamps(workspace).items() if last.get(name) != stamp}


def sync_sources(workspace: Workspace, *, force: bool, progress: Progress, warn: Warn) -> None:
    """The caller holds `workspace.building()`. Reading a source twice does no harm, so a crash here needs no repair."""
    for name, stamp in changed_sources(workspace).items():
        if name == "ads":
            _sync_ads(workspace, force, progress, warn)
        elif name == "users":
            _sync_users(workspace, progress, warn)
        else:
            _sync_events(workspace, force, progress, warn)
        last = workspace.database.document(_DOCUMENT) or {}
        with workspace.database.write() as connection:
            put_document(connection, _DOCUMENT, {**last, name: stamp})


def _sync_ads(workspace: Workspace, force: bool, progress: Progress, warn: Warn) -> None:
    """A table of ads alone says which ads exist: an id that only has a vector has no targeting yet, and must wait."""
    sources = workspace.config.sources
    source = workspace.locate(sources.ads or sources.ad_ids or "")
    seen: set[str] = set()
    if sources.ads:
        rows = read_ads(read_records(source, workspace.config.read, note=warn), workspace.schema, seen, warn)
    else:
        ids = read_lines(source, "id").to_pylist()
        seen.update(ids)
        rows = (check_ad({"id": ad_id}, f"{source}, line {line}") for line, ad_id in enumerate(ids, 1))
    follow_source(workspace, source, rows, seen, force=force, progress=progress, warn=warn)
    if sources.ads and sources.ad_ids:
        ids = read_lines(workspace.locate(sources.ad_ids), "id").to_pylist()
        if absent := [ad_id for ad_id in ids if ad_id not in seen]:
            warn(f"{len(absent):,} of the ad ids, such as {absent[0]!r}, have no row in {source} and are not served")


def _sync_users(workspace: Workspace, progress: Progress, warn: Warn) -> None:
    source, key = workspace.config.sources.users or "", workspace.schema.user_id
    present: set[str] = set()
    rows = 0
    for table in read_conformed(workspace, source, [key], warn):
        if table[key].null_count:
            raise InputError(f"{workspace.locate(source)}: {table[key].null_count:,} rows have no {key}")
        present.update(table[key].to_pylist())
        load_from_source(workspace.database, "profile", _profiles(table, key), 0)
        progress("reading users", rows := rows + len(table), 0)
    if rows > len(present):
        warn(f"{source}: {rows - len(present):,} rows repeat an earlier {key}; the last row of each is used")
    clear_profiles_not_in(workspace.database, present)


def _sync_events(workspace: Workspace, force: bool, progress: Progress, warn: Warn) -> None:
    """Histories; and from one joined table, the ads and the profiles as their latest rows give them."""
    schema, sources = workspace.schema, workspace.config.sources
    length = workspace.config.training.history_length
    clicks, ads, users = _Latest(schema.user_id, length), _Latest(schema.ad_id, 1), _Latest(schema.user_id, 1)
    ad_columns = [*sources.ad_columns, *(field.name for field in schema.with_role("ad"))]
    done = 0
    for table in read_events(workspace, warn):
        times = table[schema.time] if schema.time else pa.nulls(len(table), pa.float64())
        if not (sources.ads or sources.ad_ids):
            ads.add(_select(table, [schema.ad_id, *ad_columns]), times)
        if schema.user_id in table.column_names:
            wanted = pc.is_valid(table[schema.ad_id])
            wanted = pc.and_(wanted, pc.greater(table[schema.label], 0)) if schema.label else wanted
            clicks.add(table.select([schema.user_id, schema.ad_id]).filter(wanted), times.filter(wanted))
            if not sources.users and schema.with_role("user"):
                users.add(_select(table, [schema.user_id, *(field.name for field in schema.with_role("user"))]), times)
        progress("reading events", done := done + len(table), 0)
    if (latest := ads.result()) is not None:
        source = workspace.locate(sources.events or "")
        rows = read_ads(((source, row) for row in _rows(latest.drop_columns(_Latest.TIME))), schema, set(), warn)
        follow_source(workspace, source, rows, None, force=force, progress=progress, warn=warn)
    if (latest := users.result()) is not None:
        load_from_source(workspace.database, "profile", _profiles(latest.drop_columns(_Latest.TIME), schema.user_id), 0)
    if (latest := clicks.result()) is not None:
        load_from_source(workspace.database, "history", _histories(latest, schema.user_id, schema.ad_id), length)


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


def _select(table: pa.Table, names: Iterable[str]) -> pa.Table:
    found = (find_column(table.column_names, name) for name in names)
    return table.select(list(dict.fromkeys(name for name in found if name)))


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_ROWS):
        yield from batch.to_pylist()


def _profiles(table: pa.Table, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for row in _rows(table):
        yield row.pop(key), {name: _tidy(value) for name, value in row.items() if value is not None}


def _tidy(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else plain(value)


def _histories(clicks: pa.Table, user: str, ad: str) -> Iterator[tuple[str, tuple[list[str], list[float | None]]]]:
    runs = pc.run_end_encode(clicks[user].combine_chunks())
    first = 0
    for user_id, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
        part = clicks.slice(first, end - first)
        yield user_id, (part[ad].to_pylist(), part[_Latest.TIME].to_pylist())
        first = end
