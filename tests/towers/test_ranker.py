"""Training, binding and storing rankers, on a log whose true click probabilities are known."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from torch import nn

from towers import metrics
from towers.ctr import MODELS, FieldEmbeddings, count_columns, example_inputs
from towers.encoder import UNKNOWN, Encoder
from towers.errors import InputError
from towers.ranker import Ranker, slots_of
from towers.ranker.files import read_rows
from towers.ranker_training import RankerOptions, fit_ranker, train_flat
from towers.schema import Field, User

FIELDS = (
    Field("city", "categorical", "user"),
    Field("brand", "categorical", "ad"),
    Field("price", "numeric", "ad"),
    Field("history", "history", "user", "^"),
)
SMALL = RankerOptions(dim=8, hidden=(16,), epochs=3, batch_size=128)


def simulate(rows, seed):
    """The table, and each row's true probability. A city likes the brands of its own parity."""
    random = np.random.default_rng(seed)
    city, brand, price = random.integers(4, size=rows), random.integers(6, size=rows), random.lognormal(3, 1, rows)
    history = [random.integers(8, size=length) for length in random.integers(4, size=rows)]
    logits = -1.5 + 0.3 * (brand - 2.5) - 0.6 * np.log(price / 20) + ((city + brand) % 2 - 0.5) * 1.5
    chances = 1 / (1 + np.exp(-logits - [0 in clicked for clicked in history]))
    columns = {
        "city": [f"c{number}" for number in city],
        "brand": [f"b{number}" for number in brand],
        "price": price.round(2),
        "history": ["^".join(f"a{number}" for number in clicked) for clicked in history],
        "click": (random.random(rows) < chances).astype(int),
    }
    return pa.table(columns), chances


LOG, _ = simulate(6000, 0)
LATER, TRUTH = simulate(3000, 1)


def fit(table=LOG, fields=FIELDS, device="cpu", **options):
    def batches():
        return (table.slice(first, 2500) for first in range(0, len(table), 2500))

    return fit_ranker(
        fields, batches, "click", options=dataclasses.replace(SMALL, **options), device=torch.device(device)
    )


@pytest.fixture(scope="module")
def ranker():
    return fit(model="deepfm")


def score(ranker, inputs):
    with torch.no_grad():
        return ranker.module(*map(torch.from_numpy, inputs)).numpy()


@pytest.mark.parametrize("model", MODELS)
def test_each_model_comes_close_to_the_truth(model, device):
    ranker = fit(model=model, device=device, epochs=4, dim=16, hidden=(128, 64))
    chances, labels = ranker.predict(LATER), LATER["click"].to_numpy()
    # A model that misses the cross of city and brand loses 0.08.
    assert metrics.auc(labels, chances) > metrics.auc(labels, TRUTH) - 0.03
    assert chances.mean() == pytest.approx(TRUTH.mean(), rel=0.06)
    assert ranker.report["validation_rows"] == 600 and ranker.report["auc"] > 0.7


