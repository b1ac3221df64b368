"""The targeting of the `ads-N` workload: a rule for every ad, and users of whom each meets a set share of them.

A rule joins tests of 2 to 5 of 8 fields with `all`, and each test passes equally often. Lists and bounds are drawn
afresh for every test, so there is little for a compiler to share. One rule in ten repeats another.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LISTED = {"device": 12, "language": 40, "country": 200, "segment": 1_000, "city": 10_000}
RANGED = {"days_since_visit": 365, "minute": 1_440, "income": 100_000}
POPULAR = 4  # users hold one of a listed field's first values; the others only lengthen the lists
CHUNK = 100_000  # rules that share a seed


def make_users(count: int, seed: int = 0) -> list[dict[str, Any]]:
    random = np.random.default_rng(seed)
    return [
        {field: f"v{random.integers(POPULAR)}" for field in LISTED}
        | {field: int(random.integers(size)) for field, size in RANGED.items()}
        for _ in range(count)
    ]


def make_rules(count: int, eligible: float, seed: int = 0) -> pa.ChunkedArray:
    """The JSON text of `count` rules, of which a user meets about the share `eligible`."""

    def chunk(start: int) -> pa.Array:
        return _rules(np.random.default_rng([seed, start]), min(CHUNK, count - start), eligible)

    with ThreadPoolExecutor(8) as pool:
        return pa.chunked_array(pool.map(chunk, range(0, count, CHUNK)), pa.string())


def _rules(random: np.random.Generator, count: int, eligible: float) -> pa.Array:
    distinct = count - count // 10
    lengths = random.integers(2, 6, distinct)
    chosen = random.permuted(np.arange(len(LISTED | RANGED)) < lengths[:, None], axis=1)  # [rules, fields]
    chances = eligible ** (1 / lengths)
    tests = [
        (_list_tests if field in LISTED else _range_tests)(random, field, chances[chosen[:, number]])
        for number, field in enumerate(LISTED | RANGED)
    ]
    by_rule = pa.concat_arrays(tests).take(np.argsort(np.nonzero(chosen.T)[1], kind="stable"))
    rules = _text('{"all":[', _commas(by_rule, lengths), "]}")
    return rules.take(random.permutation(np.append(np.arange(distinct), random.integers(0, distinct, count // 10))))


def _list_tests(random: np.random.Generator, field: str, chances: np.ndarray) -> pa.Array:
    negated, lengths = chances > 0.5, random.integers(3, 7, len(chances))
    misses = np.where(negated, chances, 1 - chances)
    popular = random.random(lengths.sum()) < np.repeat(POPULAR * (1 - misses ** (1 / lengths)), lengths)
    codes = random.integers(POPULAR, LISTED[field], len(popular))
    codes[popular] = random.integers(0, POPULAR, popular.sum())
    values = pa.array([f'"v{code}"' for code in range(LISTED[field])]).take(codes)
    return _test(field, negated, '"in":[', _commas(values, lengths), "]")


def _range_tests(random: np.random.Generator, field: str, chances: np.ndarray) -> pa.Array:
    """A range that runs past the field's end is written as `not` of the rest, so that no user is favoured."""
    size = RANGED[field]
    low = random.integers(0, size, len(chances))
    end = low + (chances * size + random.random(len(chances))).astype(np.int64)
    negated = end > size
    low, end = (pa.array(bound).cast(pa.string()) for bound in np.where(negated, (end - size, low), (low, end)))
    return _test(field, negated, '"gte":', low, ',"lt":', end)


def _test(field: str, negated: np.ndarray, *body: str | pa.Array) -> pa.Array:
    opening = f'{{"field":"{field}",'
    return _text(pc.if_else(negated, '{"not":' + opening, opening), *body, pc.if_else(negated, "}}", "}"))


def _commas(texts: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), texts), ",")


def _text(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
