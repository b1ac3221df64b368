"""A log's clicks as one stream on the device, from which windows are cut. A step does no work on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from towers.log.clicks import Clicks
from towers.retrieval.inputs import Inputs
from towers.stack.sequence import OTHER, PADDING
from towers.stack.slots import columns_of, known_features, lay_out

MOST_ADS = 250_000  # in the vocabulary: the most clicked
NEGATIVES = 1024  # of a training step
RIVALS = 4096  # in validation, where one rare ad that stands for many would sway every rank
_EVEN_SHARE = 0.3  # of the negatives; the others are drawn by popularity


class Windows(NamedTuple):
    """[n, length + 1] clicks. Each but the first is a target, foretold from its user's latest click before its time."""

    ads: Tensor  # places in the vocabulary
    owners: Tensor
    sources: Tensor  # [n, length]: each target's, as a column
    visible: Tensor  # [n, length]: whether it is a target to learn from,
    held: Tensor  # or one to judge by
    earlier: Tensor  # [n, history length]: the first user's clicks before the window


class Negatives:
    """Systematic samples of the vocabulary, whose ads have these counts of clicks, in falling order."""

    def __init__(self, counts: np.ndarray, size: int, device: torch.device) -> None:
        chances = np.ones(len(counts))
        if len(counts) > size:  # none is above 1, and they sum to the size
            weights = (1 - _EVEN_SHARE) * counts / counts.sum() + _EVEN_SHARE / len(counts)
            scales = (size - np.arange(size)) / weights[::-1].cumsum()[::-1][:size]
            chances = (weights * scales[np.argmax(scales * weights[:size] <= 1)]).clip(max=1)
        self._bounds = torch.tensor(chances.cumsum()[:-1], device=device)
        self._log_chances = torch.tensor(np.log(np.r_[1, 1, chances]), dtype=torch.float32, device=device)
        self._draws = torch.arange(min(size, len(counts)), device=device, dtype=torch.float64)

    def draw(self, offset: Tensor | float) -> tuple[Tensor, Tensor]:
        """Sorted places, from an offset between 0 and 1; and the log of each one's chance to be drawn."""
        ads = 2 + torch.searchsorted(self._bounds, self._draws + offset, right=True)
        return ads, self._log_chances[ads]


class Stream:
    """The vocabulary and its counts come from each user's clicks before `ends`."""

    def __init__(
        self, clicks: Clicks, ends: np.ndarray, inputs: Inputs, widths: Sequence[int], length: int, device: torch.device
    ) -> None:
        owners, numbers, known = clicks.owners(), np.arange(len(clicks.ads)), known_features(inputs)
        visible = numbers < ends[owners]
        counts = np.bincount(clicks.ads[visible], minlength=known.shape[0])
        ads = np.argsort(-counts, kind="stable")[: min(MOST_ADS, np.count_nonzero(counts))]
        self.places = np.full(len(counts), OTHER, np.int32)
        self.places[ads] = np.arange(2, len(ads) + 2)
        rows = np.pad(lay_out(known[ads], inputs, widths)[1], ((2, 0), (0, 0)))
        parts = [(rows[:, columns] > 0).astype(np.float32) for columns in columns_of(widths)]
        shares = np.hstack([part / part.sum(1, keepdims=True).clip(min=1) for part in parts])

        id_rows, size = inputs.rows[: len(counts)], int(inputs.rows.max()) + 1
        members = np.bincount(id_rows, minlength=size).clip(min=1)
        popularity = np.bincount(id_rows, np.log((counts + 1) / (counts + 1).mean()), size) / members

        starts = np.r_[True, (owners[1:] != owners[:-1]) | (clicks.times[1:] != clicks.times[:-1])]
        sources = np.maximum.accumulate(numbers * starts) - 1
        targets = (sources >= clicks.offsets[owners]) & (self.places[clicks.ads] != OTHER)
        self.targets, self.held_targets = int((targets & visible).sum()), np.flatnonzero(targets & ~visible)

        def send(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        def stream(array: np.ndarray, before: int = 0, after: int = 0) -> Tensor:
            return send(np.pad(array, length, constant_values=(before, after)))

        self.length, self.clicks = length, len(numbers)
        self.rows, self.shares, self.popularity = send(rows).long(), send(shares), send(popularity).float()
        self._ads, self._owners = stream(self.places[clicks.ads]), stream(owners, -1, len(clicks.users))
        self._gaps = stream((numbers - sources).astype(np.int32), 1, 1)
        self._visible, self._held = stream(targets & visible), stream(targets & ~visible)
        self._columns = torch.arange(length + 1, device=device)
        self._before = torch.arange(-min(inputs.history_length, int(np.diff(clicks.offsets).max())), 0, device=device)
        self.negatives, self.rivals = (Negatives(counts[ads], size, device) for size in (NEGATIVES, RIVALS))

    def windows(self, lasts: Tensor) -> Windows:
        """The windows that end at these clicks of the log."""
        cells, before = lasts[:, None] + self._columns, (lasts[:, None] + self._before).clamp(min=0)
        owners, targets = self._owners[cells].long(), cells[:, 1:]
        sources = self._columns[1:] - self._gaps[targets]
        earlier = torch.where(self._owners[before] == owners[:, :1], self._ads[before], PADDING)
        usable = sources >= 0
        visible, held = self._visible[targets] & usable, self._held[targets] & usable
        return Windows(self._ads[cells].long(), owners, sources.clamp(min=0), visible, held, earlier.long())

    def barred(self, windows: Windows, negatives: Tensor, targets: Tensor | slice) -> Tensor:
        """For these of the n * length targets, the negatives that are its own ad, or that its user had clicked.

        The model need not learn that people move on, which HitMatch knows. On MovieLens 1M's validation clicks, HR@10
        was 0.344 with this and 0.321 without.
        """
        (count, length), size = windows.sources.shape, len(negatives) + 1
        users = (
            windows.owners
            - windows.owners[:, :1]
            + (length + 1) * torch.arange(count, device=negatives.device)[:, None]
        )

        def cells(ads: Tensor, users: Tensor) -> Tensor:
            places = torch.searchsorted(negatives, ads)
            return (
                users * size + torch.where(negatives[places.clamp(max=size - 2)] == ads, places, size - 1)
            ).flatten()

        firsts = torch.full((count * (length + 1) * size,), length, dtype=torch.int32, device=negatives.device)
        firsts.scatter_reduce_(0, cells(windows.ads, users), self._columns.int().repeat(count), "amin")
        firsts.scatter_(0, cells(windows.earlier, users[:, :1]), 0)
        firsts = firsts.view(-1, size).index_select(0, users[:, 1:].flatten()[targets])[:, :-1]
        own, sources = (part.reshape(-1, 1)[targets] for part in (windows.ads[:, 1:], windows.sources.int()))
        return (firsts <= sources) | (own == negatives)
