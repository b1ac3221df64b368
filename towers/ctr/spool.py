"""Encoded rows in a temporary file, so that a log is parsed once and may be larger than memory."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

_WINDOW_BYTES = 32 << 20  # rows are shuffled within this much
_RUNS = 512  # a window is drawn from this many places in the log


class Spool:
    """A row is the four inputs, any further ids and the label, side by side as 32-bit words."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = [*widths, 1]
        self._row_bytes = 4 * sum(self._widths)
        self.rows = self.clicks = self._label_changes = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`close` does)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def append(self, inputs: Sequence[np.ndarray], labels: np.ndarray) -> None:
        self._file.seek(self.rows * self._row_bytes)
        self._file.write(np.hstack([part.view(np.int32) for part in (*inputs, labels[:, None])]).tobytes())
        self.rows += len(labels)
        self.clicks += int(np.count_nonzero(labels))
        self._label_changes += int(np.count_nonzero(np.diff(labels)))

    def is_sorted_by_label(self) -> bool:
        """Clicks and non-clicks in blocks, as when two exports are joined, alternate far less than in any real log."""
        return 20 * (self._label_changes + 1) < 2 * self.clicks * (1 - self.clicks / self.rows)

    def shuffle(self, random: np.random.Generator) -> None:
        shuffled = tempfile.TemporaryFile()  # noqa: SIM115  (it takes the place of the file that `close` closes)
        for words in self._windows(range(self.rows), random):
            shuffled.write(words.tobytes())
        self._file.close()
        self._file = shuffled

    def batches(
        self, rows: range, size: int, device: torch.device, shuffle: np.random.Generator | None = None
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each of the rows once, as inputs and labels. Batches are of nearly one size, so none is a lone row."""
        for words in self._windows(rows, shuffle):
            for batch in torch.from_numpy(words).to(device).tensor_split(max(1, len(words) // size)):
                *inputs, labels = batch.split(self._widths, 1)
                inputs[1], inputs[3], labels = (part.view(torch.float32) for part in (inputs[1], inputs[3], labels))
                yield inputs, labels[:, 0]

    def _windows(self, rows: range, shuffle: np.random.Generator | None) -> Iterator[np.ndarray]:
        run = max(1, _WINDOW_BYTES // (_RUNS * self._row_bytes))
        starts = np.arange(rows.start, rows.stop, run)
        if shuffle is not None:
            shuffle.shuffle(starts)
        for window in np.array_split(starts, -(-len(starts) // _RUNS)) if len(rows) else ():
            words = np.concatenate([self._read(start, min(run, rows.stop - start)) for start in window])
            yield words if shuffle is None else words[shuffle.permutation(len(words))]

    def _read(self, start: int, rows: int) -> np.ndarray:
        self._file.seek(start * self._row_bytes)
        return np.frombuffer(self._file.read(rows * self._row_bytes), np.int32).reshape(rows, -1)
