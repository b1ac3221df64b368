"""Files of ads into the catalogue: a one-time import, or a source that is followed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from index.ads import Ad, Change, difference, merge
from index.catalog import tables
from index.catalog.ads import AdWriter, Counts, ad_ids, count_ads
from index.catalog.database import chunks, select_by_id, upsert
from index.config import Gates
from index.errors import RejectedError
from index.sources.ad_rows import read_ads
from index.workspace import Workspace
from towers.errors import InputError
from towers.progress import Progress
from towers.tables import read_records

_ROWS = 10_000


class _Delta(NamedTuple):
    change: Change
    record: str  # what to remember of the row
    is_new: bool  # to the source


def import_ads(
    workspace: Workspace, source: str, *, prune: bool, dry_run: bool, progress: Progress, warn: Callable[[str], None]
) -> Counts:
    """Merge a file into the catalogue, all or nothing. It is read and checked before other writers have to wait."""
    seen: set[str] = set()
    changes: list[Change] = []
    for part in chunks(
        read_ads(read_records(source, workspace.config.read, note=warn), workspace.schema, seen, warn), _ROWS
    ):
        changes += part
        progress("reading ads", len(changes), 0)
    if prune and not seen:
        raise InputError(f"{source} holds no ads, so --prune would delete them all")
    dim = workspace.vector_length()
    with workspace.database.write() as connection:
        writer = AdWriter(connection, dim)
        writer.merge(changes)
        if prune:
            writer.delete(ad_id for ad_id in ad_ids(connection) if ad_id not in seen)
        if dry_run:
            connection.rollback()
    return writer.counts


def follow_source(
    workspace: Workspace,
    source: str,
    rows: Iterable[Change],
    seen: set[str] | None,
    *,
    force: bool,
    progress: Progress,
) -> None:
    """Apply what changed in a source since it was last read, so that it undoes no pause and no delete.

    `rows` fills `seen` as it is read, and an ad that has left the source is deleted. With no `seen`, none is.
    """
    database, dim = workspace.database, workspace.vector_length()
    with database.read() as connection:
        before = connection.scalars(sa.select(tables.source_ads.c.id)).all()
        total = count_ads(connection)
    deltas: Iterable[_Delta] = _deltas(workspace, rows, progress)
    if total:
        deltas = list(deltas)  # others may be writing, so take the lock only once the file is read
    with database.write() as connection:
        writer = AdWriter(connection, dim)
        for part in chunks(deltas, _ROWS):
            writer.merge(delta.change for delta in part if delta.is_new)
            writer.merge((delta.change for delta in part if not delta.is_new), revive=False)
            upsert(connection, tables.source_ads, [(delta.change["id"], delta.record) for delta in part])
        for gone in chunks((ad_id for ad_id in before if seen is not None and ad_id not in seen), _ROWS):
            writer.delete(gone)
            connection.execute(tables.source_ads.delete().where(tables.source_ads.c.id.in_(gone)))
        if not force:
            _check_shares(source, writer.counts, total, workspace.config.gates)


def _deltas(workspace: Workspace, rows: Iterable[Change], progress: Progress) -> Iterator[_Delta]:
    done = 0
    for part in chunks(rows, _ROWS):
        with workspace.database.read() as connection:
            remembered = select_by_id(connection, tables.source_ads, (change["id"] for change in part))
        for change in part:
            ad = merge(None, change)
            digest = None if ad.vector is None else hashlib.blake2b(ad.vector, digest_size=12).hexdigest()
            record = to_json([*ad[:-1], digest]).decode()
            if ad.id not in remembered:
                yield _Delta({key: value for key, value in change.items() if value is not None}, record, True)
            elif record != remembered[ad.id][1]:
                *old, old_digest = from_json(remembered[ad.id][1])
                old_vector = ad.vector if old_digest == digest else b"another"
                yield _Delta(difference(Ad._make([*old, old_vector]), ad), record, False)
        progress("reading ads", done := done + len(part), 0)


def _check_shares(source: str, counts: Counts, total: int, limits: Gates) -> None:
    for verb, count, setting, share in (
        ("delete", counts.deleted, "max_deleted_share", limits.max_deleted_share),
        ("rewrite", counts.rewritten, "max_rewritten_share", limits.max_rewritten_share),
    ):
        if count > share * total and (count >= limits.min_ads or counts.deleted == total):
            raise RejectedError(
                f"{source} would {verb} {count:,} of {total:,} ads (gates.{setting} is {share}), so nothing of it was "
                "applied; force the rebuild if that is meant"
            )
