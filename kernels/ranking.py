"""Running a click model for a batch of users, each with candidates of their own that are on the device already."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kernels import dpiframe
from kernels.cuda import kernel
from kernels.transfer import to_kernel

Precision = Literal["float32", "half"]
Encoded = tuple[Tensor, Tensor]
"""Int32 ids and float32 numbers, with a row for each ad or user."""

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_BLOCKS_A_USER = 32
_SHARED = ("user_ids", "user_numbers")
WARMED_USERS = 16  # with 1,000 candidates each, they fill the executor's largest graph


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
        self,
        ids: np.ndarray,
        numbers: np.ndarray,
        ads: Encoded,
        more: Tensor | None = None,
        counts: np.ndarray | None = None,
    ) -> Tensor:
        """A probability for each of the ads, of which each user has an equal share.

        `more` are the last columns of the users' numbers, which are on the device already. Past a user's `counts`,
        their share may hold any numbers.
        """
        rows = ads[0].shape[0]
        if self._device.type == "cuda":
            return self.for_rows(*self._repeated(ids, numbers, more, rows), *ads)
        numbers = numbers if more is None else np.concatenate([numbers, more.numpy()], 1)
        inputs = (torch.from_numpy(ids), torch.from_numpy(numbers), *ads)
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

    def _repeated(self, ids: np.ndarray, numbers: np.ndarray, more: Tensor | None, rows: int) -> Encoded:
        words = to_kernel(np.concatenate([ids, numbers.view(np.int32)], 1), self._device)
        widths, share = (ids.shape[1], numbers.shape[1], 0 if more is None else more.shape[1]), rows // len(ids)
        repeated = _empty(rows, widths[0], widths[1] + widths[2], self._device)
        repeat = kernel(_SOURCE, "repeat_rows", self._device)
        repeat((len(ids), min(share, _BLOCKS_A_USER)), (_THREADS,), *words, more, share, *widths, *repeated)
        return repeated


def gather_rows(tables: Sequence[Encoded], places: Tensor) -> Encoded:
    """Rows of the tables, which are numbered one after another. A place that none has, such as -1, gets zeros."""
    count, device, first_row = places.numel(), places.device, 0
    id_width, number_width = (part.shape[1] for part in tables[0])
    ids, numbers = _empty(count, id_width, number_width, device)
    for own_ids, own_numbers in tables:
        size = own_ids.shape[0]
        if device.type == "cuda":
            table = (first_row, size, own_ids, id_width, own_numbers, number_width)
            grid = (-(-count * (id_width + number_width) // _THREADS),)
            kernel(_SOURCE, "gather_rows", device)(grid, (_THREADS,), places, count, *table, ids, numbers)
        else:
            rows = places.numpy().ravel() - first_row
            own = (rows >= 0) & (rows < size)
            for gathered, source in ((ids.numpy(), own_ids.numpy()), (numbers.numpy(), own_numbers.numpy())):
                gathered[own] = source.take(rows[own], 0)
                if not first_row:
                    gathered[~own] = 0
        first_row += size
    return ids, numbers


def _empty(rows: int, id_width: int, number_width: int, device: torch.device) -> Encoded:
    ids = torch.empty((rows, id_width), dtype=torch.int32, device=device)
    return ids, torch.empty((rows, number_width), dtype=torch.float32, device=device)
