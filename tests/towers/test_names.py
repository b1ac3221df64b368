import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from towers.names import Names, Wanted, fingerprints
from towers.packed import join_texts, pack_texts, unpack_texts

LISTS = st.sampled_from(["a7=éÿ", "a\0"]).flatmap(
    lambda letters: st.tuples(*[st.lists(st.text(letters, max_size=3))] * 2)
)


@given(LISTS)
def test_names_behave_as_a_list_does(lists):
    known, wanted = list(dict.fromkeys(lists[0])), lists[1]
    names = Names(pa.array(["cut off", *known]).slice(1))

    def places(texts):
        return [known.index(text) if text in known else -1 for text in texts]

    assert names.find(wanted).tolist() == places(wanted)
    assert names.find(pa.chunked_array([wanted[:1], wanted[1:]], pa.string())).tolist() == places(wanted)
    groups = [wanted, [], wanted]
    for packed in (join_texts(groups), Wanted.of(join_texts(groups))):
        assert names.find_packed(packed).tolist() == places(wanted * 2)
    assert unpack_texts(pack_texts(wanted)) == wanted
    assert names.take(np.arange(len(known))[::-1]) == known[::-1]


def test_a_null_is_not_found():
    names = Names(pa.array(["", "007"]))
    assert names.find(pa.array([None, "007", ""])).tolist() == [-1, 1, 0]


def test_fingerprints_are_fnv_1a():
    """The values are the algorithm's published ones."""
    found = fingerprints(pa.array(["cut off", "a", "foobar", None]).slice(1))
    assert found.tolist() == [0xAF63DC4C8601EC8C, 0x85944171F73967E8, 0xCBF29CE484222325]
