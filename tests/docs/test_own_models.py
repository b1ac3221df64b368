import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.app.servers import ok
from tests.towers.test_fuxictr import Files


def read_csv(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_vectors_a_matrix_and_a_checkpoint_are_served_as_the_page_says(reader):
    checkpoint = Files(Path("checkpoint"))
    checkpoint.write()
    Path("rows.csv").write_text("code,count,price,age,seen,hour\n7,100,5,30,a|b,14102100\n")
    reader.follow("own-models.md")

    ads = read_csv("ads.csv")
    scores = np.load("vectors.npy") / 1.1 @ [0.5, -1, 0, 2] + scipy.sparse.load_npz("matrix.npz") @ [1.5, -0.5, 0]
    cheap = [row for row in np.argsort(-scores) if float(ads[row]["price"]) < 50][:5]
    filtered, added = reader.answers("/v1/retrieve")
    assert [ad["id"] for ad in filtered["ads"]] == [f"a{row}" for row in cheap]
    np.testing.assert_allclose([ad["score"] for ad in filtered["ads"]], scores[cheap], atol=0.02)
    assert [ad["id"] for ad in added["ads"]] == ["launch"]
    assert reader.output("wait_for_rebuild") == "succeeded\n409 model_mismatch\n"

    def reference(price, age, code=3, count=3, seen=(), weekday=3):
        scaled = (price - 3) / 2, (age - 10) / 20
        return pytest.approx(checkpoint.reference(code, count, *scaled, list(seen), weekday), abs=1e-5)

    assert float(read_csv("predictions.csv")[0]["p"]) == reference(5, 30, code=1, count=2, seen=[1, 2], weekday=2)
    (scored,), (recommended,) = reader.answers("/v1/score"), reader.answers("/v1/recommend")
    assert scored["scores"] == [reference(20, 31)]
    prices = {ad["ad_id"]: float(ad["price"]) for ad in ads} | {"launch": 20}
    assert len(recommended["ads"]) == 3
    assert [ad["ctr"] for ad in recommended["ads"]] == [reference(prices[ad["id"]], 31) for ad in recommended["ads"]]


def test_a_ranker_of_a_new_architecture_is_registered_built_and_served_by_its_page_alone(reader):
    random = np.random.default_rng(0)
    brands, prices = random.integers(4, size=1500), random.uniform(1, 50, 1500).round(2)
    clicks = random.random(1500) < np.array([0.7, 0.3, 0.2, 0.05])[brands]
    lines = (f"b{brand},{price},{int(click)}\n" for brand, price, click in zip(brands, prices, clicks, strict=True))
    Path("clicks.csv").write_text("brand,price,click\n" + "".join(lines))
    reader.replace["DIR"] = "workspace"
    reader.follow("rankers.md", "Your own model")
    reader.run("adframe serve DIR")

    rows = [{"brand": brand, "price": 20} for brand in ("b0", "b3", "unseen")]
    served = ok(reader.server.post("/v1/score", json={"ranker": "pnn", "rows": rows}))["scores"]
    ranker = reader.names["ranker"]
    with torch.no_grad():
        expected = ranker.module.cpu()(*map(torch.from_numpy, ranker.encode_rows(rows)))
    np.testing.assert_allclose(served, expected, atol=1e-5)
    assert served[:2] == pytest.approx([0.7, 0.05], abs=0.15)
