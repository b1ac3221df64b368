"""How many recommendations are asked for in each hour, from which even pacing learns the shape of a day.

Impressions would not do: where budgets bind, they have the shape that pacing gave them.
"""

from collections import Counter
from collections.abc import Mapping

import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, upsert
from index.catalog.histories import read_history

HOUR = 3_600
_DAYS = 7
_TRICKLE = 0.01  # of the busiest hour's requests
_SAMPLED_USERS, _SAMPLED_EVENTS = 2_000, 20
_LOGGED_HOURS = 2_000


def count_requests(database: Database, by_hour: Mapping[int, int]) -> None:
    """Hours count from the epoch."""
    traffic = tables.traffic
    with database.write() as connection:
        before = _counts(connection)
        upsert(connection, traffic, [(hour, before.get(hour, 0) + count) for hour, count in by_hour.items()])
        connection.execute(traffic.delete().where(traffic.c.id < max(by_hour) - 24 * (_DAYS + 1)))


def recent_requests(database: Database, now: float) -> dict[int, int]:
    """For each hour that has ended since traffic began, up to a week's. Trying a server out does not begin it."""
    with database.read() as connection:
        counts = _counts(connection)
    this_hour, least = int(now // HOUR), _TRICKLE * max(counts.values(), default=0)
    began = min((hour for hour, count in counts.items() if count >= least), default=this_hour)
    return {hour: counts.get(hour, 0) for hour in range(max(began, this_hour - 24 * _DAYS), this_hour)}


def logged_events(database: Database, before: float) -> dict[int, int]:
    """For each of the latest hours that have any, the clicks and interactions in a sample of the users' histories."""
    with database.read() as connection:
        histories = connection.scalars(sa.select(tables.users.c.history).limit(_SAMPLED_USERS)).all()
    times = (time for history in histories for time in read_history(history)[1][-_SAMPLED_EVENTS:])
    counts = Counter(int(time // HOUR) for time in times if time and 0 < time < before)
    return dict(sorted(counts.items())[-_LOGGED_HOURS:])


def _counts(connection: sa.Connection) -> dict[int, int]:
    return {row.id: row.requests for row in connection.execute(sa.select(tables.traffic))}