def test_training_is_seeded_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (fit(LOG.slice(0, 400), seed=seed).predict(LATER) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_latest_rows_and_the_unknown_value_are_learned():
    brands = [f"once{row}" if row % 5 == 0 else "old" for row in range(2800)] + ["late"] * 200
    rates = np.array([{"old": 0.1, "late": 0.9}.get(brand, 0.5) for brand in brands])
    ranker = fit(
        pa.table({"brand": brands, "click": np.random.default_rng(0).random(3000) < rates}),
        FIELDS[1:2],
        model="widedeep",
        batch_size=32,
    )
    found = ranker.predict(pa.table({"brand": ["old", "never seen", "late"]}))
    np.testing.assert_allclose(found[:2], [0.1, 0.5], atol=0.05)
    assert found[2] > 0.7  # only the held-out rows have it


def test_the_unknown_value_is_trained_where_no_value_is_rare():
    ranker = fit(LOG.slice(0, 500), regularization=0, model="widedeep")
    assert ranker.module.wide.tables[1].weight[UNKNOWN].abs() > 0.01  # ten times the initial spread


def test_calibration_follows_the_latest_rows():
    rates = np.repeat([0.8, 0.5], 10_000)
    table = pa.table({"city": ["c"] * len(rates), "click": np.random.default_rng(0).random(len(rates)) < rates})
    assert fit(table, FIELDS[:1], batch_size=2048).predict(table.slice(0, 1))[0] == pytest.approx(0.5, abs=0.03)


def test_rows_sorted_by_label_still_calibrate(tmp_path):
    pyarrow.csv.write_csv(LOG.sort_by("click"), tmp_path / "log.csv")
    warnings = []
    ranker = train_flat(tmp_path / "log.csv", label="Click", ignore=["city"], options=SMALL, warn=warnings.append)
    assert ranker.input_names == ("brand", "price", "history") and ranker.report["auc"] > 0.6
    assert ranker.predict(LATER).mean() == pytest.approx(TRUTH.mean(), rel=0.06)
    assert len(warnings) == 1 and "sorted by click" in warnings[0]


@pytest.mark.parametrize("rows", [2, 11])
def test_a_tiny_log_trains_and_saves(rows, tmp_path):
    fit(LOG.slice(0, rows).set_column(4, "click", [np.arange(rows) % 2])).save(tmp_path)
    chances = Ranker.load(tmp_path).predict(LATER)
    assert ((chances > 0.1) & (chances < 0.9)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": LOG.filter(LOG["click"].cast(pa.bool_())).slice(0, 9)}, "9 of 9 rows are clicks"),
        ({"table": LOG.slice(0, 0)}, "0 of 0 rows are clicks"),
        ({"table": LOG.drop_columns("click")}, "no label column 'click'"),
        ({"fields": ()}, "at least one field"),
        ({"model": "xgboost"}, "unknown ranker model 'xgboost'"),
        ({"dim": 0}, "dim is 0"),
        ({"hidden": (8, 0)}, r"hidden is \[8, 0\]"),
        ({"learning_rate": 1e30, "table": LOG.slice(0, 600)}, "diverged"),
    ],
)
def test_what_cannot_be_trained_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        fit(**arguments)


def test_users_ads_rows_and_tables_give_one_answer(ranker):
    table = LATER.slice(0, 40)
    rows = table.to_pylist()
    users = [User({"city": row["city"]}, row["history"].split("^")) for row in rows]
    expected = ranker.predict(table)
    np.testing.assert_allclose(score(ranker, ranker.encode_rows(rows)), expected, atol=1e-6)
    np.testing.assert_array_equal(score(ranker, (*ranker.encode_users(users), *ranker.encode_ads(table))), expected)
    assert ranker.predict(table.slice(0, 0)).shape == (0,)


def test_a_long_history_gives_its_latest_entries(ranker):
    ids, _ = ranker.encode_users([User({"city": "nowhere"}, ["a1"] * 99 + ["a2", "new", "newer"])])
    np.testing.assert_array_equal(ids, ranker.encode_rows([{"city": "?", "history": ["a2", "x", "y"]}]).user_ids)
    assert ranker.count_unknown(ids) == {"city": 1, "history": 2}


@pytest.mark.parametrize("odd", ["new", "", "1.0", "TRUE", "é\0"])
def test_packed_histories_encode_as_a_table_does(odd):
    random, known = np.random.default_rng(0), ["1", "true", "a", "b"]
    fields = [Field("a", "categorical", "user"), Field("history", "history", "user"), Field("z", "numeric", "user")]
    encoder = Encoder.fit(fields, [pa.table({"a": ["x"], "history": [known], "z": [1.0]})], buckets=2)
    ranker = Ranker(encoder, FieldEmbeddings(slots_of(encoder), 2), {})
    histories = [random.choice(np.array([*known, odd], object), length).tolist() for length in (0, 1, 3, 4, 4, 0)]
    histories += [[odd], ["b"] * 9 + known]
    expected = encoder.encode_table(pa.table({"a": ["x"] * 8, "history": histories, "z": [2.0] * 8}))
    found = ranker.encode_users([User({"a": "x", "z": 2}, history) for history in histories])
    assert [part.tolist() for part in found] == [part.tolist() for part in expected]


