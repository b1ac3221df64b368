"""Rankers compiled for a device."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from index.generation.build import load_ranker
from index.generation.manifest import Recipe
from index.serving.requests import DEFAULT_CANDIDATES
from kernels import dpiframe
from kernels.search.candidates import Encoded
from kernels.transfer import to_device
from towers.ctr import example_inputs
from towers.ranker import Ranker
from towers.schema import User

Precision = Literal["float32", "half"]
_SHARED = ("user_ids", "user_numbers")


class CompiledRanker:
    """A ranker run by the DPIFrame executor: for one user and many ads, or for whole rows."""

    def __init__(self, ranker: Ranker, device: torch.device, precision: Precision = "float32") -> None:
        self.ranker, self._device = ranker, device
        module = ranker.module.to(device)
        rows = tuple(tensor.to(device) for tensor in example_inputs(ranker.slots, 8))
        self._for_rows = dpiframe.compile(module, rows, precision=precision)
        self._for_user = dpiframe.compile(module, (rows[0][:1], rows[1][:1], *rows[2:]), precision, _SHARED)

    def warm(self) -> None:
        self._for_user.warm(DEFAULT_CANDIDATES)

    def encode_users(self, users: Sequence[User]) -> tuple[Encoded, dict[str, int]]:
        """The users' inputs on the device, and how many values of each field were unknown."""
        ids, numbers = self.ranker.encode_users(users)
        return (self._send(ids), self._send(numbers)), self.ranker.count_unknown(ids)

    def for_users(self, users: Encoded, ads: Encoded) -> list[torch.Tensor]:
        """Each user's click probabilities for an equal share of the ads."""
        count = users[0].shape[0]
        if count == 1:
            return [self._for_user(*users, *ads)]
        return list(map(self._for_user, *(part.tensor_split(count) for part in (*users, *ads))))

    def for_rows(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._for_rows(*map(self._send, inputs)).cpu().numpy()

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self._device)


class RankerCache:
    """Generations that hold the same ranker share one compiled copy, so most swaps compile nothing."""

    def __init__(self, device: torch.device, precision: Precision = "float32") -> None:
        self.device, self._precision = device, precision
        self._compiled: weakref.WeakValueDictionary[object, CompiledRanker] = weakref.WeakValueDictionary()

    def get(self, folder: Path, recipe: Recipe, name: str) -> CompiledRanker:
        key = (recipe.rankers[name], recipe.columns)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = CompiledRanker(load_ranker(folder, name, recipe.columns), self.device, self._precision)
            compiled.warm()
            self._compiled[key] = compiled
        return compiled
