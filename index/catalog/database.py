"""The connection to the catalogue: transactions, migrations, and small named documents."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from index.catalog import tables
from index.errors import DamagedError, UnavailableError

FORMAT = 1
_WRITE_WAIT_SECONDS = 60  # an import holds the write lock until all of it is stored
_IDS_A_QUERY = 10_000
T = TypeVar("T")


class Database:
    """Writers take turns, so positions are handed out in commit order and a reader never skips a change."""

    def __init__(self, url: str | sa.URL) -> None:
        self._engine = sa.create_engine(url, pool_size=8, max_overflow=-1)
        self._sqlite = self._engine.dialect.name == "sqlite"
        if self._sqlite:
            sa.event.listen(self._engine, "connect", _configure_sqlite)
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (sa.exc.OperationalError, sa.exc.InterfaceError) as error:
            raise UnavailableError(f"the catalogue cannot be used now: {error.orig}") from error

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that is the only writer, and is on the disk when the block ends."""
        with self.read() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._sqlite else "SELECT pg_advisory_xact_lock(1)")
            yield connection
            connection.commit()

    def position(self) -> int:
        """The sequence number of the latest change to an ad or a campaign."""
        with self.read() as connection:
            return connection.execute(sa.select(tables.counter.c.position)).scalar_one()

    def document(self, name: str) -> Any:
        with self.read() as connection:
            return get_document(connection, name)

    def flush_log(self) -> None:
        """Empty SQLite's write-ahead log, which still holds the pages of what was just erased."""
        if self._sqlite:
            with self.read() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout = 200")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_WRITE_WAIT_SECONDS * 1000}")

    def _migrate(self) -> None:
        try:
            with self.read() as connection:
                known = sa.inspect(connection).has_table("alembic_version")
                found = int(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or 0) if known else 0
        except sa.exc.DatabaseError as error:
            raise DamagedError(f"the catalogue {self._engine.url.database} cannot be read: {error.orig}") from error
        if found > FORMAT:
            raise DamagedError(
                f"the catalogue has format {found}, and this release reads up to {FORMAT}: upgrade adframe"
            )
        if found < FORMAT:
            from alembic import command, config

            settings = config.Config()
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            with self.write() as connection:
                settings.attributes["connection"] = connection
                command.upgrade(settings, "head")


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # `write` begins transactions itself
    for pragma in (
        f"busy_timeout = {_WRITE_WAIT_SECONDS * 1000}",
        "journal_mode = WAL",
        "synchronous = FULL",
        "secure_delete = ON",
        "cache_size = -65536",
        "journal_size_limit = 67108864",
    ):
        connection.execute(f"PRAGMA {pragma}")


def next_position(connection: sa.Connection) -> int:
    column = tables.counter.c.position
    return connection.execute(tables.counter.update().values(position=column + 1).returning(column)).scalar_one()


def get_document(connection: sa.Connection, name: str) -> Any:
    value = connection.scalar(sa.select(tables.documents.c.value).where(tables.documents.c.name == name))
    return None if value is None else from_json(value)


def put_document(connection: sa.Connection, name: str, value: Any) -> None:
    upsert(connection, tables.documents, [(name, to_json(value).decode())])


def upsert(connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert or replace whole rows, given in column order, at the driver's own speed."""
    if not rows:
        return
    key, *others = (column.name for column in table.columns)
    marks = ", ".join([_mark(connection)] * len(table.columns))
    updates = ", ".join(f"{name} = excluded.{name}" for name in others)
    connection.exec_driver_sql(
        f"INSERT INTO {table.name} ({key}, {', '.join(others)}) VALUES ({marks}) "
        f"ON CONFLICT ({key}) DO UPDATE SET {updates}",
        list(rows),
    )


def select_by_id(connection: sa.Connection, table: sa.Table, ids: Iterable[str]) -> dict[str, Any]:
    """The whole rows that have these ids."""
    found: dict[str, Any] = {}
    names = ", ".join(column.name for column in table.columns)
    for part in chunks(ids, _IDS_A_QUERY):
        query = f"SELECT {names} FROM {table.name} WHERE id IN ({', '.join([_mark(connection)] * len(part))})"
        found.update((row[0], row) for row in connection.exec_driver_sql(query, tuple(part)).all())
    return found


def pages(database: Database, table: sa.Table, *conditions: Any, rows: int) -> Iterator[Sequence[Any]]:
    """A table in order of id, in short reads that keep no snapshot open."""
    query = sa.select(table).where(*conditions).order_by(table.c.id).limit(rows)
    following = query
    while True:
        with database.read() as connection:
            page = connection.execute(following).all()
        if page:
            yield page
        if len(page) < rows:
            return
        following = query.where(table.c.id > page[-1][0])


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while part := list(itertools.islice(iterator, size)):
        yield part


def _mark(connection: sa.Connection) -> str:
    return "?" if connection.dialect.paramstyle == "qmark" else "%s"
