"""A copy of the catalogue at one instant, as a SQLite file, made while others write."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, keep_private, upsert
from towers.progress import Progress

_OF_THE_PROCESSES = (tables.replicas, tables.leases, tables.generations)  # a folder of generations is its own list


@contextlib.contextmanager
def private_catalog(path: Path) -> Iterator[Database]:
    """A catalogue that no other process uses. After the block it is one file."""
    try:
        with contextlib.closing(Database(sa.URL.create("sqlite", database=str(path)))) as database:
            yield database
    finally:
        Path(f"{path}-lock").unlink(missing_ok=True)


def snapshot(database: Database, path: Path, progress: Progress) -> None:
    """It holds no free page and no stale copy of a row, so nothing of a user who was erased before."""
    keep_private(path)
    if not database.remote:
        progress("copying the catalogue", 0, 0)
        with database.read() as connection:  # SQLite's own `backup` would start again at every write by another
            connection.exec_driver_sql("VACUUM INTO ?", (str(path.absolute()),))
    with private_catalog(path) as copy:
        if database.remote:
            _copy_rows(database, copy, progress)
        with copy.write() as connection:
            connection.execute(tables.replicas.delete())


def _copy_rows(database: Database, copy: Database, progress: Progress) -> None:
    with database.read() as origin:
        origin.execution_options(isolation_level="REPEATABLE READ")
        position = origin.scalar(sa.select(tables.counter.c.position))
        for table in tables.metadata.sorted_tables:
            if table is tables.counter or table in _OF_THE_PROCESSES:
                continue
            done = 0
            options = {"yield_per": tables.page_rows(table)}
            for page in origin.execute(sa.select(table), execution_options=options).partitions():
                with copy.write() as connection:
                    upsert(connection, table, [tuple(row) for row in page])
                progress(f"copying {table.name}", done := done + len(page), 0)
    with copy.write() as connection:
        connection.execute(tables.counter.update().values(position=position))
