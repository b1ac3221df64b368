"""Catalogue format 2: who owns each value, erasures as keyed hashes, and when a status changed."""

import hashlib
import json
import secrets

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    ordered = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    for table, name in (("ads", "withdrawn"), ("source_ads", "absent"), ("users", "absent")):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    for table in ("ads", "campaigns"):
        op.add_column(table, sa.Column("status_at", sa.Double, nullable=False, server_default="0"))
    op.add_column("ads", sa.Column("vector_model", sa.Text))
    op.add_column("users", sa.Column("overridden", sa.Text))
    op.add_column("users", sa.Column("written_at", sa.Double))
    erasures = op.create_table(
        "erasures", sa.Column("id", ordered, primary_key=True), sa.Column("erased_at", sa.Double, nullable=False)
    )
    op.create_table(
        "staged",
        sa.Column("id", ordered, primary_key=True),
        sa.Column("record", sa.Text),
        sa.Column("vector", sa.LargeBinary),
    )
    in_campaign = sa.text("campaign IS NOT NULL")
    op.create_index("ix_ads_campaign", "ads", ["campaign"], sqlite_where=in_campaign, postgresql_where=in_campaign)
    _hash_erased_ids(op.get_bind(), erasures)
    _mark_withdrawn_ads()
    _mark_own_vectors()
    _read_sources_again(op.get_bind())


def _mark_withdrawn_ads() -> None:
    """Format 1 deleted an ad that left its source, and noted in an object whether it had been paused over HTTP."""
    op.execute(
        "UPDATE ads SET withdrawn = TRUE, status = "
        "(SELECT CASE record WHEN '{}' THEN 'active' ELSE 'paused' END FROM source_ads WHERE source_ads.id = ads.id) "
        "WHERE id IN (SELECT id FROM source_ads WHERE substr(record, 1, 1) = '{') AND status = 'deleted'"
    )
    op.execute("UPDATE source_ads SET record = '[]', absent = TRUE WHERE substr(record, 1, 1) = '{'")


def _mark_own_vectors() -> None:
    """The next build names the active model as theirs. Vectors that a source gives in a model's place suit any."""
    op.execute(
        "UPDATE ads SET vector_model = '' WHERE vector IS NOT NULL AND NOT ("
        "EXISTS (SELECT 1 FROM documents WHERE name = 'dim') AND "
        "EXISTS (SELECT 1 FROM source_ads WHERE source_ads.id = ads.id AND record LIKE '%\"]'))"
    )


def _read_sources_again(connection: sa.Connection) -> None:
    """The next rebuild then learns how their files end, and what they say of the users that a PUT replaced."""
    if stamps := connection.scalar(sa.text("SELECT value FROM documents WHERE name = 'sources'")):
        unread = json.dumps(dict.fromkeys(json.loads(stamps), ""))
        connection.execute(sa.text("UPDATE documents SET value = :unread WHERE name = 'sources'"), {"unread": unread})


def _hash_erased_ids(connection: sa.Connection, erasures: sa.Table) -> None:
    if not (erased := connection.scalars(sa.text("SELECT id FROM users WHERE erased")).all()):
        return
    key = secrets.token_bytes(32)
    connection.execute(sa.text("INSERT INTO documents VALUES ('erasure_key', :key)"), {"key": json.dumps(key.hex())})
    connection.execute(sa.text("INSERT INTO documents VALUES ('unswept_erasure', '1')"))
    marks = (hashlib.blake2b(user_id.encode(), key=key, digest_size=16).hexdigest() for user_id in erased)
    op.bulk_insert(erasures, [{"id": mark, "erased_at": 0} for mark in marks])
    connection.execute(sa.text("DELETE FROM users WHERE erased AND profile IS NULL AND history IS NULL"))
