"""A log's clicks, by user and in order of time. They are all of a log that training keeps in memory."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from towers.errors import InputError
from towers.log import OWN_PROFILE, RECORDED_AT, Log
from towers.log.position import is_position
from towers.names import Names, fingerprints, places_in
from towers.progress import Progress
from towers.tables.arrays import whole

MAX_CLICKS = 20_000_000
"""Retrieval learns from this many of the latest clicks. Each adds about 100 bytes to training's peak."""
_EARLIER = 1 << 40  # more rows than any log has
_CODED = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Events:
    """One part of a log, with its keys as numbers."""

    table: pa.Table
    first: int  # the number of its first row in the log
    users: np.ndarray  # a hash of the id; a row with no id is a user of its own
    ads: np.ndarray  # rows of the ads table, or -1
    times: np.ndarray  # the row's number in a log with no times; -inf where one is missing
    clicked: np.ndarray


class Joiner:
    """Reads a log's events, and finds their ads and profiles."""

    def __init__(self, log: Log) -> None:
        self.schema, self._events, self._interactions = log.schema, log.events, log.interactions
        self.logged_fields = self.schema.with_role("user", "context")
        self.user_fields = tuple(field for field in self.logged_fields if not is_position(field))
        if self.schema.ad_id not in log.ads.column_names or not len(log.ads):
            raise InputError(f"there are no ads to train on: load a table of ads with the column {self.schema.ad_id}")
        self.ads, self._ad_names = _by_id(log.ads, self.schema.ad_id)
        self._profiles = None
        if log.users is not None and len(log.users):
            self._profiles = _by_id(log.users, self.schema.user_id)

    def events(self) -> Iterator[Events]:
        return self._parts(self._events(), "events", self.schema.label, 0)

    def interactions(self) -> Iterator[Events]:
        """All count as clicked. In a log with no times, those of files come before every event."""
        return self._parts(self._interactions() if self._interactions else (), "interactions", None, -_EARLIER)

    def _parts(self, tables: Iterable[pa.Table], what: str, label: str | None, origin: int) -> Iterator[Events]:
        schema, first = self.schema, 0
        for table in filter(len, tables):
            for name in (schema.ad_id, label, schema.time):
                if name and name not in table.column_names:
                    raise InputError(f"the {what} have no column {name}; they have {', '.join(table.column_names)}")
            rows = origin + np.arange(first, first + len(table))
            users = rows.astype(np.uint64)
            if schema.user_id in table.column_names:
                ids = whole(table[schema.user_id])
                users = np.where(ids.is_null().to_numpy(zero_copy_only=False), users, fingerprints(ids))
            time = RECORDED_AT if RECORDED_AT in table.column_names else schema.time
            times = table[time].to_numpy() if time else rows.astype(np.float64)
            clicked = table[label].to_numpy() > 0 if label else np.ones(len(table), bool)
            ads = self.find_ads(whole(table[schema.ad_id]))
            yield Events(table, first, users, ads, np.where(np.isnan(times), -np.inf, times), clicked)
            first += len(table)

    def find_ads(self, ids: pa.Array) -> np.ndarray:
        return self._ad_names.find(ids).astype(np.int32)

    def find_profiles(self, events: pa.Table) -> np.ndarray:
        if self._profiles is None or self.schema.user_id not in events.column_names:
            return np.full(len(events), -1)
        return self._profiles[1].find(whole(events[self.schema.user_id]))

    def own_columns(self, events: pa.Table) -> pa.Table:
        """The part of the events that `user_columns` needs."""
        names = [self.schema.user_id, *(field.name for field in self.logged_fields), OWN_PROFILE]
        return events.select([name for name in dict.fromkeys(names) if name in events.column_names])

    def user_columns(self, events: pa.Table) -> pa.Table:
        """Each event's user id, context and user fields. A cell that the event lacks comes from the profile."""
        table = self.own_columns(events)
        places = self.find_profiles(events)
        if OWN_PROFILE in table.column_names:
            places = np.where(table[OWN_PROFILE].fill_null(False).to_numpy(), -1, places)
            table = table.drop_columns(OWN_PROFILE)
        if self._profiles is None:
            return table
        profiles = self._profiles[0].take(pa.array(places, mask=places < 0))
        for name in (field.name for field in self.user_fields if field.name in profiles.column_names):
            column = profiles[name]
            if name in table.column_names:
                column, table = pc.coalesce(table[name], column), table.drop_columns(name)
            table = table.append_column(name, column)
        return table

    @property
    def has_profiles(self) -> bool:
        return self._profiles is not None


