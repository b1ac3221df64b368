import copy
import dataclasses
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kernels
from kernels.user_tower import user_tower
from towers.retrieval import crosses
from towers.retrieval.bags import Bags
from towers.retrieval.crosses import MAX_FEATURES, Histories, Links, newest_first, tally
from towers.retrieval.host import UserSide
from towers.retrieval.network import FAINT, GATE_WIDTH, POOLS, Network, Shape
from towers.retrieval.operands import gate_blocks, pool_bags

ADS, VALUES, KINDS, EMBEDDED = 3000, 5000, 7, 900
LENGTHS = [0, 1, 2, 50, 63, 64, 65, 130, 1100]
SHAPES = {
    "usual": Shape(32, 64, 2, True, KINDS, EMBEDDED, [9, 40, 5], [1, 4, 1]),
    "towers alone": Shape(4, 9, 0, False, KINDS, EMBEDDED, [], []),
    "wide": Shape(70, 500, 2, True, KINDS, EMBEDDED, [30, 3], [1100, 1]),
}


def draw_inputs(random, most_values):
    """Some ads have no feature or neighbour, and common values are shared by many."""

    def compressed(most, first, count):
        rows = [first + np.unique((count * random.random(n) ** 3).astype(int)) for n in random.integers(most, size=ADS)]
        return np.cumsum([0, *map(len, rows)]), np.concatenate(rows).astype(np.int32)

    (offsets, values), near = compressed(most_values, 0, ADS + VALUES), compressed(33, 0, ADS)
    weights, reach = random.random(len(near[1]), np.float32), random.integers(50, size=ADS + VALUES).astype(np.float32)
    kinds = np.r_[np.zeros(ADS), random.integers(1, KINDS, VALUES)].astype(np.int16)
    rows = (random.integers(EMBEDDED + 1, size=len(kinds)) * (random.random(len(kinds)) < 0.8)).astype(np.int32)
    links = Links(offsets, values, *near, weights, reach)
    return SimpleNamespace(links=links, rows=rows, features=SimpleNamespace(kinds=kinds, sizes=np.bincount(kinds)))


def draw_users(random, shape, lengths):
    """Times repeat, go missing and run backwards, and some users have none."""
    ends, users, clicks = np.cumsum(lengths), len(lengths), sum(lengths)
    ads = (ADS * random.random(clicks) ** 2).astype(int) - (random.random(clicks) < 0.02)
    times = 3600.0 * np.cumsum(random.choice([0, 0, 1, 30, -1], clicks)) + random.choice([0, 0, 0, np.nan], clicks)
    nows, pauses = random.choice([np.nan, 1e9], users), random.choice([-1, 1e5, 1e7], users)
    sizes = np.repeat(shape.user_sizes, shape.user_widths)
    ids = (sizes * random.random((users, len(sizes)))).astype(np.int32)
    return ids, Histories(ads, times, ends - lengths, ends, nows, pauses)


@pytest.mark.parametrize(("name", "most_values"), [("usual", 30), ("usual", 120), ("towers alone", 5), ("wide", 30)])
def test_the_tower_is_the_network_s_in_float64(device, name, most_values):
    random, shape = np.random.default_rng(most_values), SHAPES[name]
    inputs, network = draw_inputs(random, most_values), Network(shape).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.copy_(torch.from_numpy(random.normal(0, 0.2, parameter.shape)))
    side, precise = UserSide(network, inputs), copy.deepcopy(network).double()
    tower = user_tower(side, side.arrays, side.sizes, device)

    def embed(ids, histories):
        return dataclasses.astuple(tower(ids, newest_first(histories, inputs.links)).on_host())[:4]

    for lengths in (LENGTHS, LENGTHS[::-1] * 2, [0] * 8):
        ids, histories = draw_users(random, shape, lengths)
        found = vectors, offsets, features, weights = embed(ids, histories)

        tallies = tally(histories, inputs.links)
        tallies = tallies._replace(counts=tallies.counts.astype(float), totals=tallies.totals.astype(float))
        pools = Bags(*map(torch.from_numpy, pool_bags(tallies, inputs)), len(ids) * POOLS)
        expected = precise.embed_users(torch.from_numpy(ids), pools).numpy()
        np.testing.assert_allclose(vectors, expected, atol=1e-5 * np.abs(expected).max())
        places = np.arange(1, len(inputs.rows) + 1, dtype=np.int32)
        kinds, rows, cells, counts = map(torch.from_numpy, gate_blocks(tallies, inputs, places))
        gated = np.full((len(places) + 1, len(ids)), np.nan)
        gated.ravel()[cells] = precise.weigh(kinds, rows, counts)
        assert offsets.tolist() == (tallies.offsets * shape.hitmatch).tolist()
        assert features.tolist() == tallies.features[: offsets[-1]].tolist()
        np.testing.assert_allclose(
            weights, gated[places[features], np.arange(len(ids)).repeat(np.diff(offsets))], atol=2e-5
        )
        assert (np.diff(offsets).max() == MAX_FEATURES) == (shape.hitmatch and any(lengths))

        for again, first in zip(embed(ids, histories), found, strict=True):
            np.testing.assert_array_equal(again, first)


def test_the_kernel_has_the_constants_of_its_twin():
    """This needs no GPU, so CI notices a change to one side."""
    source = Path(kernels.user_tower.__file__).with_name("tower.cu").read_text()
    declared = " ".join(re.findall(r"^(?:constexpr|__constant__) .*;", source, re.MULTILINE))
    found = {
        name: [float(number) for number in re.findall(r"[\d.]+", numbers)]
        for name, numbers in re.findall(r"(\w+)(?:\[[^]]*\])? = (\{[^}]*\}|[\d.]+f?(?=[,;]))", declared)
    }
    expected = {name: value for name, value in vars(crosses).items() if name.isupper() and isinstance(value, int)}
    expected = {name: value for name, value in expected.items() if name not in ("MAX_FEATURES", "_SLOT_BITS")} | {
        "HALF_LIVES": crosses.CLICK_HALF_LIVES + crosses.HOUR_HALF_LIVES,
        "FLOORS": crosses.FLOORS,
        "FAINTEST": crosses._FAINTEST,
        "LAST_FADE": len(crosses._FADES) - 1,
        "FAINT": FAINT,
        "GATE_QUADS": GATE_WIDTH / 4,
    }
    for name, value in expected.items():
        assert found[name] == pytest.approx(np.ravel(value).tolist()), name
    assert kernels.user_tower._MAX_FEATURES == MAX_FEATURES
