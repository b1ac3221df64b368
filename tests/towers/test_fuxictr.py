import csv
import json
import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from towers.errors import InputError
from towers.fuxictr import import_checkpoint
from towers.ranker import Ranker
from towers.ranker.files import read_rows

CASES = (
    "avazu_like criteo_like dcn dcn_numeric_sequence dcnv2 dcnv2_lowrank_mixture dcnv2_stacked deepfm "
    "deepfm_batchnorm deepfm_normalized widedeep"
)
TABLES = "embedding_layer.embedding_layer.embedding_layers"


def score_rows(ranker, rows, device="cpu"):
    with torch.no_grad():
        inputs = (torch.from_numpy(array).to(device) for array in ranker.encode_rows(rows))
        return ranker.module.to(device)(*inputs).cpu().numpy()


@pytest.mark.parametrize(
    "case", [*(f"fuxictr/{case}" for case in CASES.split()), "fuxictr_2_3_10/bucket", "fuxictr_2_3_10/scaled"]
)
def test_checkpoints_give_fuxictrs_predictions(reference_data, case, device, tmp_path):
    folder = reference_data / case
    expected = np.loadtxt(folder / "expected.csv", skiprows=1)
    imported = import_checkpoint(folder)
    imported.bind(imported.input_names[::2]).save(tmp_path)
    with (folder / "rows.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for ranker in (imported, Ranker.load(tmp_path)):
        (table,) = read_rows(ranker, folder / "rows.csv", warn=pytest.fail)
        np.testing.assert_allclose(ranker.predict(table), expected, atol=5e-6, rtol=0)
        np.testing.assert_allclose(score_rows(ranker, rows, device), expected, atol=5e-6, rtol=0)


class Files:
    """A small DCNv2 checkpoint, laid out as FuxiCTR leaves one. A test changes a part, and then imports it."""

    def __init__(self, root):
        self.root, random = root, np.random.default_rng(0)
        self.model = {
            "model": "DCNv2",
            "dataset_id": "d",
            "embedding_dim": 2,
            "num_cross_layers": 1,
            "model_structure": "stacked_parallel",
            "stacked_dnn_hidden_units": [3],
            "parallel_dnn_hidden_units": [2],
            "dnn_activations": "Tanh",
        }
        self.columns = {
            "code": {"dtype": "str"},
            "count": {"dtype": "float", "fill_na": 0, "preprocess": "convert_to_bucket"},
            "price": {"dtype": "float", "fill_na": 4, "normalizer": "StandardScaler"},
            "age": {"dtype": "int", "normalizer": "MinMaxScaler"},
            "seen": {"dtype": "str", "splitter": "|", "padding": "pre"},
            "hour": {"dtype": "str", "active": False},
            "weekday": {"dtype": "str", "preprocess": "convert_weekday"},
        }
        words = {"code": ["7", "7.0"], "count": ["1.0", "21.0"], "seen": ["a", "b"], "weekday": ["0", "2"]}
        self.vocabularies = {name: {"__PAD__": 0, a: 1, b: 2, "__OOV__": 3} for name, (a, b) in words.items()}
        self.features = {
            name: {"type": "categorical", "vocab_size": 4} if name in words else {"type": "numeric"}
            for name in self.columns
            if name != "hour"
        }
        self.features["seen"] |= {"type": "sequence", "max_len": 3, "feature_encoder": "layers.MaskedAveragePooling()"}
        shapes = {f"{TABLES}.{name}.weight": (4, 2) if name in words else (2, 1) for name in self.features}
        layers = {"crossnet.cross_layers.0": (12, 12), "stacked_dnn.mlp.0": (3, 12), "parallel_dnn.mlp.0": (2, 12)}
        for name, shape in (layers | {"fc": (1, 5)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        self.state = {name: torch.tensor(random.normal(0, 0.4, shape)).float() for name, shape in shapes.items()}
        for name in words:
            self.state[f"{TABLES}.{name}.weight"][0] = 0
        scalers = {"price": StandardScaler().fit([[1.0], [5.0]]), "age": MinMaxScaler().fit([[10], [30]])}
        self.processors = {f"{name}::normalizer": SimpleNamespace(normalizer=it) for name, it in scalers.items()}
        self.processors["other"] = [OrderedDict(a=np.int64(1)), {np.float64(2): {3}}]

    def respell(self, name, *keys):
        self.vocabularies[name] = {"__PAD__": 0, keys[0]: 1, keys[1]: 2, "__OOV__": 3}

    def drop_preprocess(self, name):
        """No class of FuxiCTR's has both Criteo's function and Avazu's."""
        del self.columns[name]["preprocess"]

    def write_processor(self, module, **trained):
        """The files, with the pickle of a class in `module`. `trained` has the settings that differed in training."""
        columns = [{"name": name, **column, **trained.get(name, {})} for name, column in self.columns.items()]
        pickled = pickle.dumps(SimpleNamespace(feature_cols=columns, processor_dict=self.processors), 3)
        renamed = pickled.replace(b"types\nSimpleNamespace", f"{module}\nCustomizedFeatureProcessor".encode(), 1)
        (self.write() / "data/d/feature_processor.pkl").write_bytes(renamed)
        return self.root

    def write(self, protocol=4):
        columns = [{"name": [name], **column} for name, column in self.columns.items()]
        features = [{name: spec} for name, spec in self.features.items()]
        contents = {
            "config/model_config.yaml": yaml.dump({"Base": {"embedding_dim": 40}, "e": self.model}).encode(),
            "config/dataset_config.yaml": yaml.dump({"d": {"feature_cols": columns}}).encode(),
            "data/d/feature_map.json": json.dumps({"dataset_id": "d", "features": features}).encode(),
            "data/d/feature_vocab.json": json.dumps(self.vocabularies).encode(),
            "data/d/feature_processor.pkl": pickle.dumps(SimpleNamespace(processor_dict=self.processors), protocol),
            "checkpoints/d/e.model": b"",
        }
        for name, content in contents.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content)
        torch.save(self.state, self.root / "checkpoints/d/e.model")
        return self.root

    def reference(self, code, count, price, age, seen, weekday):
        """FuxiCTR's forward pass in float64, from ids and scaled numbers."""
        state = {name.removeprefix(f"{TABLES}."): tensor.double().numpy() for name, tensor in self.state.items()}

        def linear(name, x):
            return state[f"{name}.weight"] @ x + state[f"{name}.bias"]

        history = state["seen.weight"][seen]
        vectors = [
            state["code.weight"][code],
            state["count.weight"][count],
            state["price.weight"][:, 0] * price,
            state["age.weight"][:, 0] * age,
            history.sum(0) / ((history.sum(1) != 0).sum() + 1e-12),
            state["weekday.weight"][weekday],
        ]
        x0 = np.concatenate(vectors)
        x = x0 + x0 * linear("crossnet.cross_layers.0", x0)
        top = np.tanh(np.concatenate([linear("stacked_dnn.mlp.0", x), linear("parallel_dnn.mlp.0", x0)]))
        return 1 / (1 + np.exp(-linear("fc", top)[0]))


ROWS = [  # raw cells, and what FuxiCTR makes of them
    (
        {"code": "7.0", "count": "100", "price": "7", "age": "40", "seen": "a|b||x", "hour": "14102100"},
        (2, 2, 2, 1.5, [2, 0, 3], 2),
    ),
    ({"code": 7, "count": 3, "price": 1, "age": 10.0, "seen": ["b", "a"], "hour": 14102623}, (1, 1, -1, 0, [2, 1], 1)),
    ({"code": "07", "count": "", "price": None, "hour": "soon"}, (3, 3, 0.5, -0.5, [0], 3)),
]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("worn_row", [0, 2, 3])
def test_raw_cells_score_as_in_float64(files, protocol, worn_row):
    files.state[f"{TABLES}.seen.weight"][worn_row] = 0
    ranker = import_checkpoint(files.write(protocol) / "checkpoints/d/e.model")
    expected = [files.reference(*encoded) for _, encoded in ROWS]
    np.testing.assert_allclose(score_rows(ranker, [row for row, _ in ROWS]), expected, atol=1e-6)
    np.testing.assert_allclose([ranker.predict(pa.Table.from_pylist([row]))[0] for row, _ in ROWS], expected, atol=1e-6)
    assert ranker.input_names == ("code", "count", "price", "age", "seen", "hour")


def assert_scores(files, ranker, rows=ROWS):
    expected = [files.reference(*encoded) for _, encoded in rows]
    np.testing.assert_allclose(score_rows(ranker, [row for row, _ in rows]), expected, atol=1e-6)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_checkpoint_of_2_3_10_has_uncast_keys_and_the_scalers_methods(files, protocol, tmp_path):
    files.respell("count", "1", "21")
    for name in ("price", "age"):
        wrapper = files.processors[f"{name}::normalizer"]
        wrapper.normalizer = wrapper.normalizer.transform
    import_checkpoint(files.write(protocol)).save(tmp_path / "saved")
    assert_scores(files, Ranker.load(tmp_path / "saved"))


def test_a_constant_column_of_2_3_10_has_an_integer_scale(files):
    scaler = StandardScaler().fit([[3.0]])
    scaler.scale_ = np.array([1])
    files.processors["price::normalizer"].normalizer = scaler.transform
    assert_scores(files, import_checkpoint(files.write()), [(ROWS[0][0], (2, 2, 4, 1.5, [2, 0, 3], 2))])


@pytest.mark.parametrize("dtype", ["int", "float"])
@pytest.mark.parametrize("keys", [("0", "7"), ("0.0", "7.0"), ("-0.0", "7.0")])
def test_a_number_is_found_however_its_key_is_spelled(files, dtype, keys):
    files.columns["code"]["dtype"] = dtype
    files.respell("code", *keys)
    row, encoded = ROWS[0]
    rows = [(row | {"code": cell}, (id, *encoded[1:])) for cell, id in [("7", 2), (7.0, 2), ("0", 1), ("8", 3)]]
    assert_scores(files, import_checkpoint(files.write()), rows)


@pytest.mark.parametrize("dtype", ["int", "float"])
def test_a_weekday_is_found_under_any_dtype(files, dtype):
    files.columns["weekday"]["dtype"] = dtype
    assert_scores(files, import_checkpoint(files.write()))


def test_the_fill_of_a_preprocessed_field_may_be_in_its_vocabulary(files):
    files.columns["weekday"]["fill_na"] = -1
    files.respell("weekday", "-1", "2")
    row, encoded = ROWS[0]
    assert_scores(files, import_checkpoint(files.write()), [ROWS[0], (row | {"hour": ""}, (*encoded[:-1], 1))])


def test_an_int_field_keeps_the_fraction_of_its_fill(files):
    files.columns["age"]["fill_na"] = 12.5
    assert_scores(files, import_checkpoint(files.write()), [(ROWS[2][0], (3, 3, 0.5, 0.125, [0], 3))])


@pytest.mark.parametrize(("module", "kept", "dropped"), [("criteo", "count", "weekday"), ("avazu", "weekday", "count")])
def test_a_preprocess_is_trusted_only_from_fuxictrs_own_class(files, module, kept, dropped):
    files.drop_preprocess(dropped)
    row, encoded = ROWS[0]
    row = row | {"count": {"count": "100", "weekday": "21"}[kept], "weekday": "2"}
    assert_scores(files, import_checkpoint(files.write_processor(f"fuxictr.datasets.{module}")), [(row, encoded)])
    for other in ("__main__", "fuxictr.datasets.kkbox"):
        with pytest.raises(InputError, match=f"'{kept}' has preprocess.*{other}.CustomizedFeatureProcessor"):
            import_checkpoint(files.write_processor(other))


def test_a_class_of_ones_own_may_use_what_it_inherits(files):
    files.drop_preprocess("count")
    files.columns["weekday"]["preprocess"] = "copy_from(hour)"
    row, encoded = ROWS[0]
    ranker = import_checkpoint(files.write_processor("__main__", code={"dtype": str, "fill_na": ""}))
    assert_scores(files, ranker, [(row | {"count": "21", "hour": "2"}, encoded)])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("count", "preprocess", "my_own"),
        ("count", "normalizer", "MinMaxScaler"),
        ("code", "dtype", "int"),
        ("price", "fill_na", 0),
        ("seen", "splitter", "^"),
        ("seen", "padding", "post"),
        ("hour", "fill_na", "14102100"),
    ],
)
def test_a_yaml_that_changed_after_training_is_refused(files, name, key, value):
    files.drop_preprocess("count")
    with pytest.raises(InputError, match=f"'{name}' has {key}: .* trained with {value!r}".replace("^", r"\^")):
        import_checkpoint(files.write_processor("fuxictr.datasets.avazu", **{name: {key: value}}))


