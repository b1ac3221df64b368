"""Bringing the catalogue up to date with the sources that have changed."""

import hashlib

from index.ads import check_ad
from index.catalog.database import put_document
from index.catalog.users import clear_profiles_not_in, load_from_source
from index.sources.ad_rows import read_ads
from index.sources.ads import follow_source
from index.sources.log_sync import sync_log
from index.sources.reading import Warn, profiles, read_users, rows_of
from index.sources.supplied import read_lines
from index.workspace import Workspace
from towers.errors import InputError
from towers.progress import Progress
from towers.tables import fingerprint, read_records

_DOCUMENT = "sources"


def source_stamps(workspace: Workspace) -> dict[str, str]:
    """For each source of the catalogue, a digest that changes with its files and with the settings that read them."""
    config, sources = workspace.config, workspace.config.sources
    settings = config.model_dump_json(include={"columns", "fields", "read"}) + repr(sources.ad_columns)
    named = {"ads": sources.ads or sources.ad_ids, "users": sources.users, "events": sources.events}
    prints = {name: fingerprint(workspace.locate(source)) for name, source in named.items() if source}
    if sources.interactions:  # a history merges the two logs, so they are read as one source
        own = fingerprint(workspace.locate(sources.interactions)), config.interaction_columns
        prints["events"] = repr((prints.get("events"), *own))
    return {name: hashlib.sha256(f"{found}{settings}".encode()).hexdigest() for name, found in prints.items()}


def changed_sources(workspace: Workspace) -> dict[str, str]:
    last = workspace.database.document(_DOCUMENT) or {}
    return {name: stamp for name, stamp in source_stamps(workspace).items() if last.get(name) != stamp}


def sync_sources(workspace: Workspace, *, force: bool, progress: Progress, warn: Warn) -> None:
    """The caller holds `workspace.building()`. Reading a source twice does no harm, so a crash here needs no repair."""
    for name, stamp in changed_sources(workspace).items():
        last = workspace.database.document(_DOCUMENT) or {}
        if name == "ads":
            _sync_ads(workspace, force, progress, warn)
        elif name == "users":
            _sync_users(workspace, progress, warn)
        else:
            sync_log(workspace, force, progress, warn, is_first=name not in last)
        with workspace.database.write() as connection:
            put_document(connection, _DOCUMENT, {**last, name: stamp})


def _sync_ads(workspace: Workspace, force: bool, progress: Progress, warn: Warn) -> None:
    """A table of ads alone says which ads exist: an id that only has a vector has no targeting yet, and must wait."""
    sources = workspace.config.sources
    source = workspace.locate(sources.ads or sources.ad_ids or "")
    seen: set[str] = set()
    if sources.ads:
        rows = read_ads(
            read_records(source, workspace.config.read_options("ads"), note=warn), workspace.schema, seen, warn
        )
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
    for table in read_users(workspace, warn):
        if table[key].null_count:
            raise InputError(f"{workspace.locate(source)}: {table[key].null_count:,} rows have no {key}")
        present.update(table[key].to_pylist())
        load_from_source(workspace.database, "profile", profiles(rows_of(table), key), 0)
        progress("reading users", rows := rows + len(table), 0)
    if rows > len(present):
        warn(f"{source}: {rows - len(present):,} rows repeat an earlier {key}; the last row of each is used")
    clear_profiles_not_in(workspace.database, present)
