"""A log's events in order of time, sorted through a file so that they need not fit in memory."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from towers.log.clicks import Clicks, Events, Joiner

_EVENTS_AT_ONCE = 200_000  # with events of 200 bytes, training's peak was 1.5 GiB at a million
_MOST_PERIODS = 256  # each part of a log that is out of order leaves a piece in each
_KEYS = ("\0users", "\0ads", "\0times", "\0clicked")  # no field has these names


class Timeline:
    """The events whose ad is known. They are dealt into periods with as many clicks, each sorted alone."""

    def __init__(self, joiner: Joiner, clicks: Clicks, file: IO[bytes], *, period: int = _EVENTS_AT_ONCE) -> None:
        periods = min(-(-clicks.counts["events"] // period), _MOST_PERIODS)
        edges = np.quantile(clicks.times, np.arange(1, periods) / periods, method="lower")
        self._file, self._longest_run = file, 3 * period
        self._periods: list[list[tuple[int, int]]] = [[] for _ in range(periods)]  # where each piece lies in the file
        for events in joiner.events():
            own = joiner.own_columns(events.table)
            keys = events.users, events.ads, events.times, events.clicked
            table = pa.table([*own.columns, *keys], [*own.column_names, *_KEYS])
            known = np.flatnonzero(events.ads >= 0)
            numbers = edges.searchsorted(events.times[known], "right")
            order = np.argsort(numbers, kind="stable")
            present, starts = np.unique(numbers[order], return_index=True)
            for number, rows in zip(present, np.split(known[order], starts)[1:], strict=True):
                self._periods[number].append(self._write(table.take(rows)))

    def __iter__(self) -> Iterator[Events]:
        first = 0
        for table in self._runs():
            table = table.take(np.argsort(table[_KEYS[2]].to_numpy(), kind="stable"))
            yield Events(table, first, *(table[name].to_numpy() for name in _KEYS))
            first += len(table)

    def _runs(self) -> Iterator[pa.Table]:
        """A period far too large, as in a huge log or one of dates, comes in several runs, whose times may overlap."""
        for pieces in self._periods:
            tables, rows = [], 0
            for piece in pieces:
                tables.append(self._read(*piece))
                rows += len(tables[-1])
                if rows >= self._longest_run or piece is pieces[-1]:
                    yield _drained(tables)
                    rows = 0

    def _write(self, table: pa.Table) -> tuple[int, int]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return self._file.tell(), self._file.write(sink.getvalue())

    def _read(self, start: int, size: int) -> pa.Table:
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_all()


def _drained(tables: list[pa.Table]) -> pa.Table:
    """The tables as one. The list is emptied, so that they are freed as soon as they are sorted."""
    table = pa.concat_tables(tables, promote_options="default")
    tables.clear()
    return table
