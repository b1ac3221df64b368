"""Random rules and records over awkward values, and an evaluator that shares no code with the product."""

import json
import re
from fractions import Fraction

import numpy as np
import pyarrow as pa
import torch

from index.rules.filter_batch import FilterBatch
from index.rules.filters import compile_filter
from index.rules.language import empty_range
from index.rules.targeting import Targeting
from kernels.masks.bits import full_mask
from tests.index.search.brute_force import pack_mask

BIG = 2**53
NUMBERS = [0, -0.0, 1, 17, 18, 18.0, "18", "18.0", 18.5, "18.50", -3, 0.1, 0.1 + 2**-56, 1e-7, 1e300, 2**24 + 1, 2**24]
NUMBERS += [BIG, BIG + 1, str(BIG + 1), BIG + 2, float(BIG), -BIG - 1, 2**63 + 1, 2**64 + 3]
WORDS = ["DE", "de", "007", "7", 7, True, "true", "True", False, "é", "日本", " ", "in", "all", "field", "nan", "inf"]
WORDS += ['a"b', "\\", '{"x":[1]}', "}", "a,b:c", '["DE"]', "\n", "\0"]
MISSING = [None, "", [], {}, {"a": 1}, [[1]], [None], float("nan"), float("inf")]
FIELDS = ["a", "b", "ab", "A", "field", "all", 'q"{', "18", "18.0", "größe"]


def random_rule(random, depth=3, fields=FIELDS):
    kind = random.random()
    if depth and kind < 0.5:
        members = [random_rule(random, depth - 1, fields) for _ in range(random.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
        return {random.choice(["all", "any"]): members}
    if depth and kind < 0.65:
        return {"not": random_rule(random, depth - 1, fields)}
    test, kind = [("field", random.choice(fields))], random.random()
    if kind < 0.45:
        test.append(("in", random.sample(NUMBERS + WORDS, random.choice([0, 1, 2, 12, 25]))))
    elif kind < 0.6:
        test.append(("exists", random.random() < 0.7))
    else:
        keys = random.sample(["gt", "gte", "lt", "lte"], random.choice([1, 1, 1, 2, 2, 4]))
        test += [(key, random.choice(NUMBERS)) for key in keys]
    random.shuffle(test)
    return dict(test)


def random_value(random):
    kind = random.random()
    if kind < 0.15:
        return random.choice(MISSING)
    return random.choice(NUMBERS + WORDS) if kind < 0.7 else random.sample(NUMBERS + WORDS + MISSING, 3)


def random_user(random):
    return {field: random_value(random) for field in [*FIELDS, "unused"] if random.random() < 0.85}


def meets(rule, record):
    if rule is None:
        return True
    if "field" not in rule:
        ((key, inner),) = rule.items()
        return (
            not meets(inner, record)
            if key == "not"
            else {"all": all, "any": any}[key](meets(member, record) for member in inner)
        )
    value = record.get(rule["field"])
    seen = {_spelling(element) for element in (value if isinstance(value, list) else [value])} - {None}
    if "exists" in rule:
        return bool(seen) is rule["exists"]
    if "in" in rule:
        return any(_spelling(wanted) in seen for wanted in rule["in"])
    bound = {key: _number(_spelling(value)) for key, value in rule.items() if key != "field"}
    return any(
        x > bound.get("gt", x - 1) and x < bound.get("lt", x + 1) and bound.get("gte", x) <= x <= bound.get("lte", x)
        for x in map(_number, seen)
        if x is not None
    )


def _spelling(value):
    if isinstance(value, bool) or value in ("True", "False"):
        return str(value).lower()
    if isinstance(value, str):
        return value.removesuffix(".0") or None
    if isinstance(value, int | float) and abs(value) < float("inf"):
        return str(int(value)) if value == int(value) else repr(value)
    return None


def _number(text):
    if re.fullmatch(r"-?(0|[1-9]\d*)", text):
        return int(text)
    return Fraction(float(text)) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?", text) else None


def compiled(rules, device, **dumps):
    texts = [None if rule is None else json.dumps(rule, **dumps) for rule in rules]
    return Targeting.compile(pa.array(texts, pa.string()), device)


def filtered(values, rules, size, device, bids=None, eligible=None):
    """Booleans [rules, size]: the rows that each filter keeps, as one batch. None is no filter."""
    batch = FilterBatch([rule and compile_filter(rule, "filter") for rule in rules])
    return unpacked(values.mask(batch, full_mask(size, device) if eligible is None else eligible, bids), size)


def random_filter(random, depth, fields):
    """One with no empty range, which is refused."""
    while empty_range(rule := random_rule(random, depth, fields), ""):
        pass
    return rule


def packed(flags, device):
    return pack_mask(np.array([flags], bool), device)


def unpacked(mask, size):
    """Booleans [b, size], once the mask's form has been checked."""
    assert mask.dtype == torch.int32 and mask.shape[1] == -(-size // 32) and mask.is_contiguous()
    bits = np.unpackbits(mask.cpu().numpy().view(np.uint8), axis=1, bitorder="little").astype(bool)
    assert not bits[:, size:].any()
    return bits[:, :size]
