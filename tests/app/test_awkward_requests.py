"""Requests at the edges, from the socket to the device and back: huge k, few eligible ads, and odd spellings."""

import numpy as np
import pytest

from tests.app.servers import ok, problem, serving
from tests.workspaces import CPU, assert_top, build, create, opened, write_supplied
from towers.progress import silent
from towers.ranker.files import read_rows
from towers.ranker_training import RankerOptions, train_flat

ADS = 6_000  # past the 2,048 results at which Faiss stops on a GPU


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Many ads, and a ranker whose `zone` has values that look like numbers."""
    root, random = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0)
    files, vectors, _ = write_supplied(root / "in", ads=ADS)
    create(root, **files)
    chances = {"3": 0.7, "007": 0.4, "north": 0.1, "south": 0.2, "": 0.55}
    zones, sizes = random.choice(list(chances), 1500), random.choice(["", "0.5", "3", *map(str, range(4, 400))], 1500)
    rows = (f"{int(random.random() < chances[zone])},{zone},{size}\n" for zone, size in zip(zones, sizes, strict=True))
    (root / "clicks.csv").write_text("y,zone,size\n" + "".join(rows))
    options = RankerOptions(model="deepfm")
    ranker = train_flat(str(root / "clicks.csv"), label="y", options=options, device=CPU, progress=silent)
    with opened(root) as workspace:
        workspace.models.save({"default": ranker})
        build(workspace)
    return root, vectors, ranker


@pytest.fixture(scope="module")
def client(made, device):
    with serving(made[0], device=str(device)) as client:
        yield client


@pytest.mark.parametrize("plan", ["exact", "faiss"])
@pytest.mark.parametrize(("eligible", "k"), [(ADS, 5_000), (5, 10), (1, 10), (0, 10)])
def test_an_answer_holds_k_ads_or_all_that_are_eligible(client, made, plan, eligible, k):
    vectors = made[1].astype(float)
    worst = np.argsort(vectors @ vectors[0])[:eligible]
    scores = {f"a{row}": vectors[row] @ vectors[0] for row in worst}
    body = {"vector": vectors[0].tolist(), "k": k, "plan": plan}
    if eligible < ADS:
        body["filter"] = {"field": "id", "in": [*scores, "nobody"]}
    assert_top(ok(client.post("/v1/retrieve", json=body)), scores, k)
    shown = [ad["id"] for ad in ok(client.post("/v1/recommend", json=body | {"candidates": k}))["ads"]]
    assert len(shown) == len(set(shown) & set(scores)) == min(k, eligible)


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e39", "1e999"])
def test_a_number_that_float32_cannot_hold_is_refused_wherever_it_stands(client, number):
    before = ok(client.get("/admin/ads/a1"))
    vector = f'"vector": [1, 1, {number}, 1, 1, 1, 1, 1]'
    for method, path, part, place in (
        ("POST", "/v1/retrieve", vector, "vector[2]"),
        ("POST", "/v1/retrieve", f'"features": {{"0": {number}}}', "features.0"),
        ("POST", "/v1/recommend", f'"features": {{}}, "bid_weight": {number}', "bid_weight"),
        ("PATCH", "/admin/ads/a1", vector, "vector[2]"),
        ("PATCH", "/admin/ads/a1", f'"bid": {number}', "bid"),
        ("PUT", "/admin/campaigns/c", f'"bid_multiplier": {number}', "bid_multiplier"),
    ):
        problem(client.request(method, path, content=f"{{{part}}}"), 422, place)
    assert ok(client.get("/admin/ads/a1")) == before
    problem(client.get("/admin/campaigns/c"), 404)


def test_a_row_over_http_scores_as_it_does_in_a_file(client, made, tmp_path):
    ranker = made[2]
    assert {field.name: field.type for field in ranker.fields} == {"zone": "categorical", "size": "numeric"}
    (tmp_path / "rows.csv").write_text("y,zone,size\n0,3,3\n0,,\n0,007,3\n")
    three, missing, padded = ranker.predict(next(read_rows(ranker, str(tmp_path / "rows.csv"), warn=pytest.fail)))
    assert np.diff(sorted([three, missing, padded])).min() > 1e-3
    spellings = [({"zone": value, "size": value}, three) for value in (3, 3.0, "3")]
    spellings += [(row, missing) for row in ({"zone": "", "size": ""}, {"zone": None, "size": None}, {})]
    spellings += [({"zone": "007", "size": 3}, padded)]
    for row, expected in spellings:
        for body in ({"rows": [row]}, {"user": row, "ads": ["a1"]}):
            assert ok(client.post("/v1/score", json=body))["scores"] == [pytest.approx(expected, abs=5e-6)], body
