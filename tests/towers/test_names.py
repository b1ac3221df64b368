import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from towers.names import Names

texts = st.text("ab0=é\0", max_size=3)


@given(st.lists(texts, unique=True), st.lists(texts), texts, st.sampled_from([pa.string(), pa.large_string()]))
def test_names_are_found_as_a_dict_finds_them(known, wanted, prefix, kind):
    numbers = {text: number for number, text in enumerate(known)}
    found = Names(pa.array(known, kind)).find(pa.array(["skipped", *wanted], kind)[1:], prefix)
    assert found.tolist() == [numbers.get(prefix + text, -1) for text in wanted]


def test_a_null_is_not_found():
    assert Names(pa.array(["id=7", "id=007"])).find(pa.array([None, "007"]), "id=").tolist() == [-1, 1]
