"""A campaign's budgets and cap, what it has spent, and the rule by which a click is billed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import next_position, select_by_id, upsert
from index.config import MAX_TOKEN_DAYS

MAX_CAP_IMPRESSIONS = 1_000
MAX_CAP_SECONDS = 90 * 86_400
_BUDGETS_AFTER = sa.select(tables.budgets).where(tables.budgets.c.position > sa.bindparam("after"))
_DAYS_KEPT = MAX_TOKEN_DAYS + 3  # a click may still be billed to any of them, in any time zone


class Budget(NamedTuple):
    """Amounts are in millionths, and None sets no limit."""

    daily_budget: int | None = None
    total_budget: int | None = None
    timezone: str = "UTC"
    pacing: str = "even"
    cap_impressions: int | None = None
    cap_seconds: int | None = None
    number: int = 0  # the campaign's row in a pacer's arrays, which it keeps

    def day_of(self, time: float) -> int:
        """The ordinal of the campaign's own date."""
        return datetime.fromtimestamp(time, ZoneInfo(self.timezone)).toordinal()


NO_BUDGET = Budget()


@dataclass
class Spend:
    total: int = 0
    days: dict[int, int] = field(default_factory=dict)

    def bill(self, price: int, day: int, budget: Budget) -> int:
        """Charge as much of the price as both budgets have left, and return that."""
        spent_that_day, charge = self.days.get(day, 0), price
        if budget.daily_budget is not None:
            charge = min(charge, budget.daily_budget - spent_that_day)
        if budget.total_budget is not None:
            charge = min(charge, budget.total_budget - self.total)
        charge = max(charge, 0)  # a budget may have been lowered below what was spent
        self.total += charge
        self.days[day] = spent_that_day + charge
        return charge


class KnownBudgets:
    """Every campaign's, for one thread."""

    def __init__(self) -> None:
        self._budgets: dict[str, Budget] = {}
        self._position = 0

    def current(self, connection: sa.Connection) -> Mapping[str, Budget]:
        for row in connection.execute(_BUDGETS_AFTER, {"after": self._position}).all():
            self._budgets[row.id] = budget_in(row)
            self._position = max(self._position, row.position)
        return self._budgets


def get_budgets(connection: sa.Connection, campaigns: Collection[str]) -> dict[str, Budget]:
    return {key: budget_in(row) for key, row in select_by_id(connection, tables.budgets, campaigns).items()}


def budget_in(row: Any) -> Budget:
    return Budget._make(row[1:-1])


def put_budget(connection: sa.Connection, campaign: str, now: float, **values: Any) -> None:
    """Set the given values, and keep the others."""
    old = get_budgets(connection, [campaign]).get(campaign, NO_BUDGET)
    new = old._replace(**values)
    if new == old:
        return
    if not new.number:
        new = new._replace(number=(connection.scalar(sa.select(sa.func.max(tables.budgets.c.number))) or 0) + 1)
    upsert(connection, tables.budgets, [(campaign, *new, next_position(connection))])
    old_day, new_day = old.day_of(now), new.day_of(now)
    if old_day != new_day and (spend := get_spend(connection, [campaign]).get(campaign)):
        # Today has another date in the new zone, and must not get its budget a second time.
        spend.days = {day + new_day - old_day: amount for day, amount in spend.days.items()}
        put_spend(connection, {campaign: spend}, next_sequence(connection))


def get_spend(connection: sa.Connection, campaigns: Collection[str]) -> dict[str, Spend]:
    return {key: spend_in(row) for key, row in select_by_id(connection, tables.spend, campaigns).items()}


def spend_in(row: Any) -> Spend:
    return Spend(row.total, msgspec.json.decode(row.days, type=dict[int, int]))


def put_spend(connection: sa.Connection, spent: dict[str, Spend], sequence: int) -> None:
    rows = []
    for campaign, spend in spent.items():
        last = max(spend.days)
        days = msgspec.json.encode({day: amount for day, amount in spend.days.items() if day > last - _DAYS_KEPT})
        rows.append((campaign, spend.total, last, spend.days[last], days.decode(), sequence))
    upsert(connection, tables.spend, rows)


def next_sequence(connection: sa.Connection) -> int:
    """Changes to the ledger are numbered apart from those to ads, since no generation depends on them."""
    connection.exec_driver_sql("UPDATE ledger SET sequence = sequence + 1")
    return latest_sequence(connection)


def latest_sequence(connection: sa.Connection) -> int:
    return connection.exec_driver_sql("SELECT sequence FROM ledger").scalar_one()
