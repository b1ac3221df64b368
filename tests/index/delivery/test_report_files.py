"""A report's file, as spreadsheets split it."""

import csv
import io

import pytest

from index.delivery.reports import as_csv


@pytest.mark.parametrize("separator", list(",;\t"))
def test_no_cell_is_a_formula_at_any_separator(separator):
    starts = ("", "x;", "x\t", "x\n", "x\r", "x; ", 'x;"', "\t", "x;;")
    ads = [f"{start}{sign}1+1{separator}" for start in starts for sign in "=+-@\uff1d"]
    for ad in ads:
        text = as_csv(["day", "ad"], [{"day": "2026-12-31", "ad": ad, "clicks": 1}])
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))], ad


def test_other_texts_are_written_as_they_are():
    ads = ["a-1", "a;b=c", "me@example", 'a,"b"']
    assert [row[0] for row in csv.reader(io.StringIO(as_csv(["ad"], [{"ad": ad} for ad in ads])))] == ["ad", *ads]
