"""Catalogue format 1."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    ordered = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "ads",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("bid", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("advertiser", "campaign")),
        *(sa.Column(name, sa.Double) for name in ("starts_at", "ends_at")),
        *(sa.Column(name, sa.Text) for name in ("targeting", "fields", "features")),
        sa.Column("vector", sa.LargeBinary),
        sa.Column("position", sa.BigInteger, nullable=False, index=True),
        sa.Column("content_position", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "source_ads", sa.Column("id", ordered, primary_key=True), sa.Column("record", sa.Text, nullable=False)
    )
    op.create_table(
        "campaigns",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("bid_multiplier", sa.Double, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "users",
        sa.Column("id", ordered, primary_key=True),
        *(sa.Column(name, sa.Text) for name in ("profile", "history")),
        sa.Column("erased", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("profile_digest", "history_digest")),
    )
    counter = op.create_table("counter", sa.Column("position", sa.BigInteger, nullable=False))
    op.bulk_insert(counter, [{"position": 0}])
    op.create_table(
        "documents", sa.Column("name", sa.Text, primary_key=True), sa.Column("value", sa.Text, nullable=False)
    )
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "generations",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("format", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("checksum", "manifest", "folders")),
    )
