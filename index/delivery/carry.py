"""What a restored catalogue takes from the ledger that it replaces, so that no money is spent or billed twice."""

import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, pages, select_by_id, upsert
from index.catalog.erasures import erased_among
from index.delivery.budgets import get_spend, next_sequence, put_spend, spend_in

_ROWS = 5_000
_LOG = (tables.batches, tables.totals, tables.viewers, tables.traffic)


def carry_spend(current: Database, restored: Database) -> int:
    """Each campaign keeps the greater of the two amounts, for each day and in all. Returns how many rose."""
    count = 0
    for page in pages(current, tables.spend, rows=_ROWS):
        with restored.write() as connection:
            old, risen = get_spend(connection, [row.id for row in page]), {}
            for row in page:
                spend = spend_in(row)
                if before := old.get(row.id):
                    spend.total = max(spend.total, before.total)
                    spend.days |= {day: max(amount, spend.days.get(day, 0)) for day, amount in before.days.items()}
                if spend != before:
                    risen[row.id] = spend
            if risen:
                put_spend(connection, risen, next_sequence(connection))
        count += len(risen)
    return count


def carry_events(current: Database, restored: Database) -> int:
    """The later of the two logs stays whole. Returns how many batches that adds.

    The log of an unrelated catalogue, which has another key, replaces only an empty one.
    """
    with current.read() as origin, restored.read() as target:
        now, old = (connection.execute(sa.select(tables.ledger)).one() for connection in (origin, target))
    is_later = now.sequence > old.sequence and (now.token_key == old.token_key or not old.sequence)
    with restored.write() as connection:
        if is_later:
            for table in _LOG:
                connection.execute(table.delete())
                for page in pages(current, table, rows=tables.page_rows(table)):
                    upsert(connection, table, [tuple(row) for row in page])
            upsert(connection, tables.ledger, [tuple(now)])
            connection.execute(tables.ledger.update().values(horizon=max(now.horizon, old.horizon)))
    return now.sequence - old.sequence if is_later else 0


def unlink_erased(restored: Database) -> None:
    """Once it has the erasures and the log that it will keep, each of which may come from either side."""
    viewers = tables.viewers
    for page in pages(restored, viewers, rows=_ROWS):
        with restored.write() as connection:
            erased = erased_among(connection, [row.id for row in page])
            connection.execute(viewers.delete().where(viewers.c.id.in_(erased)))


def carry_receipts(current: Database, restored: Database) -> None:
    """Those of both stay."""
    ledger = tables.ledger
    with current.read() as origin, restored.write() as connection:
        horizon = origin.execute(sa.select(ledger.c.horizon)).scalar_one()
        connection.execute(ledger.update().where(ledger.c.horizon < horizon).values(horizon=horizon))
    for page in pages(current, tables.receipts, rows=_ROWS):
        with restored.write() as connection:
            old, rows = select_by_id(connection, tables.receipts, [row.id for row in page]), []
            for row in page:
                _, _, shown, click = old.get(row.id, row)
                rows.append((row.id, row.position, bool(row.shown or shown), row.click or click))
            upsert(connection, tables.receipts, rows)
