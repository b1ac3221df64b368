"""Catalogue format 3: the ledger of events, with campaigns' budgets and spend."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    ordered = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    numbered = sa.BigInteger().with_variant(sa.Integer, "sqlite")

    def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names]

    ledger = op.create_table(
        "ledger",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *required(sa.Text, "token_key"),
        *required(sa.BigInteger, "sequence", "folded", "horizon"),
    )
    op.bulk_insert(ledger, [{"id": 1, "token_key": secrets.token_hex(32), "sequence": 0, "folded": 0, "horizon": 0}])
    op.create_table(
        "budgets",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("daily_budget", sa.BigInteger),
        sa.Column("total_budget", sa.BigInteger),
        *required(sa.Text, "timezone", "pacing"),
        sa.Column("cap_impressions", sa.Integer),
        sa.Column("cap_seconds", sa.Integer),
        sa.Column("number", sa.Integer, nullable=False, index=True),
        sa.Column("position", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "spend",
        sa.Column("id", ordered, primary_key=True),
        *required(sa.BigInteger, "total", "last_day", "on_last_day"),
        *required(sa.Text, "days"),
        sa.Column("sequence", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "receipts",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("position", sa.Integer),
        *required(sa.Boolean, "shown"),
        sa.Column("click", sa.Text),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "viewers",
        sa.Column("id", ordered, primary_key=True),
        *required(sa.LargeBinary, "key"),
        sa.Column("seen", sa.Text),
        *required(sa.Double, "written_at"),
    )
    op.create_table(
        "batches",
        sa.Column("id", numbered, primary_key=True, autoincrement=False),
        *required(sa.Double, "stored_at"),
        *required(sa.Integer, "events"),
        *required(sa.LargeBinary, "expected", "entries"),
    )
    op.create_table(
        "totals",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("hour", sa.Integer, nullable=False, index=True),
        *required(sa.Integer, "size"),
        *required(sa.LargeBinary, "sums"),
    )
    op.create_table(
        "traffic",
        sa.Column("id", numbered, primary_key=True, autoincrement=False),
        *required(sa.BigInteger, "requests"),
    )
