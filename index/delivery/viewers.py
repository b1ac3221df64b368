"""What is kept of a user who has events: the key that ties those to them, and their impressions under a cap.

An event holds the name of that key, and the request's fields encrypted with it. So deleting one row unlinks all of a
user's events, in the catalogue and in the store, and no file is written again. The same holds for `profile_changes`.
"""

import bisect
import hashlib
import os
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from index.catalog import tables
from index.catalog.database import Database, pages, select_by_id, upsert
from index.catalog.erasures import erased_among
from index.delivery.budgets import MAX_CAP_IMPRESSIONS, MAX_CAP_SECONDS

_NONCE_BYTES = 12
_RENEW_SECONDS = 7 * 86_400  # a row is not written again sooner, just to say that it is in use
_ROWS = 2_000
Seen = dict[str, tuple[float, list[float]]]
"""For each capped campaign: when its latest impression leaves the window, and the impressions' times in order."""
_decode_seen = msgspec.json.Decoder(Seen).decode


class Viewer:
    def __init__(self, key: bytes, seen: str | None = None, written_at: float = 0) -> None:
        self._key, self._seen_text, self._written_at = key, seen, written_at
        self.name = hashlib.blake2b(key, digest_size=12).hexdigest()
        self._cipher = AESGCM(key)
        self._seen: Seen | None = None  # once it has changed
        self._sealed: dict[bytes, bytes] = {}

    def seal(self, fields: bytes) -> bytes:
        if fields not in self._sealed:
            nonce = os.urandom(_NONCE_BYTES)
            self._sealed[fields] = nonce + self._cipher.encrypt(nonce, fields, None)
        return self._sealed[fields]

    def unseal(self, sealed: bytes) -> bytes:
        return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)

    def see(self, campaign: str, time: float, window: int) -> None:
        if self._seen is None:
            self._seen = _decode_seen(self._seen_text or "{}")
        times = self._seen[campaign][1] if campaign in self._seen else []
        bisect.insort(times, time)
        first = bisect.bisect(times, times[-1] - window)
        self._seen[campaign] = (times[-1] + window, times[first:][-MAX_CAP_IMPRESSIONS:])

    def changed_row(self, user_id: str, now: float) -> tuple[Any, ...] | None:
        if self._seen is None and now < self._written_at + _RENEW_SECONDS:
            return None
        seen = self._seen or _decode_seen(self._seen_text or "{}")
        current = {campaign: entry for campaign, entry in seen.items() if entry[0] > now}
        return user_id, self._key, msgspec.json.encode(current).decode() if current else None, now


def get_viewers(connection: sa.Connection, ids: Collection[str]) -> dict[str, Viewer]:
    """One for each user who is not erased. Those who are new get a key."""
    viewers = {key: Viewer(*row[1:]) for key, row in select_by_id(connection, tables.viewers, ids).items()}
    new = [user_id for user_id in ids if user_id not in viewers]
    erased = erased_among(connection, new) if new else ()
    return viewers | {user_id: Viewer(os.urandom(16)) for user_id in new if user_id not in erased}


def put_viewers(connection: sa.Connection, viewers: Mapping[str, Viewer], now: float) -> None:
    rows = (viewer.changed_row(user_id, now) for user_id, viewer in viewers.items())
    upsert(connection, tables.viewers, [row for row in rows if row], grouped=True)


def keys_by_name(database: Database) -> dict[str, tuple[str, bytes]]:
    """Each user's id and key, by the name that their events hold."""
    rows = (row for page in pages(database, tables.viewers, rows=_ROWS) for row in page)
    return {Viewer(row.key).name: (row.id, row.key) for row in rows}


def impressions_left(database: Database, ids: Collection[str], now: float) -> dict[str, dict[str, int]]:
    """Of each capped campaign that each user has seen. It fails rather than wait for a database that is down."""
    rows = database.look_up(tables.viewers, ids, "id, seen").values()
    if not (seen := {user_id: _decode_seen(text) for user_id, text in rows if text}):
        return {}
    campaigns = {campaign for own in seen.values() for campaign, (until, _) in own.items() if until > now}
    caps = database.look_up(tables.budgets, campaigns, "id, cap_impressions, cap_seconds")
    left: dict[str, dict[str, int]] = {user_id: {} for user_id in seen}
    for user_id, own in seen.items():
        for campaign, (until, times) in own.items():
            _, most, window = caps.get(campaign, (campaign, None, None))
            if most and until > now:
                left[user_id][campaign] = max(0, most - len(times) + bisect.bisect(times, now - window))
    return left


def forget_viewers(database: Database, keep_seconds: float, now: float) -> None:
    """Those who can have neither an event in the store nor an impression under a cap."""
    viewers = tables.viewers
    unused = viewers.c.written_at < now - max(keep_seconds, MAX_CAP_SECONDS) - 2 * _RENEW_SECONDS
    for page in pages(database, viewers, unused, rows=_ROWS):
        with database.write() as connection:
            connection.execute(viewers.delete().where(viewers.c.id.in_([row.id for row in page]), unused))
