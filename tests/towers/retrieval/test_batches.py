import numpy as np
import pytest
import torch

from towers.retrieval import batches
from towers.retrieval.batches import Sampler
from towers.retrieval.examples import Examples
from towers.retrieval.fitting import hold_out
from towers.retrieval.loss import loss_of, scores_of
from towers.retrieval.neighbours import FOLDS
from towers.retrieval.operands import operands_of
from towers.retrieval.quality import full_scores
from towers.retrieval.steps import on_device
from towers.schema import User


@pytest.fixture(scope="module")
def examples(joiner, clicks, model):
    """Every fold has serving's neighbours."""
    links = model.inputs.links
    offsets = np.append(
        np.concatenate([links.neighbour_offsets[:-1] + n * len(links.neighbours) for n in range(FOLDS)]),
        FOLDS * len(links.neighbours),
    )
    links = links._replace(
        neighbour_offsets=offsets,
        neighbours=np.tile(links.neighbours, FOLDS),
        neighbour_weights=np.tile(links.neighbour_weights, FOLDS),
    )
    return Examples(joiner, clicks, model.inputs, model.embed_ads(joiner.ads)[1], links)


def operands(batch, model):
    return on_device(operands_of(batch, model.inputs, True), torch.device("cpu"))


def test_serving_gives_the_score_that_training_optimised(examples, model):
    clicks, joiner, random = examples.clicks, examples.joiner, np.random.default_rng(0)
    numbers, ends = hold_out(clicks, random)
    users = []
    for number in numbers:
        now, fields = (
            clicks.times[ends[number]],
            joiner.user_columns(clicks.columns([ends[number]])).to_pylist()[0],
        )
        earlier = [n for n in range(*clicks.offsets[number : number + 2]) if clicks.times[n] < now]
        users.append(User(fields, [f"a{ad}" for ad in clicks.ads[earlier]], clicks.times[earlier].tolist(), now))
    assert max(len(user.history) for user in users) > model.history_length
    trained = scores_of(model.network, operands(Sampler(examples, ends).held_out(numbers, random), model))
    queries, (vectors, matrix) = model.embed_users(users), model.embed_ads(joiner.ads)
    np.testing.assert_allclose(full_scores(queries, vectors, matrix), trained, atol=1e-4)
    assert np.abs(trained.numpy() - queries.vectors @ vectors.T).max() > 0.5  # HitMatch has a real part in it


def test_held_out_clicks_are_never_targets_and_no_history_reaches_a_target(examples, monkeypatch):
    clicks, random = examples.clicks, np.random.default_rng(0)
    _, ends = hold_out(clicks, random)
    sampler = Sampler(examples, ends)
    monkeypatch.setattr(sampler, "_batch", lambda *parts: drawn.extend(parts) or Sampler._batch(sampler, *parts))
    drawn = []
    next(sampler.draw(1, 500, random))
    _, histories, anchors, firsts, lasts, _ = drawn
    assert (ends < clicks.offsets[1:]).any()
    assert (firsts <= anchors).all() and (anchors < lasts).all() and (lasts <= ends[clicks.owners()[anchors]]).all()
    some = histories.ends > histories.starts
    assert (clicks.times[histories.ends[some] - 1] < clicks.times[firsts[some]]).all()


def test_the_sampled_softmax_estimates_the_full_one(examples, model, monkeypatch):
    def mean_loss(repeats):
        random = np.random.default_rng(0)
        users, ends = hold_out(examples.clicks, random)
        sampler = Sampler(examples, ends)
        drawn = [sampler.held_out(users[:10], random) for _ in range(repeats)]
        with torch.no_grad():
            return np.mean([loss_of(model.network, operands(batch, model)) for batch in drawn]), drawn[0].ads.shape[0]

    full, everyone = mean_loss(1)
    monkeypatch.setattr(batches, "NEGATIVES", 100)
    sampled, some = mean_loss(30)
    assert some < 0.5 * everyone
    assert sampled == pytest.approx(full, abs=0.1)  # without the correction it is lower by about 0.9
