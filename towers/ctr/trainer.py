"""One click model on a device, with its optimisers and its log."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from towers.ctr.average import Average
from towers.ctr.embeddings import FieldEmbeddings, Slot
from towers.ctr.models import ClickModel
from towers.ctr.sparse import Rows, SparseTable
from towers.ctr.spool import Spool
from towers.encoder import PADDING, UNKNOWN
from towers.progress import Progress

_SCORED_AT_ONCE = 2048
_COUNTED_AT_ONCE = 32_768
_POSITION_PULL = 0.3  # of a field's; what a position's weight is denied, the ads shown there get
_AVERAGED = 64  # times an epoch, and not at each step, since that reads the whole of each table


class Scored(NamedTuple):
    """Rows of the log, in float64. A row's chance of a click is the sigmoid of its logit plus its position's term."""

    logits: np.ndarray
    position_terms: np.ndarray
    labels: np.ndarray


class Trainer:
    """Takes the model over, with sparse tables in place of its `FieldEmbeddings`. `export` gives plain copies.

    The rates stay level. What is scored and exported is the `Average` of the weights, which does their decay's job.
    The spool's rows have a fifth input: an id for each of the `positions`, whose weights are added to the logit.
    """

    def __init__(
        self,
        model: ClickModel,
        slots: Sequence[Slot],
        has_unknown: Sequence[bool],
        positions: Sequence[Slot],
        spool: Spool,
        *,
        batch_size: int,
        learning_rate: float,
        pace: float,  # multiplies every rate
        regularization: float,
        device: torch.device,
    ) -> None:
        self._model, self._spool, self._device = model, spool, device
        self._batch_size, self._pace = batch_size, pace
        self._rows, self._has_unknown = Rows(slots), has_unknown
        places = [
            (parent, name, child)
            for parent in model.modules()
            for name, child in parent.named_children()
            if isinstance(child, FieldEmbeddings)
        ]
        self._tables = {child: SparseTable(child, self._rows, regularization) for _, _, child in places}
        for parent, name, child in places:
            setattr(parent, name, self._tables[child])
        self._positions = (
            SparseTable(FieldEmbeddings(positions, 1), Rows(positions), _POSITION_PULL) if positions else None
        )
        self._learned = nn.ModuleList([model, self._rows, *([self._positions] if self._positions else [])]).to(device)
        self.average = Average(self._learned)
        self._optimizer = torch.optim.Adam(model.parameters(), learning_rate * pace, fused=True)
        self._known = torch.ones_like(self._rows.counts, dtype=torch.bool)
        # For each column of the user's ids and of the ad's: its table's first row, and whether it can be unknown.
        columns = [
            (slot.ad, first, able)
            for slot, first, able in zip(slots, self._rows.starts, has_unknown, strict=True)
            for _ in range(slot.width if slot.size else 0)
        ]
        self._id_columns = [
            torch.tensor([column[1:] for column in columns if column[0] == ad], dtype=torch.int64)
            .view(-1, 2)
            .to(device)
            for ad in (False, True)
        ]

    def count(self, rows: range, min_count: int) -> list[np.ndarray]:
        """Count the values of the rows to learn from. Those under `min_count` are read as unknown from now on.

        The answer says, for each slot, which of its ids are known.
        """
        self._rows.counts.zero_()
        if self._positions:
            self._positions.rows.counts.zero_()
        for (*inputs, positions), _ in self._spool.batches(rows, _COUNTED_AT_ONCE, self._device):
            self._rows.count(inputs)
            if self._positions:
                self._positions.rows.count(_alone(positions))
        self._known = torch.ones_like(self._known)
        known = self._known.split(self._rows.sizes)
        for counts, kept, able in zip(self._rows.counts.split(self._rows.sizes), known, self._has_unknown, strict=True):
            if able:
                kept[UNKNOWN + 1 :] = counts[UNKNOWN + 1 :] >= min_count
                counts[UNKNOWN] += counts[~kept].sum()
        return [kept.cpu().numpy() for kept in known]

    def epoch(self, rows: range, seed: Sequence[int], stage: str, progress: Progress) -> None:
        self._learned.train()
        tables = [*self._tables.values(), *([self._positions] if self._positions else [])]
        batches = self._spool.batches(rows, self._batch_size, self._device, np.random.default_rng(seed))
        done = 0
        for (*inputs, positions), labels in batches:
            logits = self._logits(inputs) + self._position_terms(positions)
            self._optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
            self._optimizer.step()
            for table in tables:
                table.step(self._pace)
            if (done + len(labels)) * _AVERAGED // len(rows) > done * _AVERAGED // len(rows):
                self.average.update()
            done += len(labels)
            progress(stage, done, len(rows))

    def _logits(self, inputs: list[Tensor]) -> Tensor:
        user_ids, ad_ids = map(self._hide, (inputs[0], inputs[2]), self._id_columns)
        return self._model.logits(user_ids, inputs[1], ad_ids, inputs[3])

    def _position_terms(self, ids: Tensor) -> Tensor:
        return (
            self._positions(*_alone(ids)).sum((1, 2)) if self._positions else torch.zeros(len(ids), device=ids.device)
        )

    def _hide(self, ids: Tensor, columns: Tensor) -> Tensor:
        """In training each value also turns unknown about once an epoch, so that id learns what a new value is like."""
        first, able = columns.T
        rows = ids + first
        lost = ~self._known[rows]
        if self._model.training:
            lost |= torch.rand(ids.shape, device=ids.device) * (self._rows.counts[rows] + 1) < able
        return ids.masked_fill(lost & (ids != PADDING), UNKNOWN)

    @torch.no_grad()
    def score(self, rows: range) -> Scored:
        self._learned.eval()
        parts = [torch.empty(3, 0)]
        with self.average.applied():
            for (*inputs, positions), labels in self._spool.batches(rows, _SCORED_AT_ONCE, self._device):
                parts.append(torch.stack([self._logits(inputs), self._position_terms(positions), labels]).cpu())
        return Scored(*torch.cat(parts, 1).double().numpy())

    def snapshot(self) -> Any:
        return copy.deepcopy((self._learned.state_dict(), self.average.state_dict(), self._optimizer.state_dict()))

    def restore(self, snapshot: Any) -> None:
        self._learned.load_state_dict(snapshot[0])
        self.average.load_state_dict(snapshot[1])
        self._optimizer.load_state_dict(snapshot[2])

    def export(self) -> ClickModel:
        """A copy of the model as it is now, on the CPU, that shares nothing with the training."""
        self._model.zero_grad()
        plain = {id(table): copy.deepcopy(child) for child, table in self._tables.items()}
        with self.average.applied():
            for table in self._tables.values():
                table.write_to(plain[id(table)])
            return copy.deepcopy(self._model, plain).cpu().eval()

    def position_weights(self) -> list[np.ndarray]:
        """For each of the `positions`, the weight of each id."""
        if not self._positions:
            return []
        with self.average.applied():
            weights = self._positions.weight[:, 0].cpu().double()
        return [part.numpy() for part in weights.split(self._positions.rows.sizes)]


def _alone(ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four inputs, where these ids are the user's and there is nothing else."""
    none = ids[:, :0]
    return ids, none.float(), none, none.float()
