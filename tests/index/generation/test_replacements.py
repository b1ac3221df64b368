"""Rankers that replace serving ones: under any name, with a log that fits them, one that does not, and none."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from tests.index.generation.test_comparison import failed, gates_of
from tests.workspaces import build, create, opened, write_supplied
from towers.fuxictr import import_checkpoint
from towers.ranker import Ranker
from towers.ranker_training import RankerOptions, fit_ranker
from towers.schema import Field
from towers.training.agreement import made_up_rows, measure_agreement

FIELDS = (Field("site", "categorical", "context"), Field("age", "numeric", "context"))
SITES = np.random.default_rng(0).standard_normal(12)


def clicks(seed, *, signal=1.0, shift=0.0, site="s", count=3000):
    random = np.random.default_rng(seed)
    sites, ages = random.integers(len(SITES), size=count), random.uniform(18, 80, count)
    logits = signal * (1.5 * SITES[sites] + (ages - 50) / 25) - 1.5 + shift
    columns = {"user_id": [f"u{n}" for n in range(count)], "ad_id": [f"a{n % 200}" for n in range(count)]}
    columns |= {"site": [f"{site}{n}" for n in sites], "age": ages}
    return pa.table(columns | {"click": 1 * (random.random(count) < 1 / (1 + np.exp(-logits)))})


@functools.cache
def ranker(seed, **faults):
    options = RankerOptions(epochs=3, dim=4, hidden=(8,), batch_size=128, learning_rate=0.02, seed=seed)
    return fit_ranker(FIELDS, lambda: [clicks(seed, **faults)], "click", options=options)


def as_imported(trained):
    """With no figures of its own."""
    return Ranker(trained.encoder, trained.module, trained.architecture)


LOGS = {
    "none": None,
    "fitting": clicks(9),
    "other fields": clicks(9).rename_columns(["user_id", "ad_id", "page", "height", "click"]),
    "other values": clicks(9, site="t", signal=0),
    "clicks alone": pa.table({"user_id": [f"u{n}" for n in range(600)], "ad_id": [f"a{n % 20}" for n in range(600)]}),
}


@pytest.fixture
def workspace(tmp_path, log):
    files = write_supplied(tmp_path / "in")[0]
    if LOGS[log]:
        pyarrow.csv.write_csv(LOGS[log], tmp_path / "events.csv")
        files["events"] = tmp_path / "events.csv"
    create(tmp_path, **files)
    with opened(tmp_path) as workspace:
        yield workspace


def replacing(workspace, name, new):
    workspace.models.save({name: new})
    return gates_of(workspace)


@pytest.mark.parametrize("name", ["default", "mine"])
@pytest.mark.parametrize("log", ["none", "fitting", "other fields", "other values"])
def test_an_honest_replacement_passes_and_a_broken_one_does_not(workspace, log, name):
    workspace.models.save({name: ranker(0)})
    build(workspace)
    gates = replacing(workspace, name, ranker(1))
    assert not failed(gates)
    on_log = "auc" if name == "default" else f"auc:{name}"
    assert (on_log in gates, f"agreement:{name}" in gates) == (log in ("fitting", "other values"), log != "fitting")
    for faults in ({"signal": 0}, {"signal": -1}, {"shift": 2}):
        assert failed(replacing(workspace, name, as_imported(ranker(1, **faults)))), faults


@pytest.mark.parametrize("log", ["clicks alone"])
def test_a_log_of_clicks_alone_leaves_the_click_rate_to_the_other_gates(workspace):
    table = pa.table(
        {"ad_id": [f"a{n % 200}" for n in range(6000)], "click": [1 * (n % 200 < 20) for n in range(6000)]}
    )
    options = RankerOptions(epochs=2, dim=4, hidden=(8,), batch_size=256)
    serving = fit_ranker([Field("ad_id", "categorical", "ad")], lambda: [table], "click", options=options)
    workspace.models.save({"mine": serving})
    build(workspace)
    serving.module.intercept().data -= 2
    gates = replacing(workspace, "mine", serving)
    assert (failed(gates), gates["auc:mine"].passed, "agreement:mine" in gates) == ({"click_rate:mine"}, True, False)


@pytest.mark.parametrize("log", ["none"])
def test_rankers_own_figures_reject_a_weaker_one_and_let_a_broken_one_be_repaired(workspace):
    workspace.models.save({"mine": ranker(0)})
    build(workspace)
    assert "validation_auc:mine" in failed(replacing(workspace, "mine", ranker(1, signal=0)))
    workspace.lifecycle.swap(build(workspace))
    assert not failed(replacing(workspace, "mine", ranker(0, shift=-0.5)))


@pytest.mark.parametrize("log", ["none"])
def test_a_new_name_meets_no_gate_unless_it_takes_over_the_requests_that_name_none(workspace):
    workspace.models.save({"mine": ranker(0)})
    build(workspace)
    assert not failed(replacing(workspace, "other", ranker(1, signal=-1)))
    assert failed(replacing(workspace, "default", ranker(1, signal=-1))) == {"agreement:default"}


@pytest.mark.parametrize("log", ["none"])
def test_a_ranker_that_answers_with_no_number_is_rejected(workspace):
    workspace.models.save({"mine": ranker(0)})
    build(workspace)
    broken = ranker.__wrapped__(1)
    broken.module.intercept().data.fill_(np.nan)
    assert failed(replacing(workspace, "mine", broken)) == {"agreement:mine", "click_rate:mine"}


def test_made_up_rows_give_the_agreement_that_real_ones_do():
    rows = clicks(5)
    for new in (ranker(1), ranker(1, signal=-1), ranker(1, shift=2)):
        chances = np.array([each.predict(rows) for each in (new, ranker(0))], np.float64)
        found = measure_agreement(new, ranker(0))
        assert found.order == pytest.approx(np.corrcoef(np.log(chances / (1 - chances)))[0, 1], abs=0.25)
        assert found.rate == pytest.approx(chances[0].mean() / chances[1].mean(), rel=0.25)


def test_made_up_rows_reach_every_field_of_an_imported_ranker(reference_data):
    for folder in (path for path in (reference_data / "fuxictr").iterdir() if path.is_dir()):
        imported = import_checkpoint(folder)
        made_up = imported.encoder.encode_table(made_up_rows(imported.coders))
        for place in imported.encoder.places:
            assert len(np.unique(made_up[place.size == 0][:, place.columns])) > 1, (folder.name, place.field.name)
