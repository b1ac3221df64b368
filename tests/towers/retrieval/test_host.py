import copy
import dataclasses

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from towers.retrieval import RetrievalModel
from towers.retrieval.bags import Bags
from towers.retrieval.crosses import Histories, tally
from towers.retrieval.network import POOLS, Network
from towers.retrieval.operands import gate_blocks, pool_bags
from towers.schema import User

COLUMNS = pa.schema({"country": pa.string(), "age": pa.float64(), "interests": pa.list_(pa.string())})
FIELDS = st.fixed_dictionaries(
    {},
    optional={
        "country": st.sampled_from(["c0", "c1", "new", "", None]),
        "age": st.none() | st.integers(15, 30),
        "interests": st.lists(st.sampled_from(["x", "y", "z", "new", "", None]), max_size=5),
    },
)
ADS = st.integers(0, 299).map("a{}".format) | st.sampled_from(["a1", "gone", "", "a\0", "é"])
TIMES = st.none() | st.integers(0, 10**7).map(float)


@st.composite
def users(draw):
    history = draw(st.lists(ADS, max_size=15))
    times = draw(st.just([]) | st.lists(TIMES, min_size=len(history), max_size=len(history)))
    return User(draw(FIELDS), history, times, draw(TIMES))


@pytest.fixture(
    scope="module",
    params=[{}, {"ipnn_rank": 0, "hitmatch": False}, {"width": 37, "tower_dim": 71}],
    ids=["whole", "towers", "wide"],
)
def drawn(request, model):
    """Every weight is random, so that none can be left out unnoticed."""
    network = Network(dataclasses.replace(model.network.shape, **request.param)).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.normal_(0, 0.3, generator=generator)
    return RetrievalModel(model.inputs, network), copy.deepcopy(network).double()


def reference(inputs, network, user):
    """By the table encoder and the network that training uses, in float64."""
    numbers = {f"a{number}": number for number in range(300)}
    clicks = list(zip(user.history, user.times or [None] * len(user.history), strict=True))[-inputs.history_length :]
    ads, times = np.array([numbers.get(ad, -1) for ad, _ in clicks], np.int32), np.array([t for _, t in clicks], float)
    spans = np.array([0]), np.array([len(ads)]), np.array([user.now], float), np.array([inputs.longest_pause])
    tallies = tally(Histories(ads, times, *spans), inputs.links)
    tallies = tallies._replace(counts=tallies.counts.astype(float), totals=tallies.totals.astype(float))
    ids = inputs.encoder.encode_table(pa.Table.from_pylist([user.fields], COLUMNS)).ids
    places = np.arange(1, len(inputs.rows) + 1, dtype=np.int32) * network.shape.hitmatch
    kinds, rows, cells, counts = map(torch.from_numpy, gate_blocks(tallies, inputs, places))
    weights = network.weigh(kinds, rows, counts)[cells > 0]
    weighed = dict(zip((cells[cells > 0] - 1).tolist(), weights.tolist(), strict=True))
    pools = Bags(*map(torch.from_numpy, pool_bags(tallies, inputs)), POOLS)
    return network.embed_users(torch.from_numpy(ids), pools)[0].numpy(), weighed


@given(st.lists(users(), min_size=1, max_size=3))
def test_the_compiled_user_is_the_network_s(drawn, batch):
    model, network = drawn
    vectors, offsets, features, weights, _ = dataclasses.astuple(model.embed_users(batch))
    for user, vector, start, end in zip(batch, vectors, offsets[:-1], offsets[1:], strict=True):
        expected, weighed = reference(model.inputs, network, user)
        np.testing.assert_allclose(vector, expected, rtol=1e-5, atol=5e-5)
        assert sorted(features[start:end]) == sorted(weighed)
        np.testing.assert_allclose(weights[start:end], [weighed[f] for f in features[start:end]], rtol=1e-5, atol=1e-5)
