"""The whole score of a batch, and its sampled softmax. No shape depends on a value, so nothing waits for a GPU."""

import torch
from torch import Tensor

from towers.retrieval.bags import Bags, sum_bags
from towers.retrieval.network import POOLS, Network
from towers.retrieval.operands import Operands


def scores_of(network: Network, batch: Operands) -> Tensor:
    """[queries, ads]: towers + IPNN + HitMatch. The other way round, the softmax took 70% of a GPU's step."""
    ads, queries = len(batch.stands_for), len(batch.ids)
    vectors = network.embed_ads(Bags(batch.ad_rows, batch.ad_bags, batch.ad_weights, ads * network.shape.kinds))
    users = network.embed_users(batch.ids, Bags(batch.pool_rows, batch.pool_bags, batch.pool_weights, queries * POOLS))
    scores = users @ vectors.T
    if not network.shape.hitmatch:
        return scores
    entries = network.weigh(batch.gate_kinds, batch.gate_rows, batch.gate_counts).flatten()
    weights = entries.new_zeros(len(batch.features) * queries).index_add_(0, batch.gate_cells.flatten(), entries)
    matches = Bags(batch.match_rows, batch.match_bags, batch.match_weights, ads)
    return scores.add_(sum_bags(weights.view(-1, queries), matches).T)


def loss_of(network: Network, batch: Operands) -> Tensor:
    """Each ad stands for as many as its chance of being drawn implies (log-Q). A query's own targets are certain."""
    scores = scores_of(network, batch).add_(batch.stands_for.log())
    targets = batch.target_queries * scores.shape[1] + batch.target_places
    scores.detach().view(-1).index_add_(0, targets, batch.target_log_chances)  # a constant needs no gradient
    return -torch.dot(scores.log_softmax(1).view(-1).index_select(0, targets), batch.target_weights)
