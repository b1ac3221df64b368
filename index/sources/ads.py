"""Files of ads into the catalogue: a one-time import, or a source that is followed."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from index.ads import Ad, Change, difference, merge
from index.catalog import tables
from index.catalog.ads import DELETED, AdWriter, Counts, ad_ids, count_ads
from index.catalog.database import chunks, select_by_id, upsert
from index.config import Gates
from index.errors import RejectedError
from index.sources.ad_rows import read_ads
from index.workspace import Workspace
from towers.errors import InputError
from towers.progress import Progress
from towers.tables import read_records

_ROWS = 10_000
_RESTRICTIONS = ("targeting", "status", "starts_at", "ends_at", "campaign")  # the keys that can keep an ad out


class _Delta(NamedTuple):
    change: Change
    record: str  # what to remember of the row
    is_new: bool  # the source did not name this ad the last time
    returns: bool = False  # it did earlier, and then deleted the ad by dropping it


def import_ads(
    workspace: Workspace, source: str, *, prune: bool, dry_run: bool, progress: Progress, warn: Callable[[str], None]
) -> Counts:
    """Merge a file into the catalogue, all or nothing. It is read and checked before other writers have to wait."""
    seen: set[str] = set()
    changes: list[Change] = []
    for part in chunks(
        read_ads(read_records(source, workspace.config.read_options("ads"), note=warn), workspace.schema, seen, warn),
        _ROWS,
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
    warn: Callable[[str], None],
) -> None:
    """Apply what changed in a source since it was last read, so that it undoes no pause and no delete.

    `rows` fills `seen` as it is read, and an ad that has left the source is deleted. With no `seen`, none is.
    """
    database, dim, limits = workspace.database, workspace.vector_length(), workspace.config.gates
    with database.read() as connection:
        listed = sa.select(tables.source_ads.c.id).where(tables.source_ads.c.record.startswith("["))
        before, total = connection.scalars(listed).all(), count_ads(connection)
    keys: set[str] = set()
    deltas: Iterable[_Delta] = _deltas(workspace, rows, keys, progress)
    if total:
        deltas = list(deltas)  # others may be writing, so take the lock only once the file is read
        if not force:
            _check_restrictions(source, deltas, keys, limits)
    kept_out: list[str] = []
    with database.write() as connection:
        writer = AdWriter(connection, dim)
        for part in chunks(deltas, _ROWS):
            writer.merge(delta.change for delta in part if delta.returns)
            kept_out += writer.merge((d.change for d in part if d.is_new and not d.returns), revive=False)
            writer.merge((delta.change for delta in part if not delta.is_new), revive=False)
            upsert(connection, tables.source_ads, [(delta.change["id"], delta.record, False) for delta in part])
        for gone in chunks((ad_id for ad_id in before if seen is not None and ad_id not in seen), _ROWS):
            _withdraw(connection, writer, gone)
        if not force:
            _check_shares(source, writer.counts, total, limits)
    if kept_out and seen is not None:
        warn(
            f"{len(kept_out):,} new ads of {source}, such as {kept_out[0]!r}, were deleted earlier and stay so; "
            "`adframe ads import` or a PUT brings them back"
        )


def _deltas(workspace: Workspace, rows: Iterable[Change], keys: set[str], progress: Progress) -> Iterator[_Delta]:
    """Adds to `keys` those that any row has, even as null."""
    done = 0
    for part in chunks(rows, _ROWS):
        with workspace.database.read() as connection:
            remembered = select_by_id(connection, tables.source_ads, (change["id"] for change in part))
        for change in part:
            keys.update(change)
            ad = merge(None, change)
            digest = None if ad.vector is None else hashlib.blake2b(ad.vector, digest_size=12).hexdigest()
            record = to_json([*ad[:-1], digest]).decode()
            last = remembered[ad.id][1] if ad.id in remembered else None
            if last is None:
                yield _Delta(_first_word(change), record, is_new=True)
            elif not last.startswith("["):
                yield _Delta(_first_word(change) | from_json(last), record, is_new=True, returns=True)
            elif record != last:
                *old, old_digest = from_json(last)
                old_vector = ad.vector if old_digest == digest else b"another"
                yield _Delta(difference(Ad._make([*old, old_vector]), ad), record, is_new=False)
        progress("reading ads", done := done + len(part), 0)


def _first_word(change: Change) -> Change:
    """The catalogue may have the ad already, and know better: a first row clears nothing and ends no pause."""
    return {key: value for key, value in change.items() if value is not None and (key, value) != ("status", "active")}


def _withdraw(connection: sa.Connection, writer: AdWriter, ids: Sequence[str]) -> None:
    """Delete ads that left the source. A row that is missing from one export must not end a pause or a delete."""
    stored, remembered = (select_by_id(connection, table, ids) for table in (tables.ads, tables.source_ads))
    notes = []
    for ad_id, (_, status, *_) in stored.items():
        if status != DELETED:
            paused_here = status == "paused" and from_json(remembered[ad_id][1])[1] != "paused"
            notes.append((ad_id, '{"status":"paused"}' if paused_here else "{}", True))
    writer.delete(ids)
    connection.execute(tables.source_ads.delete().where(tables.source_ads.c.id.in_(ids)))
    upsert(connection, tables.source_ads, notes)


def _check_restrictions(source: str, deltas: Iterable[_Delta], keys: set[str], limits: Gates) -> None:
    """An export that lost or renamed a column would free every ad that it restricts, however small their share."""
    absent = [key for key in _RESTRICTIONS if key not in keys]
    freed = Counter(key for delta in deltas if not delta.is_new for key in absent if key in delta.change)
    for key, count in freed.items():
        if count >= limits.min_ads:
            raise RejectedError(
                f"{source} no longer has {key!r}, which {count:,} of its ads had, so nothing of it was applied; "
                "force the rebuild if that is meant"
            )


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
