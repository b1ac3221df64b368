import json
import tracemalloc
import zipfile
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers.columns import id_column
from towers.errors import InputError
from towers.tables import ReadOptions, read_batches, read_records, read_table
from towers.tables.places import place_of

ADS = [
    {"id": 7, "bid": 1, "fields": {"tags": ["x"]}, "ends_at": None},
    {"id": "007", "bid": 0.5, "vector": [1, 0.5]},
    {"id": 2**64 + 1, "fields": {"tags": "y"}},
]
LINES = "".join(json.dumps(ad) + "\n" for ad in ADS)


def records(source, **options):
    return [record for _, record in read_records(source, ReadOptions(**options))]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff// ads\r\n" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ADS),
        json.dumps(ADS, indent=2),
        json.dumps({"ads": ADS}, indent=2),
        "".join(json.dumps(ad, indent=1) + "\n" for ad in ADS),
    ],
    ids=["lines", "windows", "array", "indented", "wrapped", "indented lines"],
)
def test_json_rows_lose_nothing(save, content):
    path = save(content, "export")
    assert records(path) == ADS
    assert read_table(path).to_pydict() == {
        "id": ["7", "007", "18446744073709551617"],
        "bid": [1.0, 0.5, None],
        "fields": ['{"tags": ["x"]}', None, '{"tags": "y"}'],
        "ends_at": [None] * 3,
        "vector": [None, [1.0, 0.5], None],
    }


@given(
    st.lists(
        st.integers(-(2**70), 2**70) | st.sampled_from([2**53 + 1, 2**63, -(2**63) - 1, "007", 0.5, None]), min_size=1
    )
)
def test_json_ids_survive_whatever_their_neighbours(save, small_blocks, ids):
    path = save("".join(json.dumps({"id": value}) + "\n" for value in ids), "t.jsonl")
    assert id_column(read_table(path)["id"]).to_pylist() == [None if value is None else str(value) for value in ids]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "t.jsonl: is empty"),
        (LINES + '{"id": 1,}\n', "line 4, column 10: is not JSON"),
        (LINES + '{"id": 1} {"id": 2}\n', "line 4, column 11: is not JSON: trailing"),
        (LINES + "[1]\n", r"line 4: \[1\] is not an object"),
        (LINES + '{"id": "\\ud800"}\n', "line 4, column 15: is not JSON"),
        (LINES + "[" * 100_000, "line 4, .*recursion limit"),
        ('[{"id": 1},\n{"id": 2}', "is not JSON: EOF"),
        ('{"ads": [{"id": 1}], "next": "page2"}', "has more than its array of rows"),
        ('[{"id": 1}, 2]', "row 2: 2 is not an object"),
    ],
    ids=lambda value: value[-20:],
)
def test_broken_json_names_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, "t.jsonl")


NESTED = [
    {"user": {"id": "u1", "geo": {"country": "NA"}}, "paths": [["a", "b"], ["c"]], "Targeting": {"field": "x"}},
    {"user": None, "paths": None, "Targeting": None},
]


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet"])
def test_nested_objects_give_dotted_names(save, form):
    path = save(json.dumps(NESTED) if form == "json" else "\n".join(map(json.dumps, NESTED)), f"t.{form}")
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(NESTED), path)
    flat = {"user.id": "u1", "user.geo.country": "NA", "paths": ["a", "b", "c"], "Targeting": {"field": "x"}}
    assert records(path)[0] == flat
    assert read_table(path).column_names == list(flat)
    assert read_table(path)["user.id"].to_pylist() == ["u1", None]
    assert records(path, as_written=["user.geo"])[0]["user.geo"] == {"country": "NA"}


def test_an_object_that_is_a_map_names_the_flag_that_leaves_it_out(read):
    content = "".join(json.dumps({"id": i, "scores": {f"a{i}": 1}}) + "\n" for i in range(1_100))
    with pytest.raises(InputError, match="--ignore scores"):
        read(content)
    assert list(read(content, as_written=["scores"])) == ["id", "scores"]


def test_json_columns_do_not_depend_on_where_their_types_change(save):
    early = {"n": 1, "id": 2**53 + 1, "tags": [], "late": None}
    late = {"n": 0.5, "id": 0.5, "tags": ["a"], "late": True, "new": [1]}
    path = save("// log\n" + (json.dumps(early) + "\n\n") * 1_000 + json.dumps(late) + "\n", "t.jsonl")
    table = read_table(path)
    assert table.take([0, 1_000]).to_pylist() == [early | {"id": str(2**53 + 1), "new": None}, late | {"id": "0.5"}]
    assert place_of(table, 1_000, "t") == f"{path}, line 2002"


def test_the_setting_settles_a_date_in_json(save):
    path = save('{"id": "01/02/2024", "ends_at": "01/02/2024"}\n')
    assert records(path, day_first=True) == [{"id": "01/02/2024", "ends_at": "2024-02-01"}]


