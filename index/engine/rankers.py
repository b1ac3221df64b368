"""Rankers compiled for a device."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from index.ad_tables import record_columns
from index.engine.user_tower import shared_tower
from index.generation.build import load_ranker
from index.generation.manifest import Recipe
from index.query.messages import DEFAULT_CANDIDATES
from kernels import dpiframe
from kernels.matching import match_rows
from kernels.ranking import WARMED_USERS, Encoded, Precision, Ranking
from kernels.transfer import to_device, to_scratch
from towers.ctr import example_inputs
from towers.ranker import Ranker
from towers.retrieval.model import Readings
from towers.schema import User
from towers.stack import AnyRanker, Stack

_USERS_AT_ONCE = 64  # where each row has a user of its own


class CompiledClassic:
    """A click model run by the DPIFrame executor: for users and their ads, or for whole rows."""

    def __init__(self, ranker: Ranker, device: torch.device, precision: Precision) -> None:
        self.ranker, self._device = ranker, device
        self.used = False
        examples = [tensor.to(device) for tensor in example_inputs(ranker.slots, 8)]
        self._ranking = Ranking(ranker.module.to(device), examples, precision)

    def warm(self) -> None:
        self._ranking.warm(DEFAULT_CANDIDATES)

    def for_users(
        self, users: Sequence[User], ads: Encoded, readings: Readings | None = None, counts: np.ndarray | None = None
    ) -> tuple[torch.Tensor, dict[str, int]]:
        """The ads' click probabilities, an equal share for each user; and how many values of each field were new.

        Only the first `counts` of each share are needed.
        """
        ids, numbers = self.ranker.encode_users(users)
        self.used = True
        return self._ranking.for_users(ids, [numbers], ads, counts), self.ranker.count_unknown(ids)

    def for_rows(self, user: User, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Each row's raw cells are laid over the user's."""
        return self._run(self.ranker.encode_rows(rows, user))

    def for_table(self, table: pa.Table) -> np.ndarray:
        return self._run(self.ranker.encode_table(table))

    def _run(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._ranking.for_rows(*(to_device(array, self._device) for array in inputs)).cpu().numpy()


class CompiledStack:
    """The default ranker, as two compiled models: one runs once for each user, and one for each of their ads."""

    def __init__(self, ranker: Stack, device: torch.device, precision: Precision) -> None:
        self.ranker, self._device = ranker, device
        self.used = False
        self._tower = shared_tower(ranker.retrieval, device)
        reader, scorer = ranker.reader, ranker.module
        if device.type == "cuda":
            reader, scorer = copy.deepcopy(reader).to(device), copy.deepcopy(scorer).to(device)
        history, *inputs = (tensor.to(device) for tensor in ranker.example_inputs(8))
        self._read = dpiframe.compile(reader, (history,), precision)
        self._ranking = Ranking(scorer, inputs, precision)

    def warm(self) -> None:
        self._read.warm(*range(1, WARMED_USERS + 1))
        self._ranking.warm(DEFAULT_CANDIDATES)
        self.for_rows(User({}), [{}])
        self.used = False

    def for_users(
        self, users: Sequence[User], ads: Encoded, readings: Readings | None = None, counts: np.ndarray | None = None
    ) -> tuple[torch.Tensor, dict[str, int]]:
        """As `CompiledClassic`'s. `readings` spares the user tower a second run, if they are this ranker's model's."""
        ranker, self.used = self.ranker, True
        if readings is None or readings.model is not ranker.retrieval:
            readings = ranker.retrieval.read(users, self._tower)
        ids, numbers, history = ranker.encode_users(users, readings)
        states = self._read(to_scratch(history, self._device))
        matched = match_rows(readings.queries, (readings.offsets, readings.clicks), ads, ranker.feature_columns)
        return self._ranking.for_users(ids, [*numbers, states], (ads[0], matched), counts), ranker.count_unknown(ids)

    def for_rows(self, user: User, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
        names = [field.name for field in self.ranker.fields if field.role == "ad"]
        columns = record_columns([{name: row.get(name, user.fields.get(name)) for name in names} for row in rows])
        ads, users = self.ranker.encode_ads(pa.table(columns)), [self.ranker.user_of(user, row) for row in rows]
        if users and users.count(users[0]) == len(users):
            return self._run(users[:1], ads)
        parts = (slice(first, first + _USERS_AT_ONCE) for first in range(0, len(rows), _USERS_AT_ONCE))
        found = [self._run(users[part], [array[part] for array in ads]) for part in parts]
        return np.concatenate([np.empty(0, np.float32), *found])

    def for_table(self, table: pa.Table) -> np.ndarray:
        return self.for_rows(User({}), table.to_pylist())

    def _run(self, users: Sequence[User], ads: Sequence[np.ndarray]) -> np.ndarray:
        ids, numbers = (to_device(array, self._device) for array in ads)
        return self.for_users(users, (ids, numbers))[0].cpu().numpy()


CompiledRanker = CompiledClassic | CompiledStack


def compile_ranker(ranker: AnyRanker, device: torch.device, precision: Precision = "float32") -> CompiledRanker:
    if isinstance(ranker, Stack):
        return CompiledStack(ranker, device, precision)
    return CompiledClassic(ranker, device, precision)


class RankerCache:
    """Generations that hold the same ranker share one compiled copy, so most swaps compile nothing."""

    def __init__(self, device: torch.device, precision: Precision = "float32") -> None:
        self.device, self._precision = device, precision
        self._compiled: weakref.WeakValueDictionary[object, CompiledRanker] = weakref.WeakValueDictionary()

    def get(self, folder: Path, recipe: Recipe, name: str) -> CompiledRanker:
        key = (recipe.rankers[name], recipe.columns)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = compile_ranker(load_ranker(folder, name, recipe.columns), self.device, self._precision)
            compiled.warm()
            self._compiled[key] = compiled
        return compiled
