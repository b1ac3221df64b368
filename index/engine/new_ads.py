"""The ads that have had few impressions, as a mask for each set of ads."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from index.delivery.impressions import ImpressionCounts
from kernels.masks.bits import pack
from kernels.transfer import to_device
from towers.names import Names


@dataclass(slots=True)
class _Mask:
    version: int
    words: np.ndarray  # never changed: another `_Mask` takes this one's place
    is_empty: bool
    on_device: torch.Tensor | None = None


class NewAds:
    """One thread calls `catch_up`, beside the batches. A mask made meanwhile is mended by the next call."""

    def __init__(self, counts: ImpressionCounts, device: torch.device) -> None:
        self._counts, self._device, self.enough = counts, device, counts.enough
        self._masks: weakref.WeakKeyDictionary[Names, _Mask] = weakref.WeakKeyDictionary()
        self._version = 0

    def __contains__(self, ad_id: str) -> bool:
        return not self._counts.have_enough(pa.array([ad_id]))[0]

    def any_among(self, ids: Names) -> bool:
        """The first call for a set of ads passes over them."""
        return not self._mask(ids).is_empty

    def mask(self, ids: Names) -> torch.Tensor:
        mask = self._mask(ids)
        if mask.on_device is None:
            mask.on_device = to_device(mask.words[None], self._device)
        return mask.on_device

    def catch_up(self, sets: Iterable[Names]) -> None:
        done, before = self._counts.catch_up(), self._version
        if done is None or len(done):
            self._version += 1
        for ids in sets:
            mask = self._mask(ids)
            if mask.version == self._version:
                continue
            if done is None or mask.version != before:
                self._masks[ids] = self._made(ids)
                continue
            rows, words = ids.find(done), mask.words.copy()
            rows = rows[rows >= 0]
            np.bitwise_and.at(words, rows >> 5, ~(1 << (rows & 31)).astype(np.int32))
            self._masks[ids] = _Mask(self._version, words, not words.any())

    def _mask(self, ids: Names) -> _Mask:
        return self._masks.get(ids) or self._masks.setdefault(ids, self._made(ids))

    def _made(self, ids: Names) -> _Mask:
        version = self._version  # read first, so that the mask is never older than it says
        words = pack(~self._counts.have_enough(ids.array))
        return _Mask(version, words, not words.any())
