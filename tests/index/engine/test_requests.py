"""`parse` lifts the bulk of a body with a scanner of its own. pydantic, reading the whole body, is the reference."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from index.engine.scanner import lift
from index.query.requests import Recommend, Retrieve, Score
from towers.names import unpack_texts

USUAL = {
    "user": {"country": "DE", "tags": ["a]", 'b"}'], "history": [{"ad": "a1", "time": "2024-02-29T09:30:59.25Z"}] * 2},
    "filter": {"all": [{"field": "vector", "in": ["features"]}]},
    "vector": [0.5, -1, 3e-7, 0.000123456789012345678],
    "features": {"a=1": 0.25, "": -2, "b": 1e10},
    "k": 5,
}
numbers = (
    st.floats(-1e3, 1e3) | st.floats(width=32) | st.integers(-(10**20), 10**20) | st.sampled_from([True, "1", None])
)
texts = st.text('ab0"\\é\0 ,}', max_size=3)
moments = st.one_of(
    st.datetimes(datetime(1969, 1, 1), datetime(2101, 1, 1)).map(lambda at: at.isoformat() + "Z"),
    st.tuples(*[st.integers(0, 61)] * 5).map(lambda parts: "2023-{:02}-{:02}T{:02}:{:02}:{:02}Z".format(*parts)),
    st.integers(10**8, 10**11),
    st.sampled_from(["2024-01-01", "2023-02-29T00:00:00Z", "2024-01-01T00:00:00+01:00", None, 1.7e9]),
)
entries = st.fixed_dictionaries({"ad": texts | st.integers(-1, 10**30)}, optional={"time": moments})
bodies = st.fixed_dictionaries(
    {},
    optional={
        "vector": st.lists(numbers, max_size=3),
        "user": st.fixed_dictionaries({}, optional={"history": st.lists(entries, max_size=2), "a": texts}),
        "features": st.dictionaries(texts, numbers, max_size=3),
        "k": st.integers(0, 5),
    },
)


def outcome(read, body):
    try:
        values = dict(read(body))
    except ValidationError as error:
        return [(fault["loc"], fault["msg"]) for fault in error.errors()]
    if values.get("vector") is not None:
        values["vector"] = values["vector"].tolist()
    if values.get("features") is not None:
        values["features"] = unpack_texts(values["features"].names), values["features"].weights.tolist()
    if user := values.get("user"):
        values["user"] = user.fields, list(user.history), len(user.history), repr(np.array(user.times, float).tolist())
    return values


def assert_same(body, kind=Recommend):
    assert outcome(kind.parse, body) == outcome(kind.model_validate_json, body), body


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": "\t"}])
def test_the_usual_body_is_lifted(layout):
    body = json.dumps(USUAL, **layout).encode()
    emptied = USUAL | {"vector": None, "features": None, "user": USUAL["user"] | {"history": None}}
    assert json.loads(lift(body).rest.tobytes()) == emptied
    request = Retrieve.parse(body)
    assert request.user.times.tolist() == [datetime(2024, 2, 29, 9, 30, 59, 250_000, UTC).timestamp()] * 2
    assert request.vector.tolist() == np.float32(USUAL["vector"]).tolist()
    assert_same(body)
    assert_same(body, Score)


@settings(max_examples=500)
@given(bodies, st.booleans())
def test_any_body_reads_as_pydantic_reads_it(body, escaped):
    assert_same(json.dumps(body, ensure_ascii=escaped).encode())


def test_damaged_bodies_read_as_pydantic_reads_them():
    random, whole, marks = np.random.default_rng(0), json.dumps(USUAL).encode(), b'"\\{}[]:,.-+eE0159 \n\0\xffZ'
    for at in range(len(whole)):
        assert_same(whole[:at])
        assert_same(whole[:at] + whole[at + 1 :])
        for mark in random.choice(list(marks), 8).tolist():
            assert_same(whole[:at] + bytes([mark]) + whole[at + random.integers(2) :])


@pytest.mark.parametrize(
    "body",
    [
        '{"vector": [1], "vector": null}',
        '{"vector": [1], "\\u0076ector": [2]}',
        '{"features": {"a": 1, "b": 2, "a": 3}}',
        '{"features": {"a": 1}, "features": {}}',
        '{"user": {"history": [{"ad": 1}]}, "user": {}}',
        '{"user": {"history": [{"ad": 1}]}, "user": null}',
        '{"user": {"history": [{"ad": 1}], "history": []}}',
        '{"user": {"vector": [1], "history": [{"ad": 1, "ad": 2}]}, "history": [{"ad": 1}]}',
        '{"user": {"history": [{"time": 1700000000, "ad": "x"}, {"ad": "y"}]}}',
        '{"user": {"history": [{"ad": "x", "time": 1700000000}, {"ad": "y"}]}}',
        '{"vector": [1e15, 1e-999, 1E+2, -0, 0.0e0, 123456789012345678901234567890e-29]}',
        '{"vector": [1]} {}',
        json.dumps({"vector": [1] * 4097}),
        json.dumps({"features": dict.fromkeys(range(10_001), 1)}),
        json.dumps({"user": {"history": [{"ad": 1}] * 10_001}}),
        json.dumps({"user": {"history": [{"ad": "a" * 513}]}}),
    ],
    ids=lambda body: body[:40],
)
def test_repeats_and_limits(body):
    assert_same(body.encode())


def test_numbers_of_every_size_keep_their_float32():
    random = np.random.default_rng(0)
    wide = random.standard_normal(4096) * 10.0 ** random.integers(-40, 14, 4096)
    for vector in (wide.tolist(), [float(str(number)) for number in np.float32(wide)]):
        assert lift(json.dumps({"vector": vector}).encode()).vector.tolist() == np.float32(vector).tolist()
