"""A catalogue of format 1 on PostgreSQL is migrated to what it becomes on SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config

from index.catalog import database, tables
from index.catalog.erasures import erased_among
from index.config import Fleet
from index.workspace import connect
from tests.fleet.services import needs_services
from tests.test_stored import ARCHIVES, unpack

pytestmark = needs_services


def test_format_1_is_migrated_as_on_one_machine(variables, tmp_path):
    path = unpack(ARCHIVES[0].with_name("followed-1.tar.xz"), tmp_path) / "catalog.db"
    url, settings = variables["ADFRAME_DATABASE_URL"], config.Config()
    settings.set_main_option("script_location", str(Path(database.__file__).with_name("migrations")))
    engine = sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"), poolclass=sa.NullPool)
    with engine.begin() as connection, closing(sqlite3.connect(path)) as stored:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "1")
        stored.row_factory = sqlite3.Row
        for name in ("ads", "source_ads", "campaigns", "users", "documents"):
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            connection.execute(table.insert(), [dict(row) for row in stored.execute(f"SELECT * FROM {name}")])
    found = []
    for catalog in (connect(url, Fleet()), database.Database(f"sqlite:///{path}")):
        with closing(catalog), catalog.read() as connection:
            assert erased_among(connection, ["kept", "erased-person"]) == {"erased-person"}
            migrated = (tables.ads, tables.source_ads, tables.campaigns, tables.users)
            found.append([connection.execute(table.select().order_by(table.c.id)).all() for table in migrated])
    assert found[0] == found[1]
    assert [ad.id for ad in found[0][0] if ad.withdrawn] == ["a6", "a7"]
