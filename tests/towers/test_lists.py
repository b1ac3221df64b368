import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers.errors import InputError
from towers.lists import decode_list, decode_literal


def postgres(values):
    """As `array_out` writes an array of text."""

    def element(value):
        is_bare = value and value.upper() != "NULL" and not set(value) & set('{},"\\ \n')
        return value if is_bare else '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + ",".join(map(element, values)) + "}"


WRITERS = {
    "json": json.dumps,
    "list": str,
    "tuple": lambda values: str(tuple(values)),
    "numpy": lambda values: str(np.array(values)),
    "numpy's repr": lambda values: repr(np.array(values, object)),
    "numpy's scalars": lambda values: str(list(np.array(values))),
}


@pytest.mark.parametrize("write", [*WRITERS.values(), postgres], ids=[*WRITERS, "postgres"])
@given(values=st.lists(st.text("a0.,: '\"\\[]{}é\n", max_size=6) | st.just("NULL"), max_size=30))
def test_texts_come_back(write, values):
    if write is postgres and values and values[0].startswith("'"):
        values = ["a", *values]  # {'a'} is Python's set
    assert decode_list(write(values)) == values


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("values", [[1, -22, 333] * 20, [2**62], [0.5, -2.0, 0.0], [1e-9, 3e12], [True, False]])
def test_numbers_come_back(write, values):
    assert decode_list(write(values)) == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("['a', nan, None, <NA>]", ["a", None, None, None]),
        ("[[1 2]\n [3 4]]", [1, 2, 3, 4]),
        ("{'a'}", ["a"]),
        ("{'b', 'c', 'a'}", ["a", "b", "c"]),
        ("[b'caf\\xc3\\xa9']", ["café"]),
        ("[Shoes(1), Hats(2)]", ["Shoes(1)", "Hats(2)"]),
        ("[np.int64(3) array([], dtype=float64), set(), 'a']", [3, "a"]),
        ("[1, b=2]", ["1", "b=2"]),
        ("{007,1.10,NULL}", ["007", "1.10", None]),
        ("{{a,b},{c,d}}", ["a", "b", "c", "d"]),
        ("[red shoes, 12_34, null]", ["red shoes", "12_34", None]),
        ("[{'ad': 'a1', 'time': Timestamp('2026-01-31')}]", [{"ad": "a1", "time": "2026-01-31"}]),
    ],
)
def test_other_spellings(text, values):
    assert decode_list(text) == values


@pytest.mark.parametrize(
    "text",
    ["a", "[Sale] Shoes [new]", "(new)", "(5)", '{"a": 1}', "{'a': 1}", "[" * 50_000],
    ids=lambda text: text[:20],
)
def test_what_is_no_list_stays(text):
    assert decode_list(text) == text


@pytest.mark.parametrize(
    "text", [str(np.arange(2_000)), str(np.array(["a"] * 2_000)), "['a', 'b", '["a", "b'], ids=lambda text: text[:20]
)
def test_a_list_that_lost_elements_is_refused(text):
    with pytest.raises(InputError, match="cut short"):
        decode_list(text, strict=True)
    assert decode_list(text) == text


def test_a_rule_as_pandas_writes_it_and_no_code_runs():
    rule = {"not": {"field": "segments", "in": np.array(["a", "b"], object)}}
    assert decode_literal(str(rule)) == {"not": {"field": "segments", "in": ["a", "b"]}}
    decode_list("[exec('import this')]")
    assert "this" not in sys.modules