def test_a_history_may_be_written_as_in_a_request(ranker):
    rows = [{"history": [{"ad": "a0", "time": "2026-01-01"}, {"ad": "a3"}]}, {}]
    expected = ranker.encode_rows([{"history": "a0^a3"}, {}]).user_ids
    np.testing.assert_array_equal(ranker.encode_rows(rows).user_ids, expected)
    np.testing.assert_array_equal(ranker.encode_table(pa.Table.from_pylist(rows)).user_ids, expected)


@pytest.mark.parametrize("name", ["dcnv2", "graph"])
def test_rankers_stored_in_format_1_still_give_their_answers(name):
    """These folders were written once. They are never to be made again."""
    folder = Path(__file__).parent / "stored_rankers"
    rows = json.loads((folder / "answers.json").read_text())
    ranker = Ranker.load(folder / name)
    np.testing.assert_allclose(score(ranker, ranker.encode_rows(rows)), [row[name] for row in rows], atol=1e-6)


@pytest.mark.parametrize("ad_fields", [set(), {"city", "price"}, {"city", "brand", "price", "history", "other"}])
def test_binding_and_saving_change_no_answer(ranker, ad_fields, tmp_path):
    expected, bound = ranker.predict(LATER), ranker.bind(ad_fields)
    bound.save(tmp_path)
    for other in (bound, Ranker.load(tmp_path)):
        assert {field.name for field in other.fields if field.role == "ad"} == ad_fields - {"other"}
        np.testing.assert_array_equal(other.predict(LATER), expected)
    np.testing.assert_array_equal(ranker.predict(LATER), expected)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".arrow", ".safetensors"}


def test_a_damaged_or_newer_ranker_is_refused(ranker, tmp_path):
    ranker.save(tmp_path)
    path = tmp_path / "ranker.json"
    text = path.read_text()
    for old, new, message in [('"version": 1', '"version": 9', "ranker format 9"), ('"dim": 8', '"dim": 4', "usable")]:
        path.write_text(text.replace(old, new))
        with pytest.raises(InputError, match=message):
            Ranker.load(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"weights\.safetensors is missing or damaged"):
        Ranker.load(tmp_path)


def test_rows_to_score_are_read_as_people_save_them(ranker, tmp_path):
    path, warnings = tmp_path / "rows.csv", []
    path.write_text("Brand;PRICE;City\n" + "b1;12,5;c0\n" * 8 + "b2;ask;c1\n")
    (table,) = read_rows(ranker, path, warn=warnings.append)
    expected = pa.table({"brand": ["b1", "b2"], "price": [12.5, None], "city": ["c0", "c1"]})
    np.testing.assert_allclose(ranker.predict(table)[-2:], ranker.predict(expected), atol=1e-6)
    assert re.search("no column history.*line 10, column price: 'ask'", " ".join(warnings))
    path.write_text("brand,city\n" + "B1,c0\n" * 20)
    next(read_rows(ranker, path, warn=warnings.append))
    assert "knows none of the first values of brand;" in warnings[-1]
    path.write_text("brand,city\nb1,c0\n,\nb2,c1\n,\n")
    assert len(next(read_rows(ranker, path, warn=warnings.append))) == 2
    assert f"{path}, line 3: skipped a row whose cells are all empty, and 1 more after it" in warnings
    path.write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="none of the columns that the ranker reads: city, brand"):
        next(read_rows(ranker, path, warn=warnings.append))


