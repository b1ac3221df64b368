import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from index.names import Names


@given(
    st.sampled_from(["a7é0", "a\0"]).flatmap(
        lambda letters: st.lists(st.lists(st.text(letters, max_size=3)), min_size=2, max_size=2)
    )
)
def test_names_behave_as_a_list_does(lists):
    known, wanted = list(dict.fromkeys(lists[0])), lists[1]
    table = Names(pa.array(["cut off", *known]).slice(1))
    expected = [known.index(text) if text in known else -1 for text in wanted]
    assert table.find(wanted).tolist() == expected
    assert table.find(pa.chunked_array([wanted[:1], wanted[1:]], pa.string())).tolist() == expected
    assert table.take(np.array([place for place in expected if place >= 0])) == [
        text for text in wanted if text in known
    ]
