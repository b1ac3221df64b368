"""How many recommendations are asked for in each hour, from which even pacing learns the shape of a day.

Impressions would not do: where budgets bind, they have the shape that pacing gave them.
"""

from collections.abc import Mapping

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


def daily_shape(database: Database, now: float) -> np.ndarray:
    """The share of a day's requests in each hour of UTC, over the latest whole days. Flat until there is one."""
    with database.read() as connection:
        counts = _counts(connection)
    this_hour = int(now // HOUR)
    days = min(_DAYS, (this_hour - min(counts, default=this_hour)) // 24)
    shape = np.zeros(24)
    for hour in range(this_hour - 24 * days, this_hour):
        shape[hour % 24] += counts.get(hour, 0)
    if not shape.any():
        return np.full(24, 1 / 24)
    return (1 - _FLAT_SHARE) * shape / shape.sum() + _FLAT_SHARE / 24


def share_between(shape: np.ndarray, start: float, end: float) -> float:
    """The requests that are expected between two moments, as a share of those of 24 hours."""
    passed = np.concatenate([[0], shape.cumsum()])
    days, seconds = np.divmod([start, end], 24 * HOUR)
    first, last = days + np.interp(seconds / HOUR, np.arange(25), passed)
    return float(last - first)


def _counts(connection: sa.Connection) -> dict[int, int]:
    return {row.id: row.requests for row in connection.execute(sa.select(tables.traffic))}
