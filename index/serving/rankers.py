"""Rankers compiled for a device."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from index.generation.build import load_ranker
from index.generation.manifest import Recipe
from index.serving.requests import DEFAULT_CANDIDATES
from kernels.ranking import Encoded, Precision, Ranking
from kernels.transfer import to_device
from towers.ctr import example_inputs
from towers.ranker import Ranker
from towers.schema import User


class CompiledRanker:
    """A ranker run by the DPIFrame executor: for users and their ads, or for whole rows."""

    def __init__(self, ranker: Ranker, device: torch.device, precision: Precision = "float32") -> None:
        self.ranker, self._device = ranker, device
        self.used = False
        examples = [tensor.to(device) for tensor in example_inputs(ranker.slots, 8)]
        self._ranking = Ranking(ranker.module.to(device), examples, precision)

    def warm(self) -> None:
        self._ranking.warm(DEFAULT_CANDIDATES)

    def for_users(self, users: Sequence[User], ads: Encoded) -> tuple[torch.Tensor, dict[str, int]]:
        """The ads' click probabilities, an equal share for each user; and how many values of each field were new."""
        ids, numbers = self.ranker.encode_users(users)
        self.used = True
        return self._ranking.for_users(ids, numbers, ads), self.ranker.count_unknown(ids)

    def for_rows(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._ranking.for_rows(*(to_device(array, self._device) for array in inputs)).cpu().numpy()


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
