"""A retrieval model's user tower on a device."""

import weakref

import torch

from kernels.user_tower import Embed, user_tower
from towers.retrieval import RetrievalModel

_TOWERS: weakref.WeakKeyDictionary[RetrievalModel, dict[torch.device, Embed]] = weakref.WeakKeyDictionary()


def shared_tower(model: RetrievalModel, device: torch.device) -> Embed:
    """Generations that hold the same model share one copy on the device."""
    towers, side = _TOWERS.setdefault(model, {}), model.user_side
    if device not in towers:
        towers[device] = user_tower(side, side.arrays, side.sizes, device)
    return towers[device]