class Attentive(nn.Module):
    """Uses most kinds of node, and takes the raw inputs apart by itself as well."""

    def __init__(self, slots):
        super().__init__()
        self.fields, self.own = FieldEmbeddings(slots, 8), nn.Embedding(slots[0].size, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.gain, self.norm = nn.Parameter(torch.ones(8)), nn.LayerNorm(8)
        self.top = nn.Sequential(nn.Linear(9, 4), nn.BatchNorm1d(4), nn.PReLU(), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, user_ids, user_numbers, ad_ids, ad_numbers):
        x = self.fields(user_ids, user_numbers, ad_ids, ad_numbers)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        weights = torch.einsum("nfd,nd->nf", x, self.own(user_ids[:, 0].to(torch.int64)))
        weights = nn.functional.softmax(weights.masked_fill(weights > 99, -torch.inf), dim=-1)
        pooled = self.norm((x * weights[..., None]).sum(1)) * self.gain + torch.tensor(0.5)
        return self.top(torch.cat((pooled, ad_numbers), dim=1)).view(x.shape[0]).sigmoid()


@pytest.fixture(scope="module")
def encoder():
    return Encoder.fit(FIELDS, [LOG])


def test_a_module_of_ones_own_survives_saving_binding_and_tracing(encoder, tmp_path):
    module = Attentive(slots_of(encoder)).eval()
    nn.init.normal_(module.fields.tables[1].weight[1:])
    ranker = Ranker.from_module(encoder, module)
    expected = module(*map(torch.from_numpy, ranker.encode_table(LATER))).detach().numpy()
    for ad_fields in ({"brand", "price"}, {"city", "history"}, set()):
        ranker.bind(ad_fields).save(tmp_path)
        ranker = Ranker.load(tmp_path)
        np.testing.assert_allclose(ranker.predict(LATER), expected, atol=1e-6)
    assert not ranker.calibrated and Ranker.from_module(encoder, module, calibrated=True).calibrated
    inputs = example_inputs(ranker.slots, 5)
    torch.testing.assert_close(torch.fx.symbolic_trace(ranker.module)(*inputs), ranker.module(*inputs))


def test_a_module_of_ones_own_trains(device):
    chances = fit(model=Attentive, device=device).predict(LATER)
    assert metrics.auc(LATER["click"], chances) > 0.65
    assert chances.mean() == pytest.approx(TRUTH.mean(), rel=0.06)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda self, x: x.sum(1) + 9, "end it in a sigmoid"),
        (lambda self, x: x.sigmoid(), r"shape \[n\]"),
        (lambda self, x: x.sum(1).sigmoid() if x.sum() > 0 else x, "cannot trace"),
        (lambda self, x: torch.erf(x).sum(1).sigmoid(), "uses erf"),
        (lambda self, x: self.cell(x).sum(1).sigmoid(), "cell is a GRUCell"),
        (lambda self, x: nn.functional.dropout(x + 1).sum(1).sigmoid(), "other answers once traced"),
    ],
)
def test_a_module_that_cannot_be_stored_is_refused_by_name(encoder, finish, message):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(count_columns(slots_of(encoder))[3], 2)

        def forward(self, user_ids, user_numbers, ad_ids, ad_numbers):
            return finish(self, ad_numbers)

    with pytest.raises(InputError, match=message):
        Ranker.from_module(encoder, Odd())


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("nodes", {"kind": "function", "target": "torch.load"}),
        ("nodes", {"kind": "method", "target": "__reduce__"}),
        ("nodes", {"kind": "attribute", "target": "__class__"}),
        ("layers", {"kind": "DataParallel"}),
    ],
)
def test_a_stored_graph_can_name_only_what_is_allowed(encoder, tmp_path, part, change):
    Ranker.from_module(encoder, Attentive(slots_of(encoder))).save(tmp_path)
    document = json.loads((tmp_path / "ranker.json").read_text())
    document["architecture"]["graph"][part][-1] |= change
    (tmp_path / "ranker.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="is not one that a ranker may"):
        Ranker.load(tmp_path)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).resolve().parents[2] / "docs" / "rankers.md").read_text()
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(LOG.slice(0, 1500), "clicks.csv")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    for folder in ("pnn", "pnn-by-hand"):
        assert metrics.auc(LATER["click"], Ranker.load(folder).predict(LATER)) > 0.62
