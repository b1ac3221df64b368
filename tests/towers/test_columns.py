from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from towers.columns import (
    CellError,
    conform,
    id_column,
    label_column,
    list_column,
    number_column,
    text_column,
    time_column,
)
from towers.errors import InputError
from towers.schema import Field, Schema
from towers.tables.arrays import whole
from towers.times import as_time
from towers.values import as_list, as_number, as_text, decode_list

AWKWARD = [
    "",
    " ",
    "007",
    "7",
    "7.0",
    "7.00",
    "-0.0",
    "1.10",
    "100",
    "1.500",
    "True",
    "FALSE",
    "NA",
    "nan",
    "inf",
    "+1",
]
AWKWARD += [
    "1e999",
    "1e-999",
    ".5",
    "5.",
    "0x10",
    "1_0",
    "1\n",
    "٣",
    "a| b||7.0",
    "\x1fa\xa0|",
    '["a", 7.0, null]',
    "[x]",
]
TEXT = st.sampled_from(AWKWARD) | st.text("01.-e|[] a", max_size=6)
CELLS = [
    *((kind, TEXT) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    (pa.dictionary(pa.int8(), pa.string()), TEXT),
    (pa.int8(), st.integers(-128, 127)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.bool_(), st.booleans()),
    (pa.null(), st.none()),
    (pa.list_(pa.string()), st.lists(TEXT | st.none(), max_size=3)),
    (pa.large_list(pa.float64()), st.lists(st.floats(), max_size=3)),
    (pa.list_(pa.int64(), 2), st.lists(st.integers(0, 9), min_size=2, max_size=2)),
    (pa.struct({"a": pa.int8()}), st.just({"a": 1})),
]


def sliced_chunks(cells, kind):
    array = pa.array([None, *cells], kind)[1:]
    return pa.chunked_array([array[:2], array[2:]])


@pytest.mark.parametrize(("kind", "cell"), CELLS, ids=[str(kind) for kind, _ in CELLS])
@settings(max_examples=25)
@given(data=st.data())
def test_columns_agree_with_values(kind, cell, data):
    check_agreement(sliced_chunks(data.draw(st.lists(cell | st.none(), max_size=8)), kind))


@pytest.mark.parametrize("cell", AWKWARD)
def test_an_awkward_cell_agrees_on_its_own(cell):
    check_agreement(pa.array([cell]))


def check_agreement(column):
    cells = column.to_pylist()
    assert text_column(column).to_pylist() == [as_text(cell) for cell in cells]
    assert text_column(pa.chunked_array([whole(column)] * 65)).to_pylist() == [as_text(cell) for cell in cells] * 65
    assert id_column(column).to_pylist() == [cell or None if isinstance(cell, str) else as_text(cell) for cell in cells]
    np.testing.assert_array_equal(number_column(column), np.array([as_number(cell) for cell in cells], float))
    for separator in (None, "|"):
        lists = list_column(column, separator)
        assert lists.type == pa.list_(pa.string())
        assert lists.to_pylist() == [[as_text(e) for e in as_list(decode_list(cell), separator)] for cell in cells]


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (pa.array([Decimal("12.50"), None]), "12.5"),
        (pa.array([Decimal(10**30 + 1), None]), str(10**30 + 1)),
        (pa.array([date(2024, 1, 31), None]), "2024-01-31"),
        (pa.array([datetime(2024, 1, 31, 9, 30, tzinfo=UTC), None], pa.timestamp("ms", "CET")), "2024-01-31T09:30:00Z"),
        (pa.array([b"abc", None]), "abc"),
        (pa.array([b"\xff\x00", None]), "ff00"),
        (pa.array([UUID(int=1).bytes, None], pa.uuid()), str(UUID(int=1))),
    ],
)
def test_types_that_json_lacks_read_as_it_would_spell_them(array, text):
    assert text_column(array).to_pylist() == id_column(array).to_pylist() == [text, None]


MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2090, 1, 1))
TIMES = [
    (pa.timestamp("us"), MOMENTS),
    (pa.timestamp("us", "UTC"), MOMENTS),
    (pa.date32(), MOMENTS.map(datetime.date)),
    (pa.int64(), st.integers(-(10**18), 10**18)),
    (pa.int64(), MOMENTS.map(lambda moment: int(f"{moment:%Y%m%d}"))),
    (pa.float64(), st.floats(0, 1e13) | st.just(float("nan"))),
    (pa.string(), st.integers(0, 10**13).map(str)),
    *((pa.string(), MOMENTS.map(form.format)) for form in ("{}", "{:%FT%T}+05:30", "{:%F}", "{:%d.%m.%Y %H:%M}")),
]


@pytest.mark.parametrize(("kind", "cell"), TIMES, ids=[str(kind) for kind, _ in TIMES])
@settings(max_examples=15)
@given(data=st.data(), end_of_day=st.booleans())
def test_time_column_agrees_with_as_time(kind, cell, data, end_of_day):
    column = sliced_chunks(data.draw(st.lists(cell | st.none(), max_size=6)), kind)
    expected = np.array([as_time(cell, end_of_day=end_of_day) for cell in column.to_pylist()], float)
    np.testing.assert_allclose(time_column(column, end_of_day=end_of_day), expected, rtol=0, atol=1e-6)


def test_labels_in_their_usual_spellings():
    labels = label_column(pa.array(["1", "0", "TRUE", "false", "Yes", "n", "1.0", "0.0", "WAHR", " F"]))
    assert labels.dtype == np.float32
    assert labels.tolist() == [1, 0] * 5
    assert label_column(pa.array([True, False])).tolist() == label_column(pa.array([1.0, 0.0])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("cells", "named"), [(["1", "maybe"], "'maybe'"), ([0, 2], "2"), (["1", None], "an empty cell")]
)
def test_any_other_label_is_refused(cells, named):
    with pytest.raises(CellError, match=f"^{named} is not a label") as caught:
        label_column(pa.array(cells))
    assert caught.value.row == 1


SCHEMA = Schema(
    label="click",
    time="time",
    fields=(
        Field("price", "numeric", "ad"),
        Field("size", "categorical", "context"),
        Field("tags", "multi", "ad", "|"),
        Field("trace", "categorical", "ignore"),
        Field("absent", "numeric", "user"),
    ),
)


def test_conform_gives_the_schemas_names_and_types():
    table = pa.table(
        {
            "User ID": ["007", "7.0"],
            "ad-id": [9007199254740993, None],
            "CLICK": ["yes", "no"],
            "time": ["1970-01-02", None],
            "Price": ["1.5", "call us"],
            "size": [3.0, None],
            "tags": ["a|b", None],
            "trace": ["x", "y"],
            "other": [1, 2],
        }
    )
    warnings = []
    result = conform(table, SCHEMA, source="events", warn=warnings.append)
    assert result.to_pydict() == {
        "user_id": ["007", "7.0"],
        "ad_id": ["9007199254740993", None],
        "click": [1.0, 0.0],
        "time": [86400.0, None],
        "price": [1.5, None],
        "size": ["3", None],
        "tags": [["a", "b"], []],
        "other": [1, 2],
    }
    assert result["click"].type == pa.float32()
    assert warnings == ["events, row 2, column price: 'call us' in a column of numbers; 1 of 2 cells read as missing"]
    assert conform(result, SCHEMA, source="events", warn=warnings.append).equals(result)


def test_conform_names_the_cell_that_it_cannot_read():
    with pytest.raises(InputError, match=r"events, row 2, column Time: 'soon' is not a time"):
        conform(pa.table({"Time": ["2024-01-01", "soon"]}), SCHEMA, source="events", warn=print)
