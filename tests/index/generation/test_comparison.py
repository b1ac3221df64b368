"""New models against the active ones, on real workspaces."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from index.generation import comparison
from index.generation.build import load_ranker
from tests.towers.logs import BRANDS, ads_table
from tests.workspaces import build, create, job_for, opened, write_ads, write_supplied
from towers.ranker_training import RankerOptions, fit_ranker
from towers.retrieval import RetrievalModel
from towers.schema import Field

USERS, ADS = 200, 400
QUICK = {"epochs": 4, "dim": 16}
FIELDS = (Field("user_id", "categorical", "user"), Field("ad_id", "categorical", "ad"))


def draw(count, seed, *, liked, start=0, shift=0):
    """User `n` likes the brand `n % BRANDS`, and that share of the ads drawn is of it."""
    random = np.random.default_rng(seed)
    users, ads = random.integers(USERS, size=count), random.integers(ADS, size=count)
    ads = np.where(random.random(count) < liked, ads // BRANDS * BRANDS + (users + shift) % BRANDS, ads)
    columns = {"user_id": [f"u{n}" for n in users], "ad_id": [f"a{n}" for n in ads]}
    return pa.table(columns | {"time": 1_700_000_000 + 60 * (start + np.arange(count))}), ads % BRANDS == users % BRANDS


def purchases(count, seed, **options):
    return draw(count, seed, liked=0.9, **options)[0]


def impressions(count, seed, start=0):
    """3% are clicked."""
    table, liked = draw(count, seed, liked=0.2, start=start)
    return table.append_column(
        "click", [1 * (np.random.default_rng(seed + 1).random(count) < np.where(liked, 0.08, 0.01))]
    )


def labelled(table, click):
    return table.append_column("click", [np.full(len(table), click)])


def write_events(root, *tables):
    pyarrow.csv.write_csv(pa.concat_tables(tables), root / "events.csv")


def template(root, events):
    pyarrow.csv.write_csv(ads_table(ADS).select(["ad_id", "brand"]), root / "ads.csv")
    write_events(root, events)
    create(root, ads=root / "ads.csv", events=root / "events.csv")
    with opened(root, training=QUICK) as workspace:
        job_for(workspace).train()
        build(workspace)
    return root


@pytest.fixture(scope="module")
def shop_template(tmp_path_factory):
    return template(tmp_path_factory.mktemp("shop"), purchases(3000, 0))


@pytest.fixture
def shop(shop_template, tmp_path):
    """Trained on 3,000 purchases."""
    with opened(shutil.copytree(shop_template, tmp_path / "shop"), training=QUICK) as workspace:
        yield workspace


def gates_of(workspace):
    manifest = job_for(workspace).build()
    assert manifest.accepted == all(gate.passed for gate in manifest.gates)
    return {gate.gate: gate for gate in manifest.gates}


def failed(gates):
    return {name for name, gate in gates.items() if not gate.passed}


def ranker_of(table):
    return fit_ranker(FIELDS, lambda: [table], "click", options=RankerOptions(epochs=2, dim=4, hidden=(8,)))


def ignorant_ranker():
    return ranker_of(pa.concat_tables([labelled(draw(1000, click, liked=0)[0], click) for click in (0, 1)]))


def test_purchases_learned_as_clicks_are_rejected_and_their_repair_passes(tmp_path):
    shown = impressions(5000, 0, start=20_000)
    mixed = pa.concat_tables([labelled(purchases(20_000, 1), 1), shown])
    with opened(template(tmp_path, shown), training=QUICK) as workspace:
        ranker = ranker_of(mixed)
        assert ranker.predict(mixed).max() > 0.8
        workspace.models.save({"default": ranker})
        assert {"logloss", "calibration"} <= failed(gates_of(workspace))
        workspace.lifecycle.swap(build(workspace))
        job_for(workspace).train()
        gates = gates_of(workspace)
    assert not failed(gates)
    assert {"events", "retrieval", "auc", "logloss", "calibration"} <= set(gates)
    assert "ndcg" not in gates


def test_a_ranker_that_harms_retrieval_is_rejected(shop):
    shop.models.save({"default": ignorant_ranker()})
    gates = gates_of(shop)
    assert failed(gates) == {"ndcg"}
    assert "retrieval" not in gates


def test_an_honest_retraining_on_a_longer_log_passes(shop):
    write_events(shop.root, purchases(3000, 0), purchases(1000, 1, start=3000))
    job_for(shop).train()
    gates = gates_of(shop)
    assert not failed(gates)
    assert {"events", "retrieval", "ndcg"} <= set(gates)
    assert "corrected" in gates["events"].detail


def test_a_much_worse_retrieval_model_is_rejected_on_events_that_neither_has_learned(shop):
    write_events(shop.root, draw(3000, 1, liked=0)[0])
    job_for(shop).train()
    write_events(shop.root, purchases(3000, 0), purchases(400, 1, start=3000))
    gates = gates_of(shop)
    assert "retrieval" in failed(gates)
    assert "400 clicks, which neither has learned" in gates["events"].detail


@pytest.mark.parametrize(
    ("active_recorded", "clicks", "rejected"),
    [(True, 1000, {"retrieval", "ndcg"}), (True, 5, set()), (False, 1000, set())],
)
def test_a_model_that_only_memorised_the_latest_events_is_corrected(shop, active_recorded, clicks, rejected):
    """The very same models stand on both sides, and only their reports differ."""
    folder, old = shop.root / "generations/g000001", shop.models.current().report
    models = {"default": load_ranker(folder, "default", shop.schema)}, RetrievalModel.load(folder / "retrieval")
    flattered = dict.fromkeys((comparison.HIT_RATE, comparison.NDCG), 0.1)
    shop.models.save(*models, {"trained_until": 0, "optimism": flattered} if active_recorded else {})
    shop.lifecycle.swap(build(shop))
    shop.models.save(*models, old | flattered | {"optimism": flattered, "judged_clicks": clicks})
    assert failed(gates_of(shop)) == rejected


def test_where_ads_bring_vectors_the_ranker_is_judged_against_sampled_ads(shop):
    files, _, _ = write_supplied(shop.root / "own", ads=ADS)
    sources = shop.config.sources.model_dump() | {name: str(path) for name, path in files.items()}
    with opened(shop.root, sources=sources) as workspace:
        workspace.lifecycle.swap(build(workspace))
        workspace.models.save({"default": ignorant_ranker()})
        gates = gates_of(workspace)
    assert failed(gates) == {"auc"}
    assert not {"retrieval", "ndcg", "logloss", "calibration"} & set(gates)


def test_an_unreadable_log_stops_new_models_and_no_rebuild_of_the_ads(shop, monkeypatch):
    def unreadable(*arguments, **options):
        raise OSError("the bucket is down")

    monkeypatch.setattr(comparison, "load_log", unreadable)
    write_ads(shop, [{"id": "new", "fields": {"brand": "b1"}}])
    assert set(gates_of(shop)) <= {"ad_count", "recall", "answers"}
    shop.models.save({"default": load_ranker(shop.root / "generations/g000001", "default", shop.schema)})
    gates = gates_of(shop)
    assert failed(gates) == {"events"}
    assert "the bucket is down" in gates["events"].detail
    assert job_for(shop).refresh().accepted
