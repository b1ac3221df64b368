"""Training the retrieval model: until held-out clicks stop improving, and then on those too."""

import copy
import math

import numpy as np
import torch

from towers.clicks import Clicks, Joiner, spans
from towers.options import TrainingOptions
from towers.progress import Progress
from towers.retrieval.batches import Batch, Examples, Sampler
from towers.retrieval.crosses import tally
from towers.retrieval.inputs import fit_inputs
from towers.retrieval.learner import Learner
from towers.retrieval.model import RetrievalModel
from towers.retrieval.neighbours import find_neighbours
from towers.retrieval.quality import full_scores, incidence, judge, most_users

QUERIES = 128  # in a batch, or more where each has few targets
VALIDATION_USERS = 2048
VALIDATION_SHARE = 0.1  # of each of those users' clicks
ROUND = 25  # the fewest steps between two validations; later rounds add a fifth to the steps so far
PATIENCE = 3  # rounds
LEAST_GAIN = 0.003  # of the loss; a round that gains less does not put off the stop
FINAL_SHARE = 0.25  # more steps, on all clicks
TREND_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


def fit_retrieval(
    joiner: Joiner, clicks: Clicks, options: TrainingOptions, device: torch.device, progress: Progress
) -> tuple[RetrievalModel, dict[str, float]]:
    """The model, and its figures on the held-out clicks before it learned them."""
    progress("retrieval: finding neighbours", 0, 0)
    neighbours, folds = find_neighbours(clicks, len(joiner.ads))
    inputs, matrix = fit_inputs(joiner, clicks, neighbours, options.history_length)
    links = inputs.links._replace(
        neighbour_offsets=folds.offsets, neighbours=folds.ads, neighbour_weights=folds.weights
    )
    examples, random = Examples(joiner, clicks, inputs, matrix, links), np.random.default_rng(options.seed)
    users, ends = hold_out(clicks, random)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed)
        sampler, learner = Sampler(examples, ends, random), Learner(inputs, len(clicks.ads), options, device)
        shares, trend = sampler.popularity()
        learner.set_popularity(shares, 0 * trend)
        targets = len(sampler.draw(QUERIES).queries) / QUERIES
        size = int(np.clip(min(len(clicks.ads) / 50, 1024) / targets, QUERIES, 4 * QUERIES))
        validation = [sampler.held_out(users[first : first + size]) for first in range(0, len(users), size)]
        most = options.epochs * max(10, int(len(clicks.ads) / (size * targets)))
        _learn(learner, sampler, size, validation, most, progress)

        def loss_with_trend(weight: float) -> float:
            learner.set_popularity(shares, weight * trend)
            return learner.loss(validation)

        weight = min(TREND_WEIGHTS, key=loss_with_trend)  # the first, where every loss is NaN
        loss = loss_with_trend(weight)
        report = _validate(examples, RetrievalModel(inputs, copy.deepcopy(learner.average)), users, ends)

        sampler, final = Sampler(examples, clicks.offsets[1:], random), max(ROUND, int(FINAL_SHARE * learner.steps))
        shares, trend = sampler.popularity()
        learner.set_popularity(shares, 0 * trend)
        for step in range(final):
            learner.learn(sampler.draw(size))
            progress("retrieval: learning the latest clicks", step + 1, final)
        learner.set_popularity(shares, weight * trend)
    return RetrievalModel(inputs, learner.average), report | {
        "retrieval_steps": learner.steps,
        "retrieval_loss": loss,
        "trend_weight": weight,
    }


def hold_out(clicks: Clicks, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some users, whose latest clicks validate, and for every user the click at which training stops."""
    users = random.permutation(len(clicks.users))[:VALIDATION_USERS]
    starts, ends = clicks.offsets[users], clicks.offsets[users + 1]
    cuts = ends - np.ceil(VALIDATION_SHARE * (ends - starts)).astype(np.int64)
    _, cuts = clicks.before(clicks.users[users], clicks.times[cuts], 0)  # no moment is cut in two
    room = 1.5 * VALIDATION_SHARE * len(clicks.ads)
    fits = ends - cuts <= room
    kept = fits & (((ends - cuts) * fits).cumsum() <= room)
    limits = clicks.offsets[1:].copy()
    limits[users[kept]] = cuts[kept]
    return users[kept], limits


def _learn(
    learner: Learner, sampler: Sampler, size: int, validation: list[Batch], most: int, progress: Progress
) -> None:
    """Leave the learner as it was after its best round. With nothing to validate on, that is the first."""
    least, stale, best = math.inf, 0, learner.snapshot()
    while stale < PATIENCE and learner.steps < most:
        for _ in range(min(max(ROUND, learner.steps // 5), most - learner.steps)):
            learner.learn(sampler.draw(size))
            progress("retrieval: training steps", learner.steps, 0)
        if not validation:
            return
        loss = learner.loss(validation)
        stale = 0 if loss < least - LEAST_GAIN else stale + 1
        if loss < least:
            least, best = loss, learner.snapshot()
    learner.restore(best)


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
