"""How many recommendations are asked for in each hour, from which even pacing learns the shape of a day.

Impressions would not do: where budgets bind, they have the shape that pacing gave them.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, upsert

HOUR = 3_600
_DAYS = 7
_FLAT_SHARE = 0.02  # so that no hour of the day is without budget


def count_requests(database: Database, by_hour: Mapping[int, int]) -> None:
    """Hours count from the epoch."""
    traffic = tables.traffic
    with database.write() as connection:
        before = _counts(connection)
        upsert(connection, traffic, [(hour, before.get(hour, 0) + count) for hour, count in by_hour.items()])
        connection.execute(traffic.delete().where(traffic.c.id < max(by_hour) - 24 * (_DAYS + 1)))


def recent_requests(database: Database, now: float) -> dict[int, int]:
    """For each hour of the latest whole days. Empty until there has been one."""
    with database.read() as connection:
        counts = _counts(connection)
    this_hour = int(now // HOUR)
    days = min(_DAYS, (this_hour - min(counts, default=this_hour)) // 24)
    return {hour: counts.get(hour, 0) for hour in range(this_hour - 24 * days, this_hour)}


def forecast(recent: Mapping[int, int], zone: ZoneInfo, hours: Iterable[int]) -> np.ndarray:
    """Each hour's share of a day's requests. It goes by the zone's clock, as people do when that changes."""

    def by_the_clock(hours: Iterable[int]) -> list[int]:
        return [datetime.fromtimestamp(hour * HOUR, zone).hour for hour in hours]

    shape = np.ones(24)
    if any(recent.values()):
        earlier = by_the_clock(recent)
        shape = np.bincount(earlier, list(recent.values()), 24) / np.bincount(earlier, minlength=24).clip(1)
    return ((1 - _FLAT_SHARE) * shape / shape.sum() + _FLAT_SHARE / 24)[by_the_clock(hours)]


def _counts(connection: sa.Connection) -> dict[int, int]:
    return {row.id: row.requests for row in connection.execute(sa.select(tables.traffic))}
