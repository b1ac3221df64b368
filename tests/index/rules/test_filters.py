"""Like clauses share a pass over the ads, and a filter with too many passes is refused."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest
import torch

from index.rules.ad_values import AdValues
from index.rules.filters import MAX_PASSES, compile_filter
from index.rules.language import MAX_CLAUSES, MAX_DEPTH
from index.rules.language import tested_fields as fields_of
from kernels.masks.steps import POP, PUSH, STACK
from tests.index.rules.cases import filtered, meets, random_filter
from tests.index.rules.test_ad_values import FLOATS, random_tables
from towers.errors import InputError

RECORDS = [{"bid": n / 4, "price": n * 1.25, "tags": [n % 9, n * 1.25 if n % 3 else 70]} for n in range(20)]


def one_of(field, count=500):
    """Values and ranges in turn, each of which few records meet."""
    return [
        {"field": field, "in": [n * 1.25]} if n % 2 else {"field": field, "gt": n * 2.5, "lte": n * 2.5 + 0.5}
        for n in range(count)
    ]


def negated(rules):
    return [{"not": rule} for rule in rules]


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ({"any": [{"field": "bid", "in": [n * 0.75]} for n in range(MAX_CLAUSES)]}, 1),
        ({"any": one_of("bid")}, 1),
        ({"any": one_of("price")}, 1),
        ({"all": negated(one_of("tags"))}, 1),
        ({"any": [{"all": [{"any": one_of(field, 50)}]} for field in ("bid", "tags") * 20]}, 2),
        ({"not": {"all": [{"not": {"any": one_of("price", 50)}}, *negated(one_of("price", 50))]}}, 1),
        ({"all": [{"field": "tags", "gt": 60}, {"field": "tags", "lt": 4}]}, 2),
        ({"all": [{"any": one_of("bid", 9)}, {"any": negated(one_of("bid", 2))}]}, 3),
        ({"any": [{"field": "price", "lt": 9}, *[{"any": []}, {"not": {"all": []}}] * 1_000]}, 1),
    ],
)
def test_like_clauses_share_a_pass(device, rule, passes):
    values = AdValues.build([pa.Table.from_pylist(RECORDS)], device)
    bids = torch.tensor([record["bid"] for record in RECORDS], dtype=torch.float64, device=device)
    wanted = [meets(rule, record) for record in RECORDS]
    assert filtered(values, [rule], len(RECORDS), device, lambda: bids).tolist() == [wanted]
    assert 0 < sum(wanted) < len(wanted)
    assert len(compile_filter(rule, "filter").passes) == passes


def test_random_filters_of_few_fields_merge_exactly(device):
    random = Random(0)
    tables = list(random_tables(random, [30, 30]))
    records = [record | {"bid": random.choice(FLOATS)} for table in tables for record in table.to_pylist()]
    bids = torch.tensor([record["bid"] for record in records], dtype=torch.float64, device=device)
    rules = [random_filter(random, 3, random.choice([["bid"], ["tags"], ["a", "bid"]])) for _ in range(400)]
    found = filtered(AdValues.build(tables, device), rules, len(records), device, lambda: bids)
    for rule, own in zip(rules, found.tolist(), strict=True):
        assert own == [meets(rule, record) for record in records], rule
    assert np.mean([len(compile_filter(rule, "").passes) < len([*fields_of(rule)]) for rule in rules]) > 0.1


def test_the_deepest_filter_fits_the_stack(device):
    rule = {"field": "price", "lt": 3}
    for depth in range(MAX_DEPTH - 1):
        rule = {"all" if depth % 2 else "any": [{"field": "tags", "in": [70] if depth % 2 else [depth % 9]}, rule]}
    values, wanted = AdValues.build([pa.Table.from_pylist(RECORDS)], device), [meets(rule, own) for own in RECORDS]
    assert filtered(values, [rule], len(RECORDS), device).tolist() == [wanted] and 0 < sum(wanted) < len(wanted)
    assert np.cumsum([(step == PUSH) - (step == POP) for step in compile_filter(rule, "").steps]).max() <= STACK


def test_a_filter_with_too_many_passes_is_refused():
    pairs = [{"all": [{"field": "brand", "in": [n]}, {"field": "price", "lt": n}]} for n in range(MAX_PASSES // 2)]
    compile_filter({"any": pairs}, "filter")
    with pytest.raises(InputError, match=f"filter needs {MAX_PASSES + 1} passes over the ads"):
        compile_filter({"any": [*pairs, {"field": "bid", "gt": 1}]}, "filter")
