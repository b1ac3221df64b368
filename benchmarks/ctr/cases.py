"""The DPIFrame paper's grid of models, and inputs for it."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from towers.ctr import MODELS

# Table sizes of the x4 splits in the BARS benchmark.
_SIZES = {
    "avazu": "26 9 9 4051 5461 27 6545 400 33 820509 2903322 7259 7 6 2556 10 11 434 6 70 173 62 9 4",
    "criteo": "44 99 122 41 220 112 80 69 92 6 27 37 72 1446 554 157339 117822 306 18 11882 630 5 39530 5131 156656 "
    "3176 28 11043 148913 12 4560 2003 5 154564 18 17 53031 82 40955",
}
TABLES = {name: [int(size) for size in sizes.split()] for name, sizes in _SIZES.items()}
BATCH = 2048
Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    dim: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.model} {self.data} {self.dim} {self.hidden}"

    def build(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        with device:
            return spread_out(MODELS[self.model](TABLES[self.data], dim=self.dim, hidden=(self.hidden,) * 3))

    def inputs(self, device: torch.device, rows: int = BATCH, count: int = 16) -> list[Inputs]:
        empty = torch.empty(rows, 0, device=device)
        return [(ids, empty, empty.int(), empty.clone()) for ids in random_ids(TABLES[self.data], device, rows, count)]


GRID = [Case(*values) for values in product(MODELS, TABLES, (16, 32), (256, 512, 1024))]
CORNERS = [case for case in GRID if case.data == "criteo" and (case.dim, case.hidden) in ((16, 256), (32, 1024))]


def spread_out(model: nn.Module) -> nn.Module:
    """Give the weights a trained model's size. Some start near zero, which would hide errors and save power."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.1)
        elif isinstance(module, nn.Linear):
            module.reset_parameters()
    return model.eval().requires_grad_(False)


def random_ids(sizes: list[int], device: torch.device, rows: int, count: int) -> list[Tensor]:
    """Uniform ids, which are the hardest on a cache."""
    draws = torch.randint(2**31, (count, rows, len(sizes)), device=device)
    return list((draws % torch.tensor(sizes, device=device)).int())
