"""Running a click model for a batch of users, each with candidates of their own that are on the device already."""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernels import dpiframe
from kernels.cuda import Kernel, kernel
from kernels.jit import jit
from kernels.scratch import scratch
from kernels.transfer import to_kernel

Precision = Literal["float32", "half"]
Encoded = tuple[Tensor, Tensor]
"""Int32 ids and float32 numbers, with a row for each ad or user."""


class Columns(NamedTuple):
    """Of a matrix on a GPU, whose words are float32 there. Making a view of them would take longer than a launch."""

    matrix: Tensor
    first: int
    width: int


Piece = np.ndarray | Tensor | Columns

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_BLOCKS_A_USER = 32
_TABLE, _MOST_TABLES = struct.Struct("4q"), 8
_PIECE, _MOST_PIECES = struct.Struct("q3i4x"), 5
_SHARED = ("user_ids", "user_numbers")
WARMED_USERS = 128  # a full batch


class Ranking:
    """The model takes (user_ids, user_numbers, ad_ids, ad_numbers), like `examples`.

    A CPU is bound by arithmetic, so it computes each user's share once. A GPU is bound by launches and by products
    that do not fill it, so it takes the whole batch as one call, with each user repeated beside their ads.
    """

    def __init__(self, model: torch.nn.Module, examples: Sequence[Tensor], precision: Precision) -> None:
        self._device = examples[0].device
        self.for_rows = dpiframe.compile(model, tuple(examples), precision)
        if self._device.type != "cuda":
            one_user = (examples[0][:1], examples[1][:1], *examples[2:])
            self._for_user = dpiframe.compile(model, one_user, precision, _SHARED)

    def warm(self, candidates: int) -> None:
        if self._device.type == "cuda":
            self.for_rows.warm(*(users * candidates for users in range(1, WARMED_USERS + 1)))
        else:
            self._for_user.warm(candidates)

    def for_users(
        self, ids: np.ndarray, numbers: Sequence[Piece], ads: Encoded, counts: np.ndarray | None = None
    ) -> Tensor:
        """A probability for each of the ads, of which each user has an equal share.

        The users' numbers come as pieces, side by side. Any but an array is on the device already. Past a user's
        `counts`, their share may hold any numbers.
        """
        if len(numbers) >= _MOST_PIECES:  # the ids are one too
            raise ValueError(f"the users' numbers are in {len(numbers)} pieces, and {_MOST_PIECES - 1} is the most")
        rows = ads[0].shape[0]
        if self._device.type == "cuda":
            return self.for_rows(*self._repeated(ids, numbers, rows), *ads)
        inputs = (torch.from_numpy(ids), torch.from_numpy(np.concatenate([*map(np.asarray, numbers)], 1)), *ads)
        if len(ids) == 1:
            return self._for_user(*inputs)
        if rows == len(ids):
            return self.for_rows(*inputs)
        ctr = torch.zeros((len(ids), rows // len(ids)))
        shares = zip(*(part.tensor_split(len(ids)) for part in inputs), strict=True)
        for user, (own_ids, own_numbers, ad_ids, ad_numbers) in enumerate(shares):
            needed = slice(None if counts is None else counts[user])
            ctr[user, needed] = self._for_user(own_ids, own_numbers, ad_ids[needed], ad_numbers[needed])
        return ctr.view(-1)

    def _repeated(self, ids: np.ndarray, numbers: Sequence[Piece], rows: int) -> Encoded:
        device, share = self._device, rows // len(ids)
        sent = np.concatenate([ids, *(own.view(np.int32) for own in numbers if isinstance(own, np.ndarray))], 1)
        pieces, first, number_width = [], 0, -ids.shape[1]
        for own in (ids, *numbers):
            if isinstance(own, np.ndarray):
                width = own.shape[1]
                pieces.append(_PIECE.pack(0, sent.shape[1], first, width))
                first += width
            else:
                matrix, column, width = own if isinstance(own, Columns) else (own, 0, own.shape[1])
                pieces.append(_PIECE.pack(matrix.data_ptr(), matrix.stride(0), column, width))
            number_width += width
        repeated = (
            scratch((rows, ids.shape[1]), torch.int32, device),
            scratch((rows, number_width), torch.float32, device),
        )
        arguments = (*to_kernel(sent, device), b"".join(pieces).ljust(_MOST_PIECES * _PIECE.size, b"\0"), share)
        grid = (len(ids), min(share, _BLOCKS_A_USER))
        _kernel("repeat_rows", device)(grid, (_THREADS,), *arguments, ids.shape[1], number_width, *repeated)
        return repeated


class RowTables:
    """Pairs of matrices on one device, whose rows are numbered one pair after another. Their items are words."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._pairs, self._device = pairs, pairs[0][0].device
        self._forms = [(own.shape[1], own.dtype) for own in pairs[0]]
        self._widths = [own.shape[1] * own.element_size() // 4 for own in pairs[0]]
        self._firsts = [*itertools.accumulate((len(left) for left, _ in pairs[:-1]), initial=0)]
        tables = [
            _TABLE.pack(first, len(left), left.data_ptr(), right.data_ptr())
            for first, (left, right) in zip(self._firsts, pairs, strict=True)
        ]
        groups = (tables[start : start + _MOST_TABLES] for start in range(0, len(tables), _MOST_TABLES))
        self._launches = [(b"".join(some).ljust(_MOST_TABLES * _TABLE.size), len(some)) for some in groups]

    def gather(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """A row of each side for each place. One that no pair has, such as -1, gets zeros."""
        count, device = places.numel(), self._device
        left, right = (scratch((count, width), dtype, device) for width, dtype in self._forms)
        if device.type == "cuda":
            grid = (-(-count * sum(self._widths) // _THREADS),)
            for tables in self._launches:
                _kernel("gather_rows", device)(grid, (_THREADS,), places, count, *tables, *self._widths, left, right)
            return left, right
        for first, pair in zip(self._firsts, self._pairs, strict=True):
            for source, gathered in zip(pair, (left, right), strict=True):
                _gather(places.numpy().ravel(), first, source.numpy(), gathered.numpy())
        return left, right


def _kernel(name: str, device: torch.device) -> Kernel:
    return kernel(_SOURCE, name, device, MOST_TABLES=_MOST_TABLES, MOST_PIECES=_MOST_PIECES)


@jit(nogil=True)
def _gather(places: np.ndarray, first: int, source: np.ndarray, gathered: np.ndarray) -> None:
    for at, place in enumerate(places):
        own = 0 <= place - first < len(source)
        for column in range(source.shape[1] if own or not first else 0):
            gathered[at, column] = source[place - first, column] if own else 0
