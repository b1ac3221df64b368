"""One click model on a device, with its optimisers and its log."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot
from towers.ctr.models import ClickModel
from towers.ctr.sparse import Rows, SparseTable
from towers.ctr.spool import Spool
from towers.encoder import PADDING, UNKNOWN
from towers.progress import Progress

_SCORED_AT_ONCE = 2048
_COUNTED_AT_ONCE = 32_768


class Trainer:
    """Takes the model over, with sparse tables in place of its `FieldEmbeddings`, until `finish` hands it back."""

    def __init__(
        self,
        model: ClickModel,
        slots: Sequence[Slot],
        has_unknown: Sequence[bool],
        spool: Spool,
        *,
        batch_size: int,
        learning_rate: float,
        regularization: float,
        device: torch.device,
    ) -> None:
        self._model, self._spool, self._device = model, spool, device
        self._batch_size, self._learning_rate = batch_size, learning_rate
        self._rows = Rows(slots)
        self._places = [
            (parent, name, child)
            for parent in model.modules()
            for name, child in parent.named_children()
            if isinstance(child, FieldEmbeddings)
        ]
        self._tables = {child: SparseTable(child, self._rows, regularization) for _, _, child in self._places}
        for parent, name, child in self._places:
            setattr(parent, name, self._tables[child])
        model.to(device)
        self._rows.to(device)
        self._optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
        for inputs, _ in spool.batches(range(spool.rows), _COUNTED_AT_ONCE, device):
            self._rows.count(inputs)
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

    def epoch(self, rows: range, seed: Sequence[int], stage: str, progress: Progress) -> None:
        """The rates fall to zero over each epoch, so that any epoch ends in a model fit to serve."""
        self._model.train()
        done = 0
        for inputs, labels in self._spool.batches(rows, self._batch_size, self._device, np.random.default_rng(seed)):
            pace = 1 - done / len(rows)
            inputs[0], inputs[2] = map(self._forget, (inputs[0], inputs[2]), self._id_columns)
            logits = self._model.logits(*inputs)
            self._optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
            self._optimizer.param_groups[0]["lr"] = self._learning_rate * pace
            self._optimizer.step()
            for table in self._tables.values():
                table.step(pace)
            done += len(labels)
            progress(stage, done, len(rows))

    def _forget(self, ids: Tensor, columns: Tensor) -> Tensor:
        """Each value turns unknown about once an epoch, so the unknown id learns what a new value is like."""
        first, able = columns.T
        lost = torch.rand(ids.shape, device=ids.device) * (self._rows.counts[ids + first] + 1) < able
        return ids.masked_fill(lost & (ids != PADDING), UNKNOWN)

    @torch.no_grad()
    def logits(self, rows: range) -> tuple[Tensor, Tensor]:
        """The model's logits for these rows, and their labels, on the CPU."""
        self._model.eval()
        pairs = [torch.empty(2, 0)]
        for inputs, labels in self._spool.batches(rows, _SCORED_AT_ONCE, self._device):
            pairs.append(torch.stack([self._model.logits(*inputs), labels]).cpu())
        logits, labels = torch.cat(pairs, 1).double()
        return logits, labels

    def snapshot(self) -> Any:
        return copy.deepcopy((self._model.state_dict(), self._optimizer.state_dict()))

    def restore(self, snapshot: Any) -> None:
        self._model.load_state_dict(snapshot[0])
        self._optimizer.load_state_dict(snapshot[1])

    def finish(self) -> None:
        for parent, name, child in self._places:
            self._tables[child].write_to(child)
            setattr(parent, name, child)
        self._model.zero_grad()
        self._model.cpu().eval()