@dataclass(frozen=True)
class Clicks:
    """User `u` made the clicks `offsets[u]:offsets[u + 1]`. Clicks at one moment keep the log's order."""

    users: np.ndarray  # sorted hashes
    offsets: np.ndarray
    ads: np.ndarray
    times: np.ndarray
    coded: pa.Table  # `Joiner.own_columns` of each click, with each distinct text held once
    counts: Counter[str]  # of the whole log
    latest: float = -np.inf  # the time of its last event

    def columns(self, rows: np.ndarray) -> pa.Table:
        """`Joiner.own_columns` of these clicks."""
        return _retyped(self.coded.take(rows), _CODED, pa.string())

    def before(self, users: np.ndarray, times: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The span of each user's latest `limit` clicks that are strictly earlier than the time."""
        places = places_in(self.users, users)
        starts = self.offsets[places]
        low, high = starts, np.where(places < 0, starts, self.offsets[places + 1])
        while (open_ := low < high).any():
            middle = (low + high) // 2
            earlier = open_ & (self.times[middle.clip(max=len(self.times) - 1)] < times)
            low, high = np.where(earlier, middle + 1, low), np.where(open_ & ~earlier, middle, high)
        return np.maximum(starts, low - limit), low

    def owners(self) -> np.ndarray:
        """The number of each click's user."""
        return np.arange(len(self.users), dtype=np.int32).repeat(np.diff(self.offsets))


def read_clicks(joiner: Joiner, progress: Progress, limit: int = MAX_CLICKS) -> Clicks:
    """One pass over the log, which also counts what it could not join. An interaction is an event and a click."""
    counts: Counter[str] = Counter()
    keys: list[pa.Table] = []
    columns: list[pa.Table] = []
    held, latest = 0, -np.inf
    sources = zip(itertools.repeat(True), joiner.interactions()), zip(itertools.repeat(False), joiner.events())
    for organic, events in itertools.chain(*sources):
        kept = events.clicked & (events.ads >= 0)
        counts["interactions"] += organic * len(kept)
        counts["impressions"] += 0 if organic else int((events.ads >= 0).sum())
        counts["non_clicks"] += int((~events.clicked & (events.ads >= 0)).sum())
        counts["events"] += len(kept)
        counts["recorded"] += len(kept) if RECORDED_AT in events.table.column_names else 0
        counts["clicks"] += int(events.clicked.sum())
        counts["unknown_ad"] += int((events.ads < 0).sum())
        counts["no_time"] += int(np.isinf(events.times).sum())
        counts["no_profile"] += int((joiner.find_profiles(events.table) < 0).sum()) if joiner.has_profiles else 0
        counts["usable_clicks"] += int(kept.sum())
        keys.append(pa.table({"user": events.users[kept], "time": events.times[kept], "ad": events.ads[kept]}))
        own = joiner.own_columns(events.table)
        own = own if own.num_columns else _no_ids(joiner, len(kept))
        columns.append(_retyped(own.filter(kept), pa.string(), _CODED))
        held, latest = held + len(keys[-1]), max(latest, float(events.times.max()))
        if held > 1.25 * limit:
            keys, columns, held = *_latest(keys, columns, limit), limit
        progress("reading events", counts["events"], 0)
    if not counts["events"]:
        raise InputError("there are no events to train on")
    (table,), (fields,) = _latest(keys, columns, limit)
    del keys, columns
    users, times, ads = (column.to_numpy() for column in table.columns)
    order = np.lexsort((times, users))
    distinct, starts = np.unique(users[order], return_index=True)
    fields = fields.take(order).combine_chunks()
    return Clicks(distinct, np.append(starts, len(order)), ads[order], times[order], fields, counts, latest)


def spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The numbers of each range `start:end`, end to end."""
    lengths = ends - starts
    return np.arange(lengths.sum()) + (ends - lengths.cumsum()).repeat(lengths)


def _latest(keys: list[pa.Table], columns: list[pa.Table], limit: int) -> tuple[list[pa.Table], list[pa.Table]]:
    tables = pa.concat_tables(keys), pa.concat_tables(columns, promote_options="default")
    if len(tables[0]) <= limit:
        return [tables[0]], [tables[1]]
    rows = np.sort(np.argsort(tables[0]["time"].to_numpy(), kind="stable")[-limit:])
    return [tables[0].take(rows)], [tables[1].take(rows)]


def _retyped(table: pa.Table, old: pa.DataType, new: pa.DataType) -> pa.Table:
    """With `new` in place of `old`, in columns and in lists."""
    types = {old: new, pa.list_(old): pa.list_(new)}
    return table.cast(pa.schema({field.name: types.get(field.type, field.type) for field in table.schema}))


def _no_ids(joiner: Joiner, rows: int) -> pa.Table:
    """Arrow forgets the length of a table with no columns."""
    return pa.table({joiner.schema.user_id: pa.nulls(rows, pa.string())})


def _by_id(table: pa.Table, column: str) -> tuple[pa.Table, Names]:
    """The rows that have an id, and of those that share one the last."""
    ids = whole(table[column])
    hashes = fingerprints(ids)
    rows = np.sort(len(ids) - 1 - np.unique(hashes[::-1], return_index=True)[1])
    table = table.take(rows[ids.is_valid().to_numpy(zero_copy_only=False)[rows]]).combine_chunks()
    return table, Names(whole(table[column]))
