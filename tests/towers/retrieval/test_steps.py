import copy
import itertools
import threading

import numpy as np
import pytest
import torch

from kernels.device import CPU
from towers.options import TrainingOptions
from towers.retrieval import batches, network
from towers.retrieval.batches import Sampler
from towers.retrieval.examples import Examples
from towers.retrieval.learner import Learner
from towers.retrieval.loss import loss_of, scores_of
from towers.retrieval.operands import operands_of
from towers.retrieval.steps import Packer, ahead, on_device


@pytest.fixture(scope="module")
def examples(joiner, clicks):
    return Examples.before(joiner, clicks, clicks.offsets[1:], 12)


@pytest.fixture
def sampler(examples, monkeypatch):
    monkeypatch.setattr(batches, "NEGATIVES", 100)
    return Sampler(examples, examples.clicks.offsets[1:])


def test_the_loss_is_a_plain_softmax_over_the_corrected_scores(sampler, model):
    (batch,) = sampler.draw(1, 20, np.random.default_rng(0))
    batch = batch._replace(places=np.append(batch.places[0], batch.places), queries=np.append(0, batch.queries))
    batch = batch._replace(weights=np.append(np.float32(0.5), batch.weights))  # a target that comes twice
    operands = on_device(operands_of(batch, model.inputs, True), CPU)
    corrections = np.tile(batch.log_chances[:, None], len(batch.ids))
    corrections[batch.places, batch.queries] = 0
    logits = scores_of(model.network, operands).double().numpy().T - corrections
    losses = np.log(np.exp(logits).sum(0))[batch.queries] - logits[batch.places, batch.queries]
    assert loss_of(model.network, operands).item() == pytest.approx(losses @ batch.weights, rel=1e-5)


def test_an_ad_that_counts_as_new_is_scored_without_its_id(sampler, model):
    (batch,) = sampler.draw(1, 20, np.random.default_rng(0))
    assert batch.as_new.any()
    bare = batch.ads.copy()
    bare.data[bare.indptr[:-1][batch.as_new]] = 0
    bare.eliminate_zeros()
    inputs = model.inputs
    wanted = network.bags_of(bare, inputs.rows[bare.indices], inputs.features.kinds[bare.indices], 4)
    found = operands_of(batch, inputs, True)
    for array, expected in zip((found.ad_rows, found.ad_bags, found.ad_weights), wanted[:3], strict=True):
        np.testing.assert_array_equal(array, expected)


def test_padding_changes_neither_the_loss_nor_a_gradient(sampler, model):
    (batch,) = sampler.draw(1, 20, np.random.default_rng(0))
    operands, results = operands_of(batch, model.inputs, True), []
    plain, padded = on_device(operands, CPU), Packer(pinned=False)(operands).operands()
    assert all(len(longer) > len(array) for longer, array in zip(padded[1:], plain[1:], strict=True))
    for each in (plain, padded):
        learning = copy.deepcopy(model.network).requires_grad_()
        loss = loss_of(learning, each)
        results.append([loss, *torch.autograd.grad(loss, list(learning.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("hitmatch", [True, False])
def test_a_gpu_replays_the_steps_that_a_cpu_takes(examples, sampler, monkeypatch, hitmatch):
    monkeypatch.setattr(network, "DROPOUT", 0.0)
    random, losses = np.random.default_rng(0), []
    drawn = [batch for size in (20, 40, 20) for batch in sampler.draw(8, size, random)]
    for device in (CPU, torch.device("cuda")):
        torch.manual_seed(0)
        learner = Learner(examples.inputs, 1000, TrainingOptions(dim=16, hitmatch=hitmatch), device)
        losses.append([])
        for number, batch in enumerate(drawn):
            learner.learn(learner.prepare(batch))
            if number == 20:
                learner.restore(learner.snapshot())
            losses[-1].append(learner.loss([learner.operands(drawn[0])]))
    assert losses[0][-1] < losses[0][0] - 0.1
    np.testing.assert_allclose(*losses, atol=2e-3)


@pytest.mark.parametrize("cores", [1, 8])
def test_batches_come_in_order_and_a_failure_stops_the_threads(monkeypatch, cores):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    items = ahead(lambda number: [number, 1 / (9 - number)], CPU)
    assert list(itertools.islice(items, 0, 18, 2)) == list(range(9))
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("batches")]