def test_exported_scalers_take_the_place_of_the_pickle(files):
    folder = files.write() / "data/d"
    (folder / "feature_processor.pkl").unlink()
    scalers = {
        "price": {"kind": "StandardScaler", "mean_": 3, "scale_": 2},
        "age": {"kind": "MinMaxScaler", "min_": -0.5, "scale_": 0.05},
    }
    (folder / "normalizers.json").write_text(json.dumps(scalers))
    assert_scores(files, import_checkpoint(files.root))


@pytest.mark.parametrize(
    "value",
    [1e308, -1e39, 10**400, float("nan"), "1e999", "٣", [[]], {"a": 1}, True, " "],
    ids=lambda value: ascii(value)[:8],
)
def test_no_value_breaks_an_imported_ranker(files, value):
    ranker = import_checkpoint(files.write())
    assert 0 <= score_rows(ranker, [dict.fromkeys(ranker.input_names, value)])[0] <= 1


@pytest.mark.parametrize("separator", [";", "; "])
def test_a_file_keeps_its_texts_and_has_its_numbers_respelled(files, separator):
    ranker, path = import_checkpoint(files.write()), files.root / "rows.csv"
    path.write_text("Code;count;price;age;seen;hour\n7.0;100;7,0;40;a|b||x;14102100\n".replace(";", separator))
    (table,) = read_rows(ranker, path, warn=lambda message: None)
    assert ranker.predict(table)[0] == pytest.approx(files.reference(*ROWS[0][1]), abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.model.update(model="AutoInt"), "its model is AutoInt"),
        (lambda f: f.model.update(task="regression"), "its task is regression"),
        (lambda f: f.model.update(dnn_activations="Dice"), "dnn_activations: Dice"),
        (lambda f: f.model.update(dnn_activations=["relu", "tanh"]), "dnn_activations"),
        (lambda f: f.model.update(dataset_id="other"), "no entry 'other'; it has d"),
        (lambda f: f.model.pop("dataset_id"), "lack the entry 'dataset_id'"),
        (lambda f: f.model.update(num_cross_layers=2), r"no tensor crossnet\.cross_layers\.1"),
        (lambda f: f.model.update(num_cross_layers=0), r"no place for the tensor crossnet\.cross_layers\.0"),
        (lambda f: f.model.update(embedding_dim=4), r"the table of 'code' the shape \[4, 4\], and it holds \[4, 2\]"),
        (lambda f: f.model.update(rebuild_dataset=False), "rebuild_dataset"),
        (
            lambda f: f.model.update(feature_specs=[{"name": "age", "embedding_dim": 3}]),
            "'age' has its own embedding_dim",
        ),
        (lambda f: f.features["code"].update(pretrained_emb="a.h5"), "'code' has pretrained_emb"),
        (lambda f: f.features["code"].update(type="embedding"), "'code' has type: embedding"),
        (lambda f: f.features["seen"].pop("feature_encoder"), "'seen' has feature_encoder: None"),
        (lambda f: f.columns["code"].update(preprocess="my_own"), "'code' has preprocess: my_own"),
        (lambda f: f.columns["age"].update(normalizer="np.log"), "'age' has the normalizer 'np.log'"),
        (lambda f: f.columns["age"].update(normalizer="StandardScaler"), "no StandardScaler for field 'age'"),
        (lambda f: f.columns.pop("code"), "'code' is in the feature map, and not"),
        (lambda f: f.vocabularies["code"].update(more=4), "does not give field 'code' the 4 ids"),
        (lambda f: f.respell("count", "1.0", "1.5"), "convert_to_bucket, which cannot give the '1.5'"),
        (lambda f: f.respell("count", "1", "low"), "convert_to_bucket, which cannot give the 'low'"),
        (lambda f: f.respell("count", "1", "1000000"), "convert_to_bucket, which cannot give the '1000000'"),
        (lambda f: f.respell("count", "1", "1.0"), "has '1' and '1.0', which are one float"),
        (lambda f: f.respell("weekday", "1", "7"), "convert_weekday, which cannot give the '7'"),
        (lambda f: f.respell("weekday", "1", "02"), "convert_weekday, which cannot give the '02'"),
        (lambda f: f.columns["weekday"].update(preprocess="convert_weekend"), "cannot give the '2'"),
        (lambda f: (f.columns["code"].update(dtype="int"), f.respell("code", "7", "a")), "dtype: int, which cannot"),
        (
            lambda f: (f.columns["code"].update(dtype="int"), f.columns["seen"].update(share_embedding="code")),
            r"'seen' \(str\) has share_embedding: code \(int\)",
        ),
        (
            lambda f: (
                f.columns["age"].update(fill_na=12.5),
                f.columns["code"].update(dtype="int", preprocess="copy_from(age)"),
            ),
            "'code' copies fill_na: 12.5",
        ),
        (lambda f: f.processors.clear(), "cannot read the scalers"),
        (lambda f: f.state[f"{TABLES}.seen.weight"][0].fill_(1), "padding row is not zero"),
        (lambda f: f.state[f"{TABLES}.seen.weight"][1].copy_(torch.tensor([1, -1])), "row that sums to 0"),
        (lambda f: f.state["fc.bias"].fill_(torch.nan), r"fc\.bias holds NaN"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(files, change, message):
    change(files)
    with pytest.raises(InputError, match=message):
        import_checkpoint(files.write())


@pytest.mark.parametrize(
    "name",
    [
        "model_config.yaml",
        "dataset_config.yaml",
        "feature_map.json",
        "feature_vocab.json",
        "feature_processor.pkl",
        "e.model",
    ],
)
def test_a_cut_or_absent_file_is_named(files, name):
    (path,) = files.write().rglob(name)
    path.write_bytes(path.read_bytes()[:1])
    with pytest.raises(InputError, match=name):
        import_checkpoint(files.root)
    path.unlink()
    with pytest.raises(InputError, match=name.removeprefix("e")):
        import_checkpoint(files.root)


def test_an_imported_ranker_does_not_claim_to_be_calibrated(files):
    assert not import_checkpoint(files.write()).calibrated


def test_no_pickle_is_run(files):
    class Marker:
        def __reduce__(self):
            return Path.touch, (files.root / "ran",)

    files.processors["marker"] = Marker()
    assert import_checkpoint(files.write()).input_names
    files.state["marker"] = Marker()
    with pytest.raises(InputError, match="never run"):
        import_checkpoint(files.write())
    assert not (files.root / "ran").exists()
