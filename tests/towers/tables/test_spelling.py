import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers.errors import InputError


@pytest.fixture
def column(read):
    def column(cells, name="price", **options):
        return read(f"id;{name}\n" + "".join(f'{i};"{cell}"\n' for i, cell in enumerate(cells)), **options)[name]

    return column


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("12,5|3|1,234", "12.5|3|1.234"),
        ("1.234,5|2.000", "1234.5|2000"),
        ("1,234.5|2,000", "1234.5|2000"),
        ("1,234,567|2,000", "1234567|2000"),
        ("12,34,567.5|1", "1234567.5|1"),
        ("1\xa0234,5|1'234,5|1,5E+03", "1234.5|1234.5|1.5E+03"),
        ("$1.50|-$2|($3.00)", "1.50|-2|-3.00"),
        ("1,50 €|2 €", "1.50|2"),
        ("\u22125|(6)|7-|\uff18", "-5|-6|-7|8"),
        ("1,5|2,5|n/a|3,5|call us", "1.5|2.5|n/a|3.5|call us"),
    ],
)
def test_numbers_in_a_locales_spelling(column, cells, numbers):
    assert column(cells.split("|")) == numbers.split("|")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("price", "$1|€2|$3"),
        ("seen", "1,5|2,7,9|3"),
        ("seen", "101 202|3 4|5"),
        ("tags", "1,5|2,7"),
        ("history", "101,202|303"),
        ("ad_id", "1.234|1,5"),
        ("band", "18-24|25-34|65-"),
        ("release", "1.2.10|1.10|2.0.1"),
        ("host", "192.168.100.200|10.0.0.1|10.0.0.2"),
        ("delay", "45000|46000"),
    ],
)
def test_what_only_resembles_a_number_or_a_date_is_left_alone(column, name, cells):
    assert column(cells.split("|"), name) == cells.split("|")


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,234", "1234", "1.234"), ("1.234", "1.234", "1234")])
def test_an_ambiguous_number_needs_the_setting(column, cell, point, comma):
    with pytest.raises(InputError, match=rf"line 3, column price: '{cell}' .* read\.decimal"):
        column(["7", cell])
    assert (column([cell], decimal="."), column([cell], decimal=",")) == ([point], [comma])


@pytest.mark.parametrize(
    ("separator", "cell", "other", "number"),
    [
        (";", "1.250", "0,5", "1250"),
        (";", "1,250", "0,5", "1.250"),
        (",", "1,250", "0.5", "1250"),
        *((separator, "1.250", "0.5", "1.250") for separator in ",;\t"),
        *((separator, cell, "1,2", None) for separator in ",\t|" for cell in ("1.250", "1,250")),
        *((separator, "1,250", "0.5", None) for separator in ";\t|"),
    ],
)
def test_another_column_settles_a_decimal_mark_only_with_the_separator(read, separator, cell, other, number):
    content = f'bid{separator}slots\n"{cell}"{separator}"{other}"\n'
    if number:
        assert read(content)["bid"] == [number]
    else:
        with pytest.raises(InputError, match=rf"line 2, column bid: '{cell}' .* read\.decimal"):
            read(content)


def test_a_comma_separated_file_has_points_for_decimals(read):
    assert read('lat,stock\n48.137,"14,728"\n52.520,951\n') == {"lat": ["48.137", "52.520"], "stock": ["14728", "951"]}


@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=30), st.sampled_from([",.", ".,", "\xa0,", "'."]))
def test_amounts_come_back_from_any_locale(column, cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert list(map(float, column(cells))) == [amount / 100 for amount in cents]


def test_later_blocks_are_read_as_the_first(column, small_blocks):
    assert column(["0,5", *["1.234"] * 40]) == ["0.5", *["1234"] * 40]


@pytest.mark.parametrize(
    ("cells", "dates"),
    [
        ("01/02/2024|31/01/2024", "2024-02-01|2024-01-31"),
        ("1/2/24 9:30 PM|1/31/24 0:00", "2024-01-02T21:30:00|2024-01-31T00:00:00"),
        ("01.02.2024|02.02.2024", "2024-02-01|2024-02-02"),
        ("45322|45322.75", "2024-01-31|2024-01-31T18:00:00"),
        ("01/02/2024|03/04/2024", "01/02/2024|03/04/2024"),
    ],
)
def test_dates_become_iso_once_their_order_is_known(column, cells, dates):
    assert column(cells.split("|"), "ends_at") == dates.split("|")


def test_the_order_of_a_date_comes_from_the_setting_another_column_or_a_later_block(read, column, small_blocks):
    assert column(["01/02/2024"], "day", day_first=False) == ["2024-01-02"]
    assert read("from,to\n01/02/2024,31/12/2024\n")["from"] == ["2024-02-01"]
    assert column([*["01/02/2024"] * 30, "13/02/2024"], "day") == [*["2024-02-01"] * 30, "2024-02-13"]


def test_dates_in_both_orders_are_refused(column):
    with pytest.raises(InputError, match="line 4, column day: '01/31/2024' has its day and month in another order"):
        column(["31/01/2024", "30/01/2024", "01/31/2024"], "day")
