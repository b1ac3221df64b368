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
    _hash_erased_ids(op.get_bind(), erasures)


def _hash_erased_ids(connection: sa.Connection, erasures: sa.Table) -> None:
    if not (erased := connection.scalars(sa.text("SELECT id FROM users WHERE erased")).all()):
        return
    key = secrets.token_bytes(32)
    connection.execute(sa.text("INSERT INTO documents VALUES ('erasure_key', :key)"), {"key": json.dumps(key.hex())})
    connection.execute(sa.text("INSERT INTO documents VALUES ('unswept_erasure', '1')"))
    marks = (hashlib.blake2b(user_id.encode(), key=key, digest_size=16).hexdigest() for user_id in erased)
    op.bulk_insert(erasures, [{"id": mark, "erased_at": 0} for mark in marks])
    connection.execute(sa.text("DELETE FROM users WHERE erased AND profile IS NULL AND history IS NULL"))
