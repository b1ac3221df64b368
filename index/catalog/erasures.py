"""The marks that keep erased users out. A mark is a keyed hash of the id, so it can be tested and cannot be read."""

import hashlib
import secrets
import time
from collections.abc import Iterable

import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database, get_document, put_document, select_by_id, upsert

KEY = "erasure_key"  # the document of the key, in hex. The first erasure makes it
UNSWEPT = "unswept_erasure"  # a document that each erasure changes, and that `Sweeper` removes


class Erasures:
    """The marks as they are now, for testing many ids."""

    def __init__(self, database: Database) -> None:
        with database.read() as connection:
            self._marks = set(connection.scalars(sa.select(tables.erasures.c.id)))
            self._key = bytes.fromhex(get_document(connection, KEY) or "")

    def __bool__(self) -> bool:
        return bool(self._marks)

    def among(self, ids: Iterable[str]) -> list[str]:
        return [user_id for user_id in ids if mark_of(user_id, self._key) in self._marks]


def mark_of(user_id: str, key: bytes) -> str:
    return hashlib.blake2b(user_id.encode(), key=key, digest_size=16).hexdigest()


def mark_erased(connection: sa.Connection, *ids: str) -> None:
    if (key := get_document(connection, KEY)) is None:
        put_document(connection, KEY, key := secrets.token_hex(32))
    upsert(connection, tables.erasures, [(mark_of(user_id, bytes.fromhex(key)), time.time()) for user_id in ids])
    put_document(connection, UNSWEPT, secrets.token_hex(8))


def erased_among(connection: sa.Connection, ids: Iterable[str]) -> set[str]:
    if (key := get_document(connection, KEY)) is None:
        return set()
    marked = {mark_of(user_id, bytes.fromhex(key)): user_id for user_id in ids}
    return {marked[mark] for mark in select_by_id(connection, tables.erasures, marked)}
