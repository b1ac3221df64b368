import pytest

from index.config import Gates
from index.generation.gates import Candidate, run_gates
from index.generation.manifest import Manifest, Recipe
from towers.schema import Schema


def manifest(ranker, embedded=1000, recall=0.99, **report):
    report = {"auc": 0.75, "calibration": 1.02, **report}
    recipe = Recipe(columns=Schema(), model="m", rankers={"default": ranker}, report=report)
    figures = {"ads": 1000, "embedded": embedded, "dim": 4, "recall_floor": 0.98, "search": {"recall": recall}}
    return Manifest(id="g", created_at=0, position=0, recipe=recipe, **figures)


@pytest.mark.parametrize(
    ("changes", "overlap", "failed", "figure"),
    [
        ({"embedded": 500, "auc": 0.71, "calibration": 0.7}, 0.05, [], ""),
        ({"auc": None}, None, [], ""),
        ({"embedded": 499}, 1, ["ad_count"], "499"),
        ({"recall": 0.97}, 1, ["recall"], "0.9700"),
        ({}, 0.04, ["answers"], "0.040"),
        ({"auc": 0.69}, 1, ["auc"], "0.6900"),
        ({"calibration": 1.4}, 1, ["calibration"], "1.400"),
        ({"calibration": 0.6}, 1, ["calibration"], "0.600"),
    ],
)
def test_each_gate_fails_alone_with_its_figure(changes, overlap, failed, figure):
    results = run_gates(Candidate(manifest("new", **changes), manifest("old"), overlap, Gates()))
    assert [result.gate for result in results if not result.passed and figure in result.detail] == failed
    assert sum(not result.passed for result in results) == len(failed)
