import numpy as np
import pytest

from index.config import Gates
from index.generation.comparison import HIT_RATE, NDCG, Change, Comparison, chance
from index.generation.gates import Candidate, run_gates
from index.generation.manifest import Manifest, Recipe
from towers.schema import Schema

ACTIVE = {HIT_RATE: 0.5, NDCG: 0.1, "auc": 0.75, "logloss": 0.2, "calibration": 1.02, "recommend_calibration": 0.8}
WITHIN = {HIT_RATE: 0.41, NDCG: 0.081, "auc": 0.71, "logloss": 0.219, "calibration": 0.7, "recommend_calibration": 1.29}


def manifest(embedded=1000, recall=0.99):
    figures = {"ads": 1000, "embedded": embedded, "dim": 4, "recall_floor": 0.98, "search": {"recall": recall}}
    return Manifest(id="g", created_at=0, position=0, recipe=Recipe(columns=Schema(), model="m"), **figures)


def judge(built=(), overlap=1, figures=(), wobble=0.0):
    offsets = wobble * np.r_[0, np.tile([1, -1], 10)]
    new = ACTIVE | dict(figures)
    changes = {name: Change(new[name] + offsets, np.full(21, old)) for name, old in ACTIVE.items()}
    return run_gates(Candidate(manifest(**dict(built)), manifest(), overlap, Gates(), Comparison(True, "", changes)))


@pytest.mark.parametrize(
    ("changes", "failed", "figure"),
    [
        ({"built": {"embedded": 500}, "overlap": 0.05, "figures": WITHIN}, [], ""),
        ({"overlap": None, "figures": {"recommend_calibration": 0.3}}, [], ""),
        ({"built": {"embedded": 499}}, ["ad_count"], "499"),
        ({"built": {"recall": 0.97}}, ["recall"], "0.9700"),
        ({"overlap": 0.04}, ["answers"], "0.040"),
        ({"figures": {HIT_RATE: 0.39}}, ["retrieval"], "0.3900"),
        ({"figures": {NDCG: 0.079}}, ["ndcg"], "0.0790"),
        ({"figures": {"auc": 0.69}}, ["auc"], "0.6900"),
        ({"figures": {"logloss": 0.221}}, ["logloss"], "0.2210"),
        ({"figures": {"logloss": np.nan}}, ["logloss"], "nan"),
        ({"figures": {"calibration": 1.4}}, ["calibration"], "1.400"),
        ({"figures": {"calibration": 0.6}}, ["calibration"], "0.600"),
        ({"figures": {"recommend_calibration": 1.55}}, ["top_calibration"], "1.550"),
    ],
)
def test_each_gate_fails_alone_with_its_figure(changes, failed, figure):
    results = judge(**changes)
    assert [result.gate for result in results if not result.passed and figure in result.detail] == failed
    assert sum(not result.passed for result in results) == len(failed)


@pytest.mark.parametrize(("wobble", "passed"), [(0.004, False), (0.005, True)])
def test_a_drop_that_chance_explains_passes_and_says_so(wobble, passed):
    (result,) = (each for each in judge(figures={"auc": 0.69}, wobble=wobble) if each.gate == "auc")
    assert (result.passed, "chance" in result.detail) == (passed, passed)


def test_chance_is_three_standard_errors():
    values = np.random.default_rng(0).normal(size=20)
    means = np.array([values.mean(), *(np.delete(values, group).mean() for group in range(20))])
    assert chance(means) == pytest.approx(3 * values.std(ddof=1) / np.sqrt(20))