def test_parquet_keeps_its_types_and_gives_plain_records(tmp_path):
    table = pa.table(
        {
            "id": pa.array([2**63, 1], pa.uint64()),
            "bid": pa.array([0.1, None], pa.float32()),
            "price": [Decimal("12.50"), None],
            "ends_at": [date(2024, 1, 31), None],
            "brand": pa.array(["b", None]).dictionary_encode(),
            "targeting": [{"field": "age", "gte": 18}, {"field": "city", "in": ["Ulm"]}],
            "features": pa.array([[("f", 1)], None], pa.map_(pa.string(), pa.int8())),
            "history": [[{"ad": "a", "time": datetime(2024, 1, 31, 9)}], []],
        }
    )
    pq.write_table(table, tmp_path / "t")
    assert read_table(tmp_path / "t").equals(table)
    assert records(tmp_path / "t")[0] == {
        "id": 2**63,
        "bid": 0.1,
        "price": 12.5,
        "ends_at": "2024-01-31",
        "brand": "b",
        "targeting": {"field": "age", "gte": 18},
        "features": {"f": 1},
        "history": [{"ad": "a", "time": "2024-01-31T09:00:00Z"}],
    }
    assert [len(batch) for batch in read_batches(tmp_path / "t", rows=1)] == [1, 1]


def test_one_large_row_group_is_not_held_whole(tmp_path):
    values = np.random.default_rng(0).integers(2**62, size=3_000_000)
    pq.write_table(pa.table({"id": values}), tmp_path / "t", row_group_size=len(values), use_dictionary=False)
    tracemalloc.start()  # the file's bytes come through Python
    try:
        assert sum(map(len, read_batches(tmp_path / "t", rows=50_000))) == len(values)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()


def test_cut_parquet_is_refused(tmp_path, read):
    pq.write_table(pa.table({"id": range(100)}), tmp_path / "whole")
    with pytest.raises(InputError, match=r"t\.parquet: is damaged or cut short"):
        read((tmp_path / "whole").read_bytes()[:-20], "t.parquet")


@pytest.fixture
def workbook(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")

    def workbook(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
            sheet["B4"].number_format = "000"
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return workbook


def test_a_sheet_reads_as_it_shows(workbook):
    ads = [
        ["Ads of March"],
        [],
        [None, "id", "bid", "price", "ends_at", "new"],
        [None, 7, 1.234, "1,5", date(2024, 1, 31), True],
        [None, 123456789012, "#N/A", "2,5", datetime(2024, 1, 31), None],
    ]
    path = workbook(Notes=[["Made by", "us"], ["For", "you"]], Ads=ads)
    assert read_table(path).to_pydict() == {
        "id": ["007", "123456789012"],
        "bid": ["1.234", "#N/A"],
        "price": ["1.5", "2.5"],
        "ends_at": ["2024-01-31", "2024-01-31T00:00:00"],
        "new": ["true", None],
    }
    assert next(read_records(path))[0] == f"{path}, sheet Ads, row 4"


def test_several_tables_in_a_workbook_need_a_choice(workbook):
    path = workbook(Ads=[["id", "bid"], ["a", 1]], Users=[["id", "age"], ["u", 30]])
    with pytest.raises(InputError, match=r"sheets Ads, Users: set read\.sheet"):
        read_table(path)
    with pytest.raises(InputError, match="has no sheet 'Events'"):
        records(path, sheet="Events")
    assert (
        records(path, sheet="users")
        == records(path, sheet="3")
        == records(f"{path}#Users")
        == [{"id": "u", "age": "30"}]
    )


def test_a_chart_and_a_missing_part_are_named_for_what_they_are(workbook, tmp_path):
    openpyxl, path = pytest.importorskip("openpyxl"), workbook(Ads=[["id", "bid"], ["a", 1]])
    book = openpyxl.load_workbook(path)
    book.create_chartsheet("Plot").add_chart(openpyxl.chart.BarChart())
    book.save(path)
    with pytest.raises(InputError, match=r"no sheet 'Plot' of cells: set read\.sheet to one of .*Ads"):
        records(path, sheet="Plot")
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut:
        for name in set(whole.namelist()) - {"xl/_rels/workbook.xml.rels"}:
            cut.writestr(name, whole.read(name))
    with pytest.raises(InputError, match=r"cut\.xlsx: is damaged"):
        records(tmp_path / "cut.xlsx")


def test_an_opendocument_sheet(tmp_path):
    pytest.importorskip("python_calamine")
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = [cell("id") + cell("age"), cell("007") + '<table:table-cell office:value-type="float" office:value="30"/>']
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<document><table:table table:name="Users">{body}</table:table></document>')
    assert records(tmp_path / "t.ods") == [{"id": "007", "age": "30"}]


def test_a_damaged_workbook_is_refused(read):
    pytest.importorskip("python_calamine")
    with pytest.raises(InputError, match=r"t\.xls: is damaged"):
        read(b"\xd0\xcf\x11\xe0" + bytes(100), "t.xls")
