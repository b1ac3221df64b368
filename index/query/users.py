"""A request's user: what was sent, laid over what is stored."""

from collections.abc import Sequence
from typing import Any

from index.ads import check_id, check_time
from index.catalog.database import Database
from index.catalog.users import look_up_users
from index.errors import UnavailableError
from index.query.requests import Request, SentUser
from towers.schema import Schema, User

_NOBODY = SentUser({}, [], [])


def user_id(request: Request, schema: Schema) -> str | None:
    value = request.user.fields.get(schema.user_id) if request.user else None
    return None if value in (None, "") else check_id(value, f"user.{schema.user_id}")


def stored_users(database: Database, ids: Sequence[str | None]) -> dict[str, User] | None:
    """Read for each batch and never cached, so an erased user is gone from the next request. None if it cannot be."""
    wanted = {key for key in ids if key is not None}
    if not wanted:
        return {}
    try:
        return look_up_users(database, wanted)
    except UnavailableError:
        return None


def resolve_user(request: Request, stored: User | None, schema: Schema) -> User:
    sent = request.user or _NOBODY
    now = check_time(sent.fields.get(schema.time), f"user.{schema.time}") if schema.time else None
    fields = {name: value for name, value in sent.fields.items() if not _is_missing(value)}
    if stored is None:
        return User(fields, sent.history, sent.times, now)
    return User({**stored.fields, **fields}, [*stored.history, *sent.history], [*stored.times, *sent.times], now)


def _is_missing(value: Any) -> bool:
    """As a rule sees it. Such a value says nothing, so it must not hide the stored one."""
    return value is None or value == "" or (type(value) is list and all(part in (None, "") for part in value))
