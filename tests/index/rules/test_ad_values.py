import gc
import shutil
import weakref
from random import Random

import numpy as np
import pyarrow as pa
import pytest
import torch

from index.rules.ad_values import AdValues, DraftValues
from tests.index.rules.cases import BIG, NUMBERS, WORDS, filtered, meets, random_filter
from tests.index.search.brute_force import pack_mask
from towers.errors import InputError

FLOATS = [float(number) for number in NUMBERS]
CELLS = {
    pa.string(): ["", *(str(value) for value in NUMBERS + WORDS)],
    pa.large_string(): ["DE", "18.0", "007"],
    pa.int64(): [0, 7, 17, 18, -3, BIG, BIG + 1, BIG + 2, -BIG - 1],
    pa.uint64(): [2**63, 2**63 + 1, 2**63 + 2],
    pa.float64(): [*FLOATS, float("nan"), float("inf")],
    pa.bool_(): [True, False],
    pa.null(): [None],
}


def random_column(random, size, lists):
    kind = random.choice(list(CELLS))
    cells = [None, *CELLS[kind] * 3]
    if lists and random.random() < 0.5:
        rows = [random.choice([None, random.choices(cells, k=random.randrange(4))]) for _ in range(size + 1)]
        return pa.array(rows, pa.list_(kind))[1:]
    column = pa.array(random.choices(cells, k=size + 1), kind)[1:]
    return column.dictionary_encode() if kind == pa.string() and random.random() < 0.3 else column


def random_tables(random, sizes):
    for size in sizes:
        columns = {"id": pa.array([str(random.randrange(20)) for _ in range(size)], pa.string())}
        for name, share in (("a", 1), ("b", 0.9), ("rare", 0.3), ("tags", 0.9)):
            if random.random() < share:
                columns[name] = random_column(random, size, lists=name == "tags")
        yield pa.table(columns)


@pytest.mark.parametrize("sizes", [[], [0], [1], [32], [31, 0, 2], [40] * 12, [257, 300]], ids=str)
@pytest.mark.parametrize("stored", [False, True])
def test_random_filters_agree_with_the_plain_evaluator(device, sizes, stored, tmp_path):
    random = Random(f"{sizes}{stored}")
    tables = list(random_tables(random, sizes))
    records = [record | {"bid": random.choice(FLOATS)} for table in tables for record in table.to_pylist()]
    bids = torch.tensor([record["bid"] for record in records], dtype=torch.float64, device=device)
    values = AdValues.build(iter(tables), device)
    if stored:
        values.save(tmp_path / "values")
        values = AdValues.load(tmp_path / "values", device)
        shutil.rmtree(tmp_path / "values")
    elif len(tables) == 1:
        values = AdValues.from_draft(DraftValues.of(tables[0], ["a", "tags", "absent"]), device)
    assert values.fields == {"bid"}.union(*(table.column_names for table in tables))
    fields = ["id", "a", "b", "rare", "tags", "bid", "absent"]
    for count in (1, 2, 37, 40):
        rules = [random_filter(random, random.randrange(3), fields) if n != 5 else None for n in range(count)]
        eligible = np.random.default_rng(count).random((count if count % 2 else 1, len(records))) < 0.8
        found = filtered(values, rules, len(records), device, lambda: bids, pack_mask(eligible, device))
        for rule, own, allowed in zip(rules, found, np.broadcast_to(eligible, found.shape), strict=True):
            assert own.tolist() == (np.array([meets(rule, record) for record in records], bool) & allowed).tolist(), (
                rule
            )


def test_many_distinct_values(device):
    size = 20_011
    prices = np.random.default_rng(0).random(size)
    values = AdValues.build([pa.table({"id": [f"a{row}" for row in range(size)], "price": prices})], device)
    rules = [
        {"field": "id", "in": [f"a{row}" for row in range(3, 2 * size, 4)]},
        {"field": "price", "gt": prices[5].item(), "lte": 0.99},
    ]
    listed, ranged = filtered(values, rules, size, device)
    assert np.array_equal(listed, np.arange(size) % 4 == 3)
    assert np.array_equal(ranged, (prices > prices[5]) & (prices <= 0.99))


def test_objects_and_nested_lists_are_missing(device):
    values = AdValues.build([pa.table({"x": [{"a": 1}]}), pa.table({"x": [[[1]]]}), pa.table({"x": [1]})], device)
    assert filtered(values, [{"field": "x", "exists": True}], 3, device).tolist() == [[False, False, True]]


def test_bids_are_the_current_ones_and_are_fetched_once(device):
    values = AdValues.build([pa.table({"id": ["a", "b"], "bid": [9.0, 9.0]})], device)
    current = iter(torch.tensor([[0.1, 0.3], [0.3, 0.1]], dtype=torch.float64, device=device))
    rule = {"all": [{"field": "bid", "lte": 0.1}, {"field": "bid", "in": ["0.1"]}]}
    assert filtered(values, [rule], 2, device, current.__next__).tolist() == [[True, False]]
    assert filtered(values, [rule], 2, device, current.__next__).tolist() == [[False, True]]


def test_only_filtered_fields_are_held_and_they_go_with_the_last_reference(device):
    gc.disable()
    try:
        values = AdValues.build([pa.table({"a": [1], "b": [2]})], device)
        filtered(values, [{"not": {"field": "a", "gt": 0}}], 1, device)
        assert values.filtered == ["a"]
        column = weakref.ref(values._columns["a"])
        del values
        assert column() is None
    finally:
        gc.enable()


def test_a_missing_file_is_named(device, tmp_path):
    AdValues.build([pa.table({"a": [1]})], device).save(tmp_path)
    (tmp_path / "values.arrow").unlink()
    with pytest.raises(InputError, match=r"values\.arrow"):
        AdValues.load(tmp_path, device)
