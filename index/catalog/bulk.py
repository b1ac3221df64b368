"""Changes to many rows. Writers take turns, so a call is worked out first and limited in size, and a job is cut up."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from index.catalog.database import Database
from towers.errors import InputError

# Among a million ads, 5,000 scattered ones hold SQLite's write lock for 0.6 s and 10,000 for 1.4 s, mostly on the disk.
MAX_BULK = 5_000
MAX_BULK_BYTES = 8 << 20
_PART_ROWS = 2_000
_PART_BYTES = 2 << 20
_TRIES = 3

Item = TypeVar("Item")
Stored = TypeVar("Stored")
Draft = TypeVar("Draft")


@contextlib.contextmanager
def drafted_write(
    database: Database,
    ids: Collection[str],
    read: Callable[[sa.Connection, Collection[str]], Mapping[str, Stored]],
    draft: Callable[[str, Stored | None], Draft],
    check: Callable[[Mapping[str, Draft]], None],
) -> Iterator[tuple[sa.Connection, dict[str, Draft]]]:
    """A write transaction, with a `draft` for each id that was made from what is stored now.

    Drafts are made and checked before the turn is taken. If another writer has changed some of the ids by then, the
    turn is given back while those are drafted again. The last try keeps it, so that the write cannot starve.
    """
    with database.read() as connection:
        seen = read(connection, ids)
    drafts: dict[str, Draft] = {}

    def redraft(stale: Iterable[str]) -> None:
        drafts.update((key, draft(key, seen.get(key))) for key in stale)
        check(drafts)

    redraft(ids)
    for tries_left in reversed(range(_TRIES)):
        with database.write() as connection:
            before, seen = seen, read(connection, ids)
            stale = [key for key in ids if seen.get(key) != before.get(key)]
            if stale and not tries_left:
                redraft(stale)
            if not stale or not tries_left:
                yield connection, drafts
                return
        redraft(stale)


def in_parts(items: Iterable[Item], size: Callable[[Item], int] | None = None) -> Iterator[list[Item]]:
    """A job's rows in parts that each take one short turn to write. Without `size`, the items are the rows."""
    measure: Callable[[Any], int] = size or size_of
    part: list[Item] = []
    total = 0
    for item in items:
        part.append(item)
        total += measure(item)
        if len(part) >= _PART_ROWS or total >= _PART_BYTES:
            yield part
            part = []
            total = 0
    if part:
        yield part


def check_count(kind: str, changes: int, deletes: int) -> None:
    if changes + deletes > MAX_BULK:
        raise InputError(
            f"{kind} and delete have {changes + deletes:,} entries together, and one call takes at most {MAX_BULK:,}"
        )


def check_bytes(kind: str, sizes: Sequence[int]) -> None:
    """A row is written whole, however little of it changes. One alone always passes, so that it can be paused."""
    if len(sizes) > 1 and sum(sizes) > MAX_BULK_BYTES:
        raise InputError(
            f"these {len(sizes):,} {kind} take {sum(sizes) / 2**20:,.1f} MiB as they are stored, and one call changes "
            f"at most {MAX_BULK_BYTES >> 20} MiB: send them in smaller parts"
        )


def size_of(row: Iterable[Any] | None) -> int:
    """Of its text and bytes."""
    return sum([len(value) for value in row or () if type(value) is str or type(value) is bytes])
