import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from towers.columns import conform
from towers.errors import InputError
from towers.schema import Schema
from towers.tables import ReadOptions, read_batches, read_records, read_table

PLAIN = "id,city,price\n007,Köln,1.5\n7,NA,\n9007199254740993,São Paulo,20\n"
COLUMNS = {"id": ["007", "7", "9007199254740993"], "city": ["Köln", "NA", "São Paulo"], "price": ["1.5", None, "20"]}
HEADER, BODY = PLAIN.split("\n", 1)
SAVED = {
    "plain": PLAIN,
    **{f"separator {mark!r}": PLAIN.replace(",", mark) for mark in (";", "\t", "|", "\x01", ", ", "::")},
    **{f"line end {end!r}": PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", "\n  \n", ",\n")},
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16")},
    "utf-16-be": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "empty cells beyond the header": HEADER + "\n" + BODY.replace("1.5\n", '1.5,,""\n').replace("20\n", "20,\n"),
    "no last line end": PLAIN.rstrip(),
    "sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "title": "Ads of March, by city\n\n" + PLAIN,
    "padded title": "Report,,\n,,\n" + PLAIN + ",,\n,,\n",
    "comments": "# Exported: 2024-01-31\n# By: a, b, c\n" + PLAIN,
    "group names": "Details,,Values\n" + PLAIN,
    "units": f"{HEADER}\n,,$\n{BODY}",
    "totals": PLAIN + "Total,,21.5\n",
    "header again": PLAIN.replace("7,NA", f"\ufeff{HEADER}\n7,NA"),
    "spaces in the header": " id ,city\xa0, price\n" + BODY,
    "quotes after spaces": PLAIN.replace(",NA", ',  "NA"'),
    "separate accents": PLAIN.replace("ö", "o\u0308"),
    "fence": f"```csv\n{PLAIN}```\n",
    "row count": PLAIN + "(3 rows)\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_one_table_however_it_was_saved(read, content):
    assert read(content) == COLUMNS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "city"),
    [("cp1252", "Köln"), ("cp1250", "Plzeň"), ("cp1251", "Москва"), ("cp932", "東京"), ("mac_roman", "Málaga")],
)
def test_a_code_page_is_never_guessed(read, small_blocks, encoding, city, end):
    content = ("id,city\n" + "1,Bonn\n" * 50 + f"2,{city}\n").replace("\n", end).encode(encoding)
    with pytest.raises(InputError, match=r"t\.csv, line 52: .* set read\.encoding"):
        read(content)
    assert read(content, encoding=encoding)["city"] == ["Bonn"] * 50 + [city]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_utf16_with_no_mark_needs_the_setting(read, encoding):
    content = PLAIN.encode("utf-16-le" if encoding == "utf-16" else encoding)
    with pytest.raises(InputError, match=r"set read\.encoding"):
        read(content)
    assert read(content, encoding=encoding) == COLUMNS


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_the_encoding_setting_garbles_no_utf8_file(read, encoding):
    assert read(PLAIN.encode("utf-8-sig"), encoding=encoding) == COLUMNS
    with pytest.raises(InputError, match=r"set read\.encoding, or for one source read\.ads\.encoding"):
        read(PLAIN, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv: is empty"),
        ("\n \n", "t.csv: is empty"),
        (PLAIN + "\n8,Bonn\n", "t.csv, line 6: the table has 3 columns and this line 2"),
        (PLAIN + "8,Bonn,1,5\n", "t.csv, line 5: the table has 3 columns and this line 4"),
        ("id,city\n1,Bonn,x\n2,Ulm,y\n3,Hof,z\n", "t.csv, line 2: the table has 2 columns and this line 3"),
        ('id,size\n1,"small\n2,big\n', "t.csv, line 2: a quote opens"),
        ('id,size\n1,"small\n2,big\n3,"huge"\n', "t.csv, line 2: a quote opens"),
        ('id,"size\n1,small\n2,big\n', "t.csv, line 1: a quote opens"),
        ('id,"size\n', "t.csv, line 1: a quote opens"),
        ("id,city,id\n1,a,2\n", "columns 1 and 3 are both named 'id'"),
        ("1,Bonn,2\n2,Ulm,3\n", "no header.*read.column_names"),
        ("1::Lamp::Home|Light\n2::Desk::Home|Wood\n", "no header.*'1::Lamp::Home.Light'.* 3 columns"),
        ('id,note\n1,"two\nlines"\n2\n', "t.csv, line 4: the table has 2 columns and this line 1"),
        (PLAIN.encode() + b"8,K\xf6ln,1\n", "t.csv, line 5: byte 0xf6 is not UTF-8"),
        (PLAIN.encode("utf-16")[:-1], "t.csv, line 4: byte 0x0a is not UTF-16"),
        ("<!DOCTYPE html>\n<p>Sign in</p>\n", "is not a table"),
        (bytes(range(256)) * 4, "is not a table"),
        (b"ARROW1\0\0", "is not a table"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_broken_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "columns"),
    [
        ("1,a\n2,b\n", {"column_names": "n, s"}, {"n": ["1", "2"], "s": ["a", "b"]}),
        ("x,y\n1,a\n", {"column_names": ["n", "s"]}, {"n": ["1"], "s": ["a"]}),
        ("a\nb\n", {"header": False}, {"column_1": ["a", "b"]}),
        ("2023,2024\n1,2\n", {"header": True}, {"2023": ["1"], "2024": ["2"]}),
        ("a,b\nc,d\n1,2\n", {"skip_rows": 1}, {"c": ["1"], "d": ["2"]}),
        ('a\tb\n"x\t1\n', {"quotes": False, "separator": "tab"}, {"a": ['"x'], "b": ["1"]}),
        ("a b\n1 2\n", {"name": "t.txt"}, {"a": ["1"], "b": ["2"]}),
        (",a\n0,x\n1,y\n", {}, {"column_1": ["0", "1"], "a": ["x", "y"]}),
        ("id,0,1\n7,0.5,2\n", {}, {"id": ["7"], "0": ["0.5"], "1": ["2"]}),
        ("id,tags\n1,a|b|c\n2,c|d|e\n", {}, {"id": ["1", "2"], "tags": ["a|b|c", "c|d|e"]}),
        ("name,size\nTotal,3\nEsso,4\n", {}, {"name": ["Total", "Esso"], "size": ["3", "4"]}),
        ('id,size\n1,12" pan\n2,9" pan\n', {}, {"id": ["1", "2"], "size": ['12" pan', '9" pan']}),
        ('id,rule\n1,"{\\"a\\":1,\\"b\\":\\"\\"}"\n', {}, {"id": ["1"], "rule": ['{"a":1,"b":""}']}),
        ('id,path\n1,"C:\\"\n2,"D:\\"\n', {}, {"id": ["1", "2"], "path": ["C:\\", "D:\\"]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        ("  a    b\n  1   22\n333    4 \n", {"name": "t.txt"}, {"a": ["1", "333"], "b": ["22", "4"]}),
        ('1::"a::b"::c, d\n', {"column_names": '["n","s","t"]'}, {"n": ["1"], "s": ["a::b"], "t": ["c, d"]}),
        ("id,ip\n1,::1\n2,fe80::2\n", {}, {"id": ["1", "2"], "ip": ["::1", "fe80::2"]}),
        ("a¦b\n1¦2\n", {"separator": "¦"}, {"a": ["1"], "b": ["2"]}),
        ('a, b\n1, "x, ""y"""\n2, ""\n', {}, {"a": ["1", "2"], "b": ['x, "y"', None]}),
        ("id:token\tseen:token_seq\n07\t101 202\n8\t\n", {}, {"id": ["07", "8"], "seen": [["101", "202"], None]}),
        ("id:token\tat:float_seq\n7\t0.5 2\n", {}, {"id": ["7"], "at": [["0.5", "2"]]}),
        ("id:int,k:token_seq\n7,a b\n", {"as_written": "k:token_seq"}, {"id": ["7"], "k:token_seq": ["a b"]}),
        ("id,created:date\n7,x\n", {}, {"id": ["7"], "created:date": ["x"]}),
    ],
)
def test_layouts(read, content, options, columns):
    assert read(content, **options) == columns


@pytest.mark.parametrize(
    "options", [{"separator": "\n"}, {"encoding": "klingon"}, {"decimal": ";"}, {"skip_rows": -1}, {"format": "xml"}]
)
def test_a_wrong_setting_is_named(options):
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(dict[str, ReadOptions]).validate_python({"read": options})
    assert f"read.{next(iter(options))}" in str(caught.value)


def test_criteo_needs_no_header(read):
    sparse, full = ["0", *[""] * 13, *["68fd1e64"] * 20, *[""] * 6], ["1", *["-1"] * 13, *["00000123"] * 26]
    columns = read("".join("\t".join(row) + "\n" for row in (sparse, full, full, full)), "day_0")
    assert (columns["label"], columns["I13"], columns["C26"][:2]) == (
        list("0111"),
        [None, *["-1"] * 3],
        [None, "00000123"],
    )


def test_keep_text_rewrites_no_cell_and_gives_the_same_rows(save):
    table = read_table(save("id;price;day\n a ;1,5;31/01/2024\n ; ; \nTotal;1,5;\n"), keep_text=True)
    assert table.to_pylist() == [{"id": " a ", "price": "1,5", "day": "31/01/2024"}]


def test_records_tell_what_was_left_out(save):
    path, notes = save(SAVED["totals"]), []
    assert len(list(read_records(path, note=notes.append))) == 3
    assert notes == [f"{path}, line 5: skipped a row of totals"]


def test_places_count_titles_blank_lines_and_line_breaks_in_cells(save):
    path = save('Title\n\nid,note,click\n1,"two\nlines",1\n\n2,x,maybe\n')
    assert [place for place, _ in read_records(path)] == [f"{path}, line 4", f"{path}, line 7"]
    with pytest.raises(InputError, match=r"t\.csv, line 7, column click: 'maybe'"):
        conform(list(read_batches(path, rows=1))[1], Schema(label="click"), source="events", warn=print)


@given(
    rows=st.lists(st.lists(st.text('ab1 ,;"\n\té\u2028', max_size=8), min_size=2, max_size=2), max_size=30),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.integers(1, 12),
)
def test_what_csv_writes_comes_back_across_blocks_and_batches(save, small_blocks, rows, separator, quoting, size):
    rows = [[str(i), *row] for i, row in enumerate(rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["id", "a", "b"], *rows])
    batches = list(read_batches(save(text.getvalue()), rows=size, keep_text=True))
    assert [[cell or "" for cell in row.values()] for batch in batches for row in batch.to_pylist()] == rows
    assert [len(batch) for batch in batches] == [min(size, len(rows) - i) for i in range(0, len(rows) or 1, size)]


def test_batches_come_before_the_file_is_read_to_its_end(save, small_blocks):
    batches = read_batches(save("id,n\n" + "1,2\n" * 100 + "broken\n"), rows=10)
    assert len(next(batches)) == 10
    with pytest.raises(InputError, match="line 102"):
        list(batches)
