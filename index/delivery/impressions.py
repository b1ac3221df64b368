"""Which ads have had a number of impressions, by the ledger's sums and its latest batches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from index.catalog import tables
from index.catalog.database import Database
from index.delivery.ledger import decode_entries
from index.delivery.totals import unpacked
from towers.names import fingerprints, places_in

_SUMS = 0  # in place of a batch's id
_ROWS_HELD = 2_000_000  # before they are added to the counts
_SCHEMA = pa.schema({"ad": pa.string(), "impressions": pa.int64()})


class ImpressionCounts:
    """It holds 16 bytes for each ad that was ever shown. One thread calls `catch_up`, and any may ask `have_enough`."""

    def __init__(self, database: Database, enough: int) -> None:
        self._database, self.enough = database, enough
        batches = tables.batches.c
        first_kept = sa.select(sa.func.min(batches.id)).scalar_subquery()
        self._kept = database.prepare(sa.select(first_kept, tables.ledger.c.sequence))
        self._batches_in = database.prepare_range(sa.select(batches.entries), batches.id)
        self._counts, self._sequence = self._count_all()

    def have_enough(self, ads: pa.Array) -> np.ndarray:
        return self._counts.of(fingerprints(ads)) >= self.enough

    def catch_up(self) -> pa.Array | None:
        """The ads that have had enough since the last call. None if all had to be counted again."""
        ((_, sequence),) = self._kept()
        logs = self._batches_in(self._sequence, sequence) if sequence > self._sequence else ()
        ((first_kept, _),) = self._kept()  # read last, to notice a batch that left for the store meanwhile
        if sequence < self._sequence or min(first_kept or sequence + 1, sequence + 1) > self._sequence + 1:
            self._counts, self._sequence = self._count_all()
            return None
        shown = _by_ad(_shown_in(log) for (log,) in logs)
        ads = shown["ad"].combine_chunks()
        had_enough = self.have_enough(ads)
        self._counts, self._sequence = self._counts.plus(shown), sequence
        return ads.filter(self.have_enough(ads) & ~had_enough)

    def _count_all(self) -> tuple["_Counts", int]:
        """In one statement, so that it sees each impression once while batches are folded and parts are merged."""
        batches, ledger = tables.batches.c, tables.ledger.c
        query: Any = sa.union_all(
            sa.select(batches.id, batches.entries).where(batches.id > sa.select(ledger.folded).scalar_subquery()),
            sa.select(sa.literal_column(str(_SUMS)), tables.totals.c.sums),
            sa.select(ledger.sequence, sa.null()),
        )
        counts, sequence = _Counts(np.zeros(0, np.uint64), np.zeros(0, np.int64)), 0
        held: list[pa.Table] = []
        rows = 0
        with (
            self._database.read() as connection,
            connection.execute(query, execution_options={"yield_per": 20}) as read,
        ):
            for number, content in read:
                if content is None:
                    sequence = number
                    continue
                held.append(unpacked(content).select(_SCHEMA.names) if number == _SUMS else _shown_in(content))
                rows += len(held[-1])
                if rows > _ROWS_HELD:
                    counts = counts.plus(_by_ad(held))
                    held, rows = [], 0
        return counts.plus(_by_ad(held)), sequence


class _Counts:
    def __init__(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self._keys, self._counts = keys, counts  # by the ascending fingerprints of the ads' ids

    def of(self, keys: np.ndarray) -> np.ndarray:
        places, counts = places_in(self._keys, keys), np.zeros(len(keys), np.int64)
        counts[places >= 0] = self._counts[places[places >= 0]]
        return counts

    def plus(self, shown: pa.Table) -> "_Counts":
        """The ads that it has already are counted in place."""
        keys, added = fingerprints(shown["ad"]), shown["impressions"].to_numpy()
        places = places_in(self._keys, keys)
        self._counts[places[places >= 0]] += added[places >= 0]
        new = np.flatnonzero(places < 0)
        if not len(new):
            return self
        new = new[keys[new].argsort()]
        at = self._keys.searchsorted(keys[new])
        return _Counts(np.insert(self._keys, at, keys[new]), np.insert(self._counts, at, added[new]))


def _shown_in(log: bytes) -> pa.Table:
    """As the reports count them."""
    ads = [
        entry.ad
        for entry in decode_entries(log)
        if entry.implies_impression or (entry.kind == "impression" and not entry.earlier_click)
    ]
    return pa.table([ads, np.ones(len(ads), np.int64)], _SCHEMA)


def _by_ad(parts: Iterable[pa.Table]) -> pa.Table:
    rows = pa.concat_tables([_SCHEMA.empty_table(), *parts])
    sums = rows.group_by("ad", use_threads=False).aggregate([("impressions", "sum")])
    return pa.table([sums["ad"], sums["impressions_sum"]], _SCHEMA)
