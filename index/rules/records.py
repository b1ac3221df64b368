"""An Arrow file of records that each hold a few flat arrays, and can be read one at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from towers.errors import InputError

Types = Mapping[str, pa.DataType]


def write_records(path: Path, types: Types, records: Iterable[Mapping[str, Any]]) -> None:
    """A record maps each name in `types` to a NumPy array, an Arrow array or None."""
    schema = _schema(types)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for record in records:
            writer.write_batch(pa.record_batch([_cell(record[name], types[name]) for name in types], schema=schema))


class RecordFile:
    """It stays readable when its folder is deleted, and what it gives does not depend on the file."""

    def __init__(self, path: Path, types: Types) -> None:
        self._path = path
        try:
            self._file = pa.memory_map(str(path))
            self._reader = pa.ipc.open_file(self._file)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from error
        if self._reader.schema != _schema(types):
            raise InputError(f"{path} is damaged: it does not hold the arrays {', '.join(types)}")

    def close(self) -> None:
        """Unmaps it with the GIL released, as dropping it would not."""
        del self._reader
        self._file.close()

    def read(self, number: int) -> dict[str, Any]:
        """Text comes as an Arrow array, and numbers as a flat NumPy array."""
        try:
            batch = self._reader.get_batch(number)
            batch.validate(full=True)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(f"{self._path} is damaged: {error}") from error
        return {name: _array(batch[name][0].values) for name in batch.schema.names}


def _schema(types: Types) -> pa.Schema:
    return pa.schema({name: pa.large_list(kind) for name, kind in types.items()})


def _cell(array: np.ndarray | pa.Array | None, kind: pa.DataType) -> pa.Array:
    if array is None:
        return pa.nulls(1, pa.large_list(kind))
    values = pa.array(array.reshape(-1), kind) if isinstance(array, np.ndarray) else array
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def _array(values: pa.Array | None) -> np.ndarray | pa.Array | None:
    """Copies, so that no one array keeps the whole record's buffer."""
    if values is None:
        return None
    return pa.concat_arrays([values]) if pa.types.is_large_string(values.type) else values.to_numpy().copy()
