"""The catalogue's tables. A change here needs a migration, and a test compares the two."""

import sqlalchemy as sa

metadata = sa.MetaData()
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")  # in the order of its bytes, as SQLite has it

ads = sa.Table(
    "ads",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("status", sa.Text, nullable=False),  # active, paused, or deleted: a deleted ad keeps its row for replays
    sa.Column("bid", sa.Double, nullable=False),
    sa.Column("advertiser", sa.Text),
    sa.Column("campaign", sa.Text),
    sa.Column("starts_at", sa.Double),
    sa.Column("ends_at", sa.Double),
    sa.Column("targeting", sa.Text),
    sa.Column("fields", sa.Text),
    sa.Column("features", sa.Text),
    sa.Column("vector", sa.LargeBinary),
    sa.Column("position", sa.BigInteger, nullable=False, index=True),  # of its last change
    sa.Column("content_position", sa.BigInteger, nullable=False),  # of its last change to more than status and bid
)

source_ads = sa.Table(
    "source_ads",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    # A JSON list: the ad as the source last gave it. Once it has dropped the ad, an object to merge if it returns.
    sa.Column("record", sa.Text, nullable=False),
)

campaigns = sa.Table(
    "campaigns",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("bid_multiplier", sa.Double, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False, index=True),
)

users = sa.Table(
    "users",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("profile", sa.Text),
    sa.Column("history", sa.Text),  # [[ad, ...], [time, ...]], oldest first
    sa.Column("erased", sa.Boolean, nullable=False),  # sources and training leave this id out for good
    sa.Column("profile_digest", sa.Text),  # of what the sources last gave
    sa.Column("history_digest", sa.Text),
)

counter = sa.Table("counter", metadata, sa.Column("position", sa.BigInteger, nullable=False))

documents = sa.Table(
    "documents",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("record", sa.Text, nullable=False),
)

replicas = sa.Table(
    "replicas",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("seen_at", sa.Double, nullable=False),  # by the database's clock
    sa.Column("record", sa.Text, nullable=False),
)

# One machine leaves the next two empty: it has file locks, and its folder of generations is the list.
leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),  # new each time that the lease is taken
    sa.Column("expires_at", sa.Double, nullable=False),  # by the database's clock
)

generations = sa.Table(
    "generations",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),  # of the manifest's file
    sa.Column("manifest", sa.Text, nullable=False),
    sa.Column("folders", sa.Text, nullable=False),  # a JSON list, since a bucket keeps no empty one
)
