"""Users' profiles and histories. They live here alone, so that one delete erases them."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from index.catalog import tables
from index.catalog.database import Database, chunks, pages, select_by_id, upsert
from index.catalog.erasures import erased_among, mark_erased
from towers.schema import User

History = tuple[Sequence[str], Sequence[float | None]]
Span = tuple[float, float]
_ROWS = 5_000


class _Row(NamedTuple):
    id: str
    profile: str | None = None
    history: str | None = None
    erased: bool = False
    profile_digest: str | None = None
    history_digest: str | None = None
    overridden: str | None = None
    absent: bool = False
    written_at: float | None = None


def get_users(connection: sa.Connection, ids: Iterable[str]) -> dict[str, User]:
    return _known(select_by_id(connection, tables.users, ids))


def look_up_users(database: Database, ids: Collection[str]) -> dict[str, User]:
    """For the thread that answers requests: it fails rather than wait for a database that is down."""
    return _known(database.look_up(tables.users, ids))


def put_user(connection: sa.Connection, user_id: str, user: User) -> None:
    row = _Row(*select_by_id(connection, tables.users, [user_id]).get(user_id, [user_id]))
    history = to_json([user.history, user.times]).decode()
    row = row._replace(erased=bool(erased_among(connection, [user_id])), written_at=time.time())
    upsert(connection, tables.users, [row._replace(profile=to_json(user.fields).decode(), history=history)])


def erase_user(database: Database, user_id: str) -> None:
    """Only a keyed hash of the id stays, as the note that sources and training must leave this user out."""
    with database.write() as connection:
        connection.execute(tables.users.delete().where(tables.users.c.id == user_id))
        staged = [f"{part}:{user_id}" for part in ("profile", "history")]
        connection.execute(tables.staged.delete().where(tables.staged.c.id.in_(staged)))
        mark_erased(connection, user_id)
    database.flush_log()


def all_users(database: Database, rows: int = _ROWS) -> Iterator[dict[str, User]]:
    """Every user that training may see."""
    for page in pages(database, tables.users, ~tables.users.c.erased, rows=rows):
        yield {row[0]: _user(row) for row in page}


def load_from_source(
    database: Database,
    part: Literal["profile", "history"],
    values: Iterable[tuple[str, Any]],
    history_length: int,
    rotated: Sequence[Span] = (),
) -> None:
    """Store the profiles or histories that differ from what the source gave before. `rotated` are spans of time that
    one of the logs behind the histories no longer covers.

    Each chunk is a transaction of its own, so that a pause never waits behind a million users.
    """
    for chunk in chunks(values, _ROWS):
        with database.write() as connection:
            stored = select_by_id(connection, tables.users, [user_id for user_id, _ in chunk])
            erased = erased_among(connection, (user_id for user_id, _ in chunk))
            written = []
            for user_id, value in dict(chunk).items():  # of two rows for one user, the last counts
                row = _Row(*stored.get(user_id, [user_id]))
                digest = hashlib.blake2b(text := to_json(value), digest_size=12).hexdigest()
                if user_id in erased or digest == getattr(row, f"{part}_digest"):
                    continue
                if part == "profile":
                    written.append(row._replace(profile=text.decode(), profile_digest=digest))
                else:
                    history = _splice(from_json(row.history or "[[], []]"), value, history_length, rotated)
                    written.append(row._replace(history=to_json(history).decode(), history_digest=digest))
            upsert(connection, tables.users, written)


def clear_profiles_not_in(database: Database, present: set[str]) -> None:
    """Forget the profiles that came from the source and are no longer in it."""
    for page in pages(database, tables.users, tables.users.c.profile_digest.is_not(None), rows=_ROWS):
        if gone := [row[0] for row in page if row[0] not in present]:
            with database.write() as connection:
                cleared = tables.users.update().values(profile=None, profile_digest=None)
                connection.execute(cleared.where(tables.users.c.id.in_(gone)))


def _splice(stored: History, source: History, length: int, rotated: Sequence[Span]) -> History:
    """The source speaks for the span of time that it covers. Stored entries before and after that span stay.

    So do those within it that may have come from the part of one log that was rotated away, while the other was not.
    """
    times = [time for time in source[1] if time is not None]
    timed = [(ad, time) for ad, time in zip(*stored, strict=True) if time is not None] if times else []
    first, last = min(times, default=0), max(times, default=0)
    covered = list(zip(*source, strict=True))
    kept: Counter[tuple[str, float | None]] = Counter(
        (ad, time) for ad, time in timed if first <= time <= last and any(start <= time < end for start, end in rotated)
    )
    if kept:
        covered += (kept - Counter(covered)).elements()
        covered.sort(key=lambda entry: -math.inf if entry[1] is None else entry[1])
    entries = [
        *(entry for entry in timed if entry[1] < first),
        *covered,
        *(entry for entry in timed if entry[1] > last),
    ][-length:]
    return [ad for ad, _ in entries], [time for _, time in entries]


def _known(rows: Mapping[str, Sequence[Any]]) -> dict[str, User]:
    return {key: _user(row) for key, row in rows.items() if row[1] is not None or row[2] is not None}


def _user(row: Sequence[Any]) -> User:
    profile: Mapping[str, Any] = from_json(row[1] or "{}")
    history, times = from_json(row[2]) if row[2] else ([], [])
    return User(profile, history, times)
