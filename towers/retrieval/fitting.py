"""Training the retrieval model."""

import copy
import math
from typing import Any

import numpy as np
import torch

from towers.clicks import Clicks, Joiner
from towers.options import TrainingOptions
from towers.progress import Progress
from towers.retrieval.batches import Batch, Examples, Sampler
from towers.retrieval.inputs import fit_inputs
from towers.retrieval.loss import loss_of
from towers.retrieval.model import Inputs, RetrievalModel
from towers.retrieval.neighbours import neighbour_tables
from towers.retrieval.network import Network, Shape

LEARNING_RATE = 0.01
TOWER_RATE = 0.002
DECAY = 0.3
AVERAGING = 0.03
QUERIES = 128
VALIDATION_USERS = 2048
VALIDATION_SHARE = 0.1
PATIENCE = 2
MIN_GAIN = 0.002
FINAL_SHARE = 0.3
WIDTH = 4


class Learner:
    """A network under training, and the running average of its weights, which is what gets judged and kept."""

    def __init__(self, inputs: Inputs, options: TrainingOptions, device: torch.device) -> None:
        width, coders = options.dim // WIDTH, inputs.encoder.coders
        rank = WIDTH // 2 if options.ipnn else 0
        shape = Shape(
            width=width,
            tower_dim=options.dim - rank * width,
            ipnn_rank=rank,
            hitmatch=options.hitmatch,
            kinds=len(inputs.features.sizes),
            embedded=int(inputs.rows.max()),
            user_sizes=[coder.size for coder in coders],
            user_widths=[coder.width for coder in coders],
        )
        self._inputs, self._network, self.steps = inputs, Network(shape).to(device), 0
        self.average = copy.deepcopy(self._network).eval().requires_grad_(False)
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for name, parameter in self._network.named_parameters():
            rate = TOWER_RATE if "tower" in name else LEARNING_RATE
            groups.setdefault((rate, 0.0 if name.startswith("gate") or "mix" in name else DECAY), []).append(parameter)
        self._optimizer = torch.optim.AdamW(
            [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()], fused=True
        )

    def learn(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        loss_of(self._network, self._inputs, batch).backward()
        self._optimizer.step()
        self.steps += 1
        for average, current in zip(self.average.parameters(), self._network.parameters(), strict=True):
            average.lerp_(current.detach(), max(AVERAGING, 4 / (self.steps + 3)))

    def loss(self, batches: list[Batch]) -> float:
        losses = [loss_of(self.average, self._inputs, batch).item() for batch in batches]
        return float(np.average(losses, weights=[len(batch.ids) for batch in batches]))


def fit_retrieval(
    joiner: Joiner, clicks: Clicks, options: TrainingOptions, device: torch.device, progress: Progress
) -> tuple[RetrievalModel, dict[str, Any]]:
    """Learn until held-out clicks stop improving, and then from those too."""
    random = np.random.default_rng(options.seed)
    torch.manual_seed(options.seed)
    *folds, whole = neighbour_tables(clicks, len(joiner.ads))
    inputs, matrix = fit_inputs(joiner, clicks, whole, options.history_length)
    sizes = np.concatenate([[0], *(np.diff(table[0]) for table in folds)])
    links = inputs.links._replace(neighbour_offsets=sizes.cumsum(), neighbours=np.concatenate([t[1] for t in folds]), neighbour_weights=np.concatenate([t[2] for t in folds]))
    examples = Examples(joiner, clicks, inputs, matrix, links)
    users, ends = hold_out(clicks, random)
    sampler, learner = Sampler(examples, ends, random), Learner(inputs, options, device)
    validation = [sampler.held_out(users[first : first + QUERIES]) for first in range(0, len(users), QUERIES)]
    epoch = max(10, len(clicks.ads) // len(sampler.draw(QUERIES).queries))
    best, stale, most = math.inf, 0, options.epochs * epoch
    while learner.steps < most and stale < PATIENCE:
        for _ in range(min(max(25, learner.steps // 5), most - learner.steps)):
            learner.learn(sampler.draw(QUERIES))
            progress("training retrieval", learner.steps, 0)
        loss = learner.loss(validation)
        progress(f"DEBUG {loss:.4f}", learner, epoch)
        stale = 0 if loss < best - MIN_GAIN else stale + 1
        best = min(best, loss)
    sampler = Sampler(examples, clicks.offsets[1:], random)
    final = max(25, int(FINAL_SHARE * learner.steps))
    for step in range(final):
        learner.learn(sampler.draw(QUERIES))
        progress("learning the latest clicks", step + 1, final)
    return RetrievalModel(inputs, learner.average), {"steps": learner.steps}


def hold_out(clicks: Clicks, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some users, and for every user where training must stop: those users' latest clicks validate."""
    users = random.permutation(len(clicks.users))[:VALIDATION_USERS]
    starts, ends = clicks.offsets[users], clicks.offsets[users + 1]
    cuts = ends - np.ceil(VALIDATION_SHARE * (ends - starts)).astype(np.int64)
    _, cuts = clicks.before(clicks.users[users], clicks.times[cuts], 0)
    kept = (ends - cuts).cumsum() <= 1.5 * VALIDATION_SHARE * len(clicks.ads)
    limits = clicks.offsets[1:].copy()
    limits[users[kept]] = cuts[kept]
    return users[kept], limits
