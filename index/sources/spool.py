"""Tables that wait in a temporary file, to be read several times."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator

import pyarrow as pa

_ROWS = 50_000


class Spool:
    """Small tables are joined into pieces. The last piece is read first."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._pieces: list[tuple[int, int]] = []
        self._pending: list[pa.Table] = []

    def add(self, table: pa.Table) -> None:
        self._pending.append(table)
        if sum(map(len, self._pending)) >= _ROWS:
            self._flush()

    def __iter__(self) -> Iterator[pa.Table]:
        self._flush()
        return map(self._read, reversed(self._pieces))

    def rewrite(self, change: Callable[[pa.Table], pa.Table]) -> None:
        self._flush()
        self._pieces = [self._write(change(self._read(piece))) for piece in self._pieces]

    def _flush(self) -> None:
        if self._pending:
            self._pieces.append(self._write(pa.concat_tables(self._pending).combine_chunks()))
            self._pending = []

    def _write(self, table: pa.Table) -> tuple[int, int]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table)
        return self._file.seek(0, os.SEEK_END), self._file.write(sink.getvalue())

    def _read(self, piece: tuple[int, int]) -> pa.Table:
        start, size = piece
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_all()
