"""Ads and campaigns in the catalogue, and the changes to them since a position."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from index.ads import Ad, Change, merge
from index.catalog import tables
from index.catalog.database import (
    Database,
    chunks,
    get_document,
    next_position,
    pages,
    put_document,
    select_by_id,
    upsert,
)
from towers.errors import InputError

DELETED = "deleted"
_WIDTH = len(Ad._fields)
_ROWS = 20_000


class Campaign(NamedTuple):
    id: str
    status: str = "active"
    bid_multiplier: float = 1.0


class Changed(NamedTuple):
    """An ad's latest state. A deleted one has the status `DELETED`."""

    ad: Ad
    content_position: int


@dataclass
class Counts:
    created: int = 0
    updated: int = 0
    unchanged: int = 0
    deleted: int = 0
    rewritten: int = 0  # of the updated, those with more than a new status or bid


class AdWriter:
    """Changes to ads within one transaction. They all get one position, so readers see all or none."""

    def __init__(self, connection: sa.Connection, dim: int | None = None) -> None:
        """`dim` is the length that a vector must have; by default, that of the first one stored."""
        self.counts = Counts()
        self._connection = connection
        self._position = 0
        self._dim = get_document(connection, "dim") if dim is None else dim

    def merge(self, changes: Iterable[Change], *, replace: bool = False, revive: bool = True) -> list[str]:
        """Merge each change into its ad, or `replace` the ad. Without `revive`, returns the ids that stay deleted."""
        kept_out = []
        for part in chunks(changes, _ROWS):
            stored = select_by_id(self._connection, tables.ads, {change["id"] for change in part})
            written = {}
            for change in part:
                row = stored.get(change["id"])
                if row and row[1] == DELETED and not revive:
                    kept_out.append(change["id"])
                    continue
                old = Ad._make(row[:_WIDTH]) if row and row[1] != DELETED else None
                new = merge(None if replace else old, change)
                if change.get("vector") is not None:
                    self._check_length(new.id, len(change["vector"]) // 4)
                if new == old:
                    self.counts.unchanged += 1
                    continue
                same_content = old is not None and old.content == new.content
                position = self._take_position()
                status_at = row[-3] if row and row[1] == new.status else time.time()
                content_position = row[-1] if row and same_content else position
                stored[new.id] = written[new.id] = (*new, None, False, status_at, position, content_position)
                self.counts.created += old is None
                self.counts.updated += old is not None
                self.counts.rewritten += old is not None and not same_content
            upsert(self._connection, tables.ads, list(written.values()))
        return kept_out

    def delete(self, ids: Iterable[str]) -> None:
        for part in chunks(ids, _ROWS):
            present = [row[0] for row in select_by_id(self._connection, tables.ads, part).values() if row[1] != DELETED]
            position = self._take_position() if present else 0
            rows = [(*Ad(ad_id, DELETED), None, False, time.time(), position, position) for ad_id in present]
            upsert(self._connection, tables.ads, rows)
            self.counts.deleted += len(present)

    def _take_position(self) -> int:
        self._position = self._position or next_position(self._connection)
        return self._position

    def _check_length(self, ad_id: str, length: int) -> None:
        if self._dim is None:
            self._dim = length
            put_document(self._connection, "dim", length)
        if length != self._dim:
            raise InputError(f"ad {ad_id!r}: vector has {length} numbers, and this workspace's have {self._dim}")


def get_ad(connection: sa.Connection, ad_id: str) -> Ad | None:
    return _present(select_by_id(connection, tables.ads, [ad_id]).get(ad_id))


def look_up_ad(database: Database, ad_id: str) -> Ad | None:
    """For the thread that answers requests: it fails rather than wait for a database that is down."""
    return _present(database.look_up(tables.ads, [ad_id]).get(ad_id))


def _present(row: Sequence[Any] | None) -> Ad | None:
    return Ad._make(row[:_WIDTH]) if row and row[1] != DELETED else None


def ad_ids(connection: sa.Connection) -> Sequence[str]:
    return connection.scalars(sa.select(tables.ads.c.id).where(tables.ads.c.status != DELETED)).all()


def count_ads(connection: sa.Connection) -> int:
    return connection.execute(sa.select(sa.func.count()).where(tables.ads.c.status != DELETED)).scalar_one()


def all_ads(database: Database) -> Iterator[list[Ad]]:
    """Every ad, in order of id. One that changes meanwhile comes in either state, and a replay corrects it."""
    for page in pages(database, tables.ads, tables.ads.c.status != DELETED, rows=_ROWS):
        yield [Ad._make(row[:_WIDTH]) for row in page]


def changed_ads(database: Database, after: int) -> Iterator[list[Changed]]:
    query = sa.select(tables.ads).where(tables.ads.c.position > after)
    with database.read() as connection:
        for page in connection.execution_options(yield_per=_ROWS).execute(query).partitions():
            yield [Changed(Ad._make(row[:_WIDTH]), row[-1]) for row in page]


def ads_changed_since(database: Database, position: int) -> bool:
    with database.read() as connection:
        return (
            connection.scalar(sa.select(tables.ads.c.id).where(tables.ads.c.position > position).limit(1)) is not None
        )


def changed_campaigns(database: Database, after: int) -> list[Campaign]:
    with database.read() as connection:
        rows = connection.execute(sa.select(tables.campaigns).where(tables.campaigns.c.position > after))
        return [Campaign(*row[:3]) for row in rows]


def get_campaign(connection: sa.Connection, campaign_id: str) -> Campaign | None:
    """A campaign exists once it is written, or once an ad names it."""
    if row := select_by_id(connection, tables.campaigns, [campaign_id]).get(campaign_id):
        return Campaign(*row[:3])
    named = connection.scalar(sa.select(tables.ads.c.id).where(tables.ads.c.campaign == campaign_id).limit(1))
    return None if named is None else Campaign(campaign_id)


def put_campaign(connection: sa.Connection, campaign_id: str, **values: Any) -> Campaign:
    """Set the given values and keep the others, so that pacing a paused campaign does not start it."""
    row = select_by_id(connection, tables.campaigns, [campaign_id]).get(campaign_id)
    campaign = (Campaign(*row[:3]) if row else Campaign(campaign_id))._replace(**values)
    status_at = row[3] if row and row[1] == campaign.status else time.time()
    upsert(connection, tables.campaigns, [(*campaign, status_at, next_position(connection))])
    return campaign
