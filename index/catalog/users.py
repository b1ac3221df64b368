"""Users' profiles and histories. They live here alone, so that one delete erases them."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from index.ads import MAX_FIELDS
from index.catalog import profiles, tables
from index.catalog.ads import Counts
from index.catalog.database import Database, chunks, pages, select_by_id, upsert
from index.catalog.erasures import erased_among, mark_erased
from index.catalog.profiles import UserRow, digest_of
from towers.errors import InputError
from towers.schema import User

History = tuple[Sequence[str], Sequence[float | None]]
Span = tuple[float, float]
_ROWS = 5_000


class UserChange(NamedTuple):
    """An absent field keeps its value and None clears it. A history of None keeps the stored one."""

    id: str
    fields: Mapping[str, Any]
    history: History | None = None


def get_users(connection: sa.Connection, ids: Iterable[str]) -> dict[str, User]:
    return _known(select_by_id(connection, tables.users, ids))


def look_up_users(database: Database, ids: Collection[str]) -> dict[str, User]:
    """For the thread that answers requests: it fails rather than wait for a database that is down."""
    return _known(database.look_up(tables.users, ids))


def put_user(connection: sa.Connection, user_id: str, user: User) -> None:
    row = UserRow(*select_by_id(connection, tables.users, [user_id]).get(user_id, [user_id]))
    row = profiles.written(row, user.fields, [*row.fields, *user.fields])
    history, erased = to_json([user.history, user.times]).decode(), bool(erased_among(connection, [user_id]))
    upsert(connection, tables.users, [row._replace(history=history, erased=erased, written_at=time.time())])


def merge_users(
    connection: sa.Connection, changes: Iterable[UserChange], counts: Counts, *, create: bool | None
) -> list[str]:
    """Returns the ids that `create` left out. With None, those are the erased ones."""
    skipped, now = [], time.time()
    for part in chunks(changes, _ROWS):
        ids = {change.id for change in part}
        rows = {key: UserRow(*row) for key, row in select_by_id(connection, tables.users, ids).items()}
        erased, written = erased_among(connection, ids), {}
        for change in part:
            row = rows.get(change.id) or UserRow(change.id, erased=change.id in erased)
            is_known = row.profile is not None or row.history is not None
            if not (is_known or create or (create is None and change.id not in erased)):
                skipped.append(change.id)
                continue
            new = _merged(row, change)._replace(written_at=now)
            rows[change.id] = written[change.id] = new
            is_same = is_known and _user(new) == _user(row)
            counts.created += not is_known
            counts.updated += is_known and not is_same
            counts.unchanged += is_same
        upsert(connection, tables.users, list(written.values()))
    return skipped


def _merged(row: UserRow, change: UserChange) -> UserRow:
    before = row.fields
    fields = {name: value for name, value in {**before, **change.fields}.items() if value is not None}
    if len(fields) > max(MAX_FIELDS, len(before)):
        raise InputError(f"a user's fields would number {len(fields):,}, and a user may have at most {MAX_FIELDS}")
    row = profiles.written(row, fields, change.fields)
    return row if change.history is None else row._replace(history=to_json(change.history).decode())


def erase_users(connection: sa.Connection, ids: Iterable[str]) -> int:
    """Only a keyed hash of each id stays, as the note that sources and training must leave this user out.

    Returns how many were stored. The caller flushes the database's log after the commit.
    """
    count = 0
    for part in chunks(dict.fromkeys(ids), _ROWS):
        count += connection.execute(tables.users.delete().where(tables.users.c.id.in_(part))).rowcount
        staged = [f"{kind}:{user_id}" for kind in ("profile", "history") for user_id in part]
        connection.execute(tables.staged.delete().where(tables.staged.c.id.in_(staged)))
        mark_erased(connection, *part)
    return count


def erase_user(database: Database, user_id: str) -> None:
    with database.write() as connection:
        erase_users(connection, [user_id])
    database.flush_log()


def all_users(database: Database, rows: int = _ROWS) -> Iterator[dict[str, User]]:
    """Every user that training may see."""
    for page in pages(database, tables.users, ~tables.users.c.erased, rows=rows):
        yield {row[0]: _user(row) for row in page}


def listed_users(database: Database) -> Iterator[tuple[str, bool]]:
    """The users who have a profile from the source, each with whether it has stopped naming them."""
    for page in pages(
        database, tables.users, tables.users.c.profile_digest.is_not(None), ~tables.users.c.erased, rows=_ROWS
    ):
        yield from ((row.id, row.absent) for row in page)


def follow_profiles(connection: sa.Connection, given: Mapping[str, str | None], *, remove: bool) -> None:
    """Take the source's profiles, as JSON. None is a user who has left it, and keeps theirs unless to `remove`."""
    stored, rows = select_by_id(connection, tables.users, given), []
    for user_id, text in given.items():
        row = UserRow(*stored.get(user_id, [user_id]))
        if text is not None:
            rows.append(profiles.followed(row, text))
        elif user_id in stored:
            rows.append(profiles.removed(row) if remove else row._replace(absent=True))
    upsert(connection, tables.users, rows)


def follow_histories(connection: sa.Connection, given: Mapping[str, str], length: int, rotated: Sequence[Span]) -> None:
    """Take the logs' histories, as JSON. `rotated` are spans of time that one of the logs no longer covers."""
    stored, rows = select_by_id(connection, tables.users, given), []
    for user_id, text in given.items():
        row = UserRow(*stored.get(user_id, [user_id]))
        history = _splice(from_json(row.history or "[[], []]"), from_json(text), length, rotated)
        rows.append(row._replace(history=to_json(history).decode(), history_digest=digest_of(text)))
    upsert(connection, tables.users, rows)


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
