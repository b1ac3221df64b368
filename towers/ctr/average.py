"""The mean of a model's recent weights, which is steadier than the last step's and overfits later."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

_RECENCY = 6  # update t weighs about t to this power, so the latest tenth of the training makes half of the mean


class Average(nn.Module):
    """Its buffers follow the module's tensors, which must be on their device already."""

    updates: torch.Tensor

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        tensors = (*module.parameters(), *module.buffers())
        # An attention mask of infinities has no mean.
        self._followed = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.isfinite().all()]
        self._means = [tensor.detach().clone() for tensor in self._followed]
        for number, mean in enumerate(self._means):
            self.register_buffer(f"mean{number}", mean)
        self.register_buffer("updates", torch.tensor(0))

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        share = (_RECENCY + 1) / (_RECENCY + int(self.updates))
        for mean, tensor in zip(self._means, self._followed, strict=True):
            mean.lerp_(tensor, share)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile the module has the means for its weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for mean, tensor in zip(self._means, self._followed, strict=True):
            mean.data, tensor.data = tensor.data, mean.data
