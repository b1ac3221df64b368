"""The whole score of a batch, and its sampled softmax."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from towers.retrieval.batches import Batch
from towers.retrieval.inputs import Inputs
from towers.retrieval.network import Network, bags_of


def scores_of(network: Network, inputs: Inputs, batch: Batch) -> Tensor:
    """[ads, queries]: towers + IPNN + HitMatch."""
    ads, tallies, kinds = batch.ads, batch.tallies, inputs.features.kinds
    rows = inputs.rows[ads.indices]
    rows[ads.indptr[:-1][batch.as_new]] = 0  # an ad's first feature is its id
    bags = bags_of(ads, rows, kinds[ads.indices], network.shape.kinds)
    tallied_rows, tallied_kinds = inputs.rows[tallies.features], kinds[tallies.features]
    scores = network.embed_ads(bags) @ network.embed_users(batch.ids, tallies, tallied_rows, tallied_kinds).T
    if not network.shape.hitmatch:
        return scores
    # Only features that some competing ad has can matter, and those are few enough for a dense matrix of weights.
    present, columns = np.unique(ads.indices, return_inverse=True)
    numbers = np.full(len(kinds), -1, np.int32)
    numbers[present] = np.arange(len(present))
    entries, weights = network.weigh(
        tallies, tallied_rows, tallied_kinds, np.flatnonzero(numbers[tallies.features] >= 0)
    )
    queries = len(batch.ids)
    cells = numbers[tallies.features[entries]].astype(np.int64) * queries
    cells += np.arange(queries).repeat(np.diff(tallies.offsets))[entries]
    weights = weights.new_zeros(len(present) * queries).scatter_(0, network.tensor(cells), weights).view(-1, queries)
    offsets = network.tensor(ads.indptr[:-1].astype(np.int64))
    return scores + functional.embedding_bag(network.tensor(columns), weights, offsets, mode="sum")


def loss_of(network: Network, inputs: Inputs, batch: Batch) -> Tensor:
    """Each ad stands for as many as its chance of being drawn implies (log-Q). A query's own targets are certain."""
    scores = scores_of(network, inputs, batch)
    places, queries = network.tensor(batch.places), network.tensor(batch.queries)
    corrections = network.tensor(batch.log_chances)[:, None].repeat(1, scores.shape[1])
    corrections[places, queries] = 0
    return -torch.dot((scores - corrections).log_softmax(0)[places, queries], network.tensor(batch.weights))
