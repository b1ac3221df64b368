import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from index import names
from index.names import Names

TEXTS = st.text("a7é0\0", max_size=4)


@given(st.lists(TEXTS, unique=True), st.lists(TEXTS), st.sampled_from([-1, 4096]))
def test_find_equals_a_dict(known, wanted, small):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(names, "_SMALL", small)
        table = Names(pa.array(["cut off", *known]).slice(1))
    expected = [known.index(text) if text in known else -1 for text in wanted]
    assert table.find(wanted).tolist() == expected
    assert table.find(pa.chunked_array([wanted[:1], wanted[1:]], pa.string())).tolist() == expected
