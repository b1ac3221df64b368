"""Training the retrieval model."""

import copy
import math
from typing import Any

import numpy as np
import torch

from towers.clicks import Clicks, Joiner, spans
from towers.options import TrainingOptions
from towers.progress import Progress
from towers.retrieval.batches import Batch, Examples, Sampler
from towers.retrieval.crosses import tally
from towers.retrieval.inputs import fit_inputs
from towers.retrieval.loss import loss_of
from towers.retrieval.model import Inputs, RetrievalModel
from towers.retrieval.neighbours import neighbour_tables
from towers.retrieval.network import Network, Shape
from towers.retrieval.quality import full_scores, incidence, judge, most_users

LEARNING_RATE = 0.01
TOWER_RATE = 0.002
DECAY = 1.5
AVERAGING = 0.03
QUERIES = 128
VALIDATION_USERS = 2048
VALIDATION_SHARE = 0.1
PATIENCE = 2
MIN_GAIN = 0.002
FINAL_SHARE = 0.3
WIDTH = 4
DEBUG = False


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
            [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
            fused=True,
        )

    def learn(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        loss_of(self._network, self._inputs, batch).backward()
        self._optimizer.step()
        self.steps += 1
        for average, current in zip(self.average.parameters(), self._network.parameters(), strict=True):
            average.lerp_(current.detach(), max(AVERAGING, 4 / (self.steps + 3)))

    def state(self) -> list[Any]:
        return [self.steps, *(part.state_dict() for part in (self._network, self.average, self._optimizer))]

    def restore(self, state: list[Any]) -> None:
        self.steps = state[0]
        for part, saved in zip((self._network, self.average, self._optimizer), state[1:], strict=True):
            part.load_state_dict(saved)

    def loss(self, batches: list[Batch]) -> float:
        losses = [loss_of(self.average, self._inputs, batch).item() for batch in batches]
        return float(np.average(losses, weights=[len(batch.ids) for batch in batches])) if batches else math.nan


def fit_retrieval(
    joiner: Joiner, clicks: Clicks, options: TrainingOptions, device: torch.device, progress: Progress
) -> tuple[RetrievalModel, dict[str, Any]]:
    """Learn until held-out clicks stop improving, and then from those too."""
    random = np.random.default_rng(options.seed)
    torch.manual_seed(options.seed)
    *folds, whole = neighbour_tables(clicks, len(joiner.ads))
    inputs, matrix = fit_inputs(joiner, clicks, whole, options.history_length)
    sizes = np.concatenate([[0], *(np.diff(table[0]) for table in folds)])
    links = inputs.links._replace(
        neighbour_offsets=sizes.cumsum(),
        neighbours=np.concatenate([t[1] for t in folds]),
        neighbour_weights=np.concatenate([t[2] for t in folds]),
    )
    examples = Examples(joiner, clicks, inputs, matrix, links)
    users, ends = hold_out(clicks, random)
    sampler, learner = Sampler(examples, ends, random), Learner(inputs, options, device)
    validation = [sampler.held_out(users[first : first + QUERIES]) for first in range(0, len(users), QUERIES)]
    epoch = max(10, len(clicks.ads) // len(sampler.draw(QUERIES).queries))
    best, stale, most, saved = math.inf, 0, options.epochs * epoch, None
    while learner.steps < most and stale < PATIENCE:
        for _ in range(min(max(25, learner.steps // 5), most - learner.steps)):
            learner.learn(sampler.draw(QUERIES))
            progress("training retrieval", learner.steps, 0)
        loss = learner.loss(validation)
        if DEBUG:
            print(learner.steps, epoch, round(loss, 4), flush=True)
        stale = 0 if loss < best - MIN_GAIN else stale + 1
        if loss < best:
            best, saved = loss, copy.deepcopy(learner.state())
    if saved:
        learner.restore(saved)
    report = _validate(examples, RetrievalModel(inputs, copy.deepcopy(learner.average)), users, ends)
    sampler = Sampler(examples, clicks.offsets[1:], random)
    final = max(25, int(FINAL_SHARE * learner.steps))
    for step in range(final):
        learner.learn(sampler.draw(QUERIES))
        progress("learning the latest clicks", step + 1, final)
    return RetrievalModel(inputs, learner.average), report | {"steps": learner.steps, "loss": best}


def _validate(examples: Examples, model: RetrievalModel, users: np.ndarray, ends: np.ndarray) -> dict[str, float]:
    """Every ad is offered, as by a server that is not told to exclude any."""
    clicks, (vectors, matrix) = examples.clicks, model.embed_ads(examples.joiner.ads)
    users = users[: most_users(len(vectors))]
    starts, stops = ends[users], clicks.offsets[users + 1]
    owners = np.arange(len(users)).repeat(stops - starts)

    def scorer(rows: slice) -> np.ndarray:
        ids, histories, _ = examples.queries(users[rows], starts[rows])
        return full_scores(model.embed_tallies(ids, tally(histories, examples.links)), vectors, matrix)

    return judge(scorer, incidence(owners, clicks.ads[spans(starts, stops)], (len(users), len(vectors))))


def hold_out(clicks: Clicks, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some users, and for every user where training must stop: those users' latest clicks validate."""
    users = random.permutation(len(clicks.users))[:VALIDATION_USERS]
    starts, ends = clicks.offsets[users], clicks.offsets[users + 1]
    cuts = ends - np.ceil(VALIDATION_SHARE * (ends - starts)).astype(np.int64)
    _, cuts = clicks.before(clicks.users[users], clicks.times[cuts], 0)
    room = 1.5 * VALIDATION_SHARE * len(clicks.ads)
    fits = ends - cuts <= room
    kept = fits & (((ends - cuts) * fits).cumsum() <= room)
    limits = clicks.offsets[1:].copy()
    limits[users[kept]] = cuts[kept]
    return users[kept], limits
