import threading

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from index.catalog import tables
from index.catalog.ads import AdWriter, changed_ads
from index.catalog.database import upsert
from index.errors import DamagedError, UnavailableError
from tests.workspaces import create, opened, write_ads


@pytest.fixture
def workspace(tmp_path):
    create(tmp_path)
    with opened(tmp_path) as workspace:
        yield workspace


def test_the_migrations_make_the_declared_tables(workspace):
    with workspace.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_of_many_rows_with_one_key_the_last_is_stored(workspace):
    rows = [(f"name {number % 120}", str(number)) for number in range(200)]
    with workspace.database.write() as connection:
        upsert(connection, tables.documents, rows)
        stored = dict(connection.execute(sa.select(tables.documents)).all())
    assert {name: value for name, value in stored.items() if name.startswith("name ")} == dict(rows)


def test_a_newer_catalogue_is_refused_by_name(workspace):
    with workspace.database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '99'"))
    with pytest.raises(DamagedError, match="catalogue has format 99"):
        opened(workspace.root)


def test_polls_see_each_commit_at_once_and_outlive_their_connection(workspace):
    database = workspace.database
    before = database.position()
    with database.write() as connection:
        AdWriter(connection).merge([{"id": "first"}])
        assert database.position() == before
    assert database.position() == before + 1
    database._direct.close()
    for number in (2, 3):
        write_ads(workspace, [{"id": number}])
        assert database.position() == before + number
    with database._direct_in_use:
        assert database.position() == before + 3


def test_a_poll_that_fails_says_that_the_catalogue_is_unavailable(workspace):
    with workspace.database.write() as connection:
        tables.counter.drop(connection)
    with pytest.raises(UnavailableError, match="counter"):
        workspace.database.position()


def test_a_later_position_cannot_commit_before_an_earlier_one(workspace):
    later, before = (
        threading.Thread(target=write_ads, args=(workspace, [{"id": "later"}])),
        workspace.database.position(),
    )
    with workspace.database.write() as connection:
        AdWriter(connection).merge([{"id": "earlier"}])
        later.start()
        later.join(0.3)
        assert (later.is_alive(), workspace.database.position()) == (True, before)
    later.join()
    assert [change.ad.id for page in changed_ads(workspace.database, before + 1) for change in page] == ["later"]


def test_a_follower_misses_no_change_of_concurrent_writers(workspace):
    def write(writer):
        for number in range(25):
            write_ads(workspace, [{"id": f"{writer}-{number}"}, {"id": "shared", "fields": {f"{writer}-{number}": 1}}])

    writers = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    for writer in writers:
        writer.start()
    seen, position, running = {}, 0, True
    while running:
        running = any(writer.is_alive() for writer in writers)
        latest = workspace.database.position()
        seen |= {change.ad.id: change.ad for page in changed_ads(workspace.database, position) for change in page}
        position = latest
    assert (len(seen), len(seen["shared"].to_record()["fields"])) == (101, 100)
