"""JSON Lines, and JSON files that hold an array of rows."""

import json
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, islice, repeat
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from towers.errors import InputError
from towers.tables.nesting import flat_record
from towers.values import as_text

Records = tuple[str, Sequence[int], list[dict[str, Any]]]
"""A place such as `ads.jsonl, line`, its number for each object, and the objects."""

_NO_ROW = re.compile(r"\s*+(?:(?://|#|```).*)?")
_WRAPPER = re.compile(r'\s*\{\s*"(ads|users|events|rows|records|items|data)"\s*:\s*\[\s*[{\]]')
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)  # spaced as the stored values of objects are
_MOST_KEYS = 1_000
_PIECE_LINES = 1000  # at 30,000, nested rows took half as long again: the garbage collector walks all that are alive


def looks_like_json(name: str, text: str) -> bool:
    is_named = re.search(r"(?i)\.(nd)?jsonl?(\.\w+)?$", name)
    return bool(is_named or re.match(r"""(?:\s*+(?://|#|```).*\n)*+\s*(?:\{\s*["'}]|\[\s*[{\]])""", text))


def json_records(blocks: Iterator[str], name: str, whole: Collection[str]) -> Iterator[Records]:
    """With dotted names for the keys of nested objects, but for those that stay `whole`."""
    first = next(blocks, "")
    if re.match(r"\s*(\[|\{\s*\n)", first) or _WRAPPER.match(first):
        rows = _read_document(text := "".join([first, *blocks]), name)
        yield _objects((f"{name}, row", range(1, len(rows) + 1), rows), text, whole)
        return
    remaining, start = chain.from_iterable(block.split("\n")[:-1] for block in chain([first], blocks)), 1
    while piece := list(islice(remaining, _PIECE_LINES)):
        lines = [i for i, text in enumerate(piece, start) if text[:1] == "{" or not _NO_ROW.fullmatch(text)]
        if rows := _parse([piece[i - start].rstrip(", \t") for i in lines], name, lines):
            yield _objects((f"{name}, line", lines, rows), "".join(piece), whole)
        start += len(piece)


def records_table(records: Sequence[dict[str, Any]], earlier_names: Sequence[str] = ()) -> pa.Table:
    names: dict[str, Any] = reduce(operator.ior, records, {})  # a merge of dicts reuses the keys' hashes
    if len(dotted := [name for name in dict.fromkeys(earlier_names) | names if "." in name]) > _MOST_KEYS:
        name = dotted[-1].rpartition(".")[0]
        raise InputError(f"the objects in {name} have too many keys to be columns: leave them out with --ignore {name}")
    return pa.table({name: json_array(list(map(dict.get, records, repeat(name)))) for name in names})


def json_array(values: list[Any]) -> pa.Array:
    """Values as one flat Arrow type or lists of one, if that loses nothing; or else as text, with JSON for nests."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        kinds = set(map(type, chain.from_iterable(filter(None, values)))) - {type(None)}
    if kinds <= {int, float} or kinds in ({str}, {bool}):
        with suppress(OverflowError, pa.ArrowInvalid):  # a whole number that Arrow's type would round
            return pa.array(values)
    return pa.array([_as_cell(value) for value in values], pa.string())


def _as_cell(value: Any) -> str | None:
    if isinstance(value, dict | list):
        return _ENCODER.encode(value)
    return value if isinstance(value, str) else as_text(value)


def _read_document(text: str, name: str) -> list[Any]:
    """An array of objects, perhaps under one key such as `ads`; or objects that each span several lines."""
    wrapper = _WRAPPER.match(text)
    if not wrapper and text.lstrip().startswith("{"):
        text = "[" + re.sub(r"(?m)^\}(?=\s*\{)", "},", text) + "]"
    [document] = _parse([text], name, [1])
    if wrapper and len(document) > 1:  # such as the link to a next page
        raise InputError(f"{name}: has more than its array of rows, {wrapper[1]!r}: give that array alone")
    return document[wrapper[1]] if wrapper else document


def _parse(texts: list[str], name: str, lines: list[int]) -> list[Any]:
    """Not with orjson, which rounds a whole number beyond 64 bits, as some ids are."""
    values: list[Any] = []
    try:
        for text in texts:
            values.append(from_json(text, cache_strings="keys"))
    except ValueError as error:
        cause, line, column = re.findall(r"(.*) at line (\d+) column (\d+)", str(error))[0]
        line = lines[len(values)] + int(line) - 1
        raise InputError(f"{name}, line {line}, column {column}: is not JSON: {cause}") from None
    return values


def _objects(records: Records, text: str, whole: Collection[str]) -> Records:
    where, lines, rows = records
    is_flat = text.count("{") == len(rows) and not ("[" in text and re.search(r"\[\s*\[", text))
    for i, row in enumerate(rows):
        if type(row) is not dict:
            raise InputError(f'{where} {lines[i]}: {row!r:.40} is not an object such as {{"id": "a1"}}')
        if not is_flat:
            rows[i] = flat_record(row, whole, {})
    return records
