"""JSON Lines, and JSON files that hold an array of rows."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from towers.errors import InputError
from towers.tables.nesting import flat_record, stay_as_they_are
from towers.values import as_text

Records = tuple[str, Sequence[int], list[dict[str, Any]]]
"""A place such as `ads.jsonl, line`, its number for each object, and the objects."""

_NO_ROW = re.compile(r"\s*+(?:(?://|#|```).*)?")
_WRAPPER = re.compile(r'\s*\{\s*"(ads|users|events|rows|records|items|data)"\s*:\s*\[\s*[{\]]')
_FLAT_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_MOST_KEYS = 1_000


def looks_like_json(text: str) -> bool:
    return bool(re.match(r"""(?:\s*+(?://|#|```).*\n)*+\s*(?:\{\s*["'}]|\[\s*[{\]])""", text))


def json_records(blocks: Iterator[str], name: str, whole: Collection[str]) -> Iterator[Records]:
    """With dotted names for the keys of nested objects, but for those that stay `whole`."""
    first, line = next(blocks, ""), 1
    if re.match(r"\s*(\[|\{\s*\n)", first) or _WRAPPER.match(first):
        rows = _read_document(text := "".join([first, *blocks]), name)
        yield _checked((f"{name}, row", range(1, len(rows) + 1), rows), text, whole)
        return
    for block in chain([first], blocks):
        texts = block.split("\n")[:-1]
        lines = [i for i, text in enumerate(texts, line) if text[:1] == "{" or not _NO_ROW.fullmatch(text)]
        rows = _parse([texts[i - line].rstrip(", \t") for i in lines], name, lines)
        yield _checked((f"{name}, line", lines, rows), block, whole)
        line += len(texts)


def records_table(records: Sequence[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(records))
    if len(dotted := [name for name in names if "." in name]) > _MOST_KEYS:
        name = dotted[-1].rpartition(".")[0]
        raise InputError(f"the objects in {name} have too many keys to be columns: leave them out with --ignore {name}")
    return pa.table({name: json_array([record.get(name) for record in records]) for name in names})


def json_array(values: list[Any]) -> pa.Array:
    """Values as one flat Arrow type or lists of one, if that loses nothing; or else as text, with JSON for nests."""
    kind = _flat_type(values)
    if kind is None and all(value is None or isinstance(value, list) for value in values):
        element = _flat_type(list(chain.from_iterable(filter(None, values))))
        kind = None if element is None else pa.list_(element)
    if kind is not None:
        return pa.array(values, kind)
    return pa.array([_as_cell(value) for value in values], pa.string())


def _as_cell(value: Any) -> str | None:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return value if isinstance(value, str) else as_text(value)


def _flat_type(values: list[Any]) -> pa.DataType | None:
    kinds = set(map(type, values)) - {type(None)}
    if int in kinds:
        whole = [value for value in values if type(value) is int]
        if max(max(whole), -min(whole)) >= (2**53 if float in kinds else 2**63):
            return None
        if float in kinds:
            kinds.remove(int)
    return _FLAT_TYPES.get(next(iter(kinds), str)) if len(kinds) <= 1 else None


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
    values: list[Any] = []
    try:
        values.extend(map(from_json, texts))
    except ValueError as error:
        cause, line, column = re.findall(r"(.*) at line (\d+) column (\d+)", str(error))[0]
        line = lines[len(values)] + int(line) - 1
        raise InputError(f"{name}, line {line}, column {column}: is not JSON: {cause}") from None
    return values


def _checked(records: Records, text: str, whole: Collection[str]) -> Records:
    where, lines, rows = records
    for line, row in zip(lines, rows, strict=True):
        if type(row) is not dict:
            raise InputError(f'{where} {line}: {row!r:.40} is not an object such as {{"id": "a1"}}')
    is_flat = (text.count("{") == len(rows) or stay_as_they_are(rows, whole)) and not re.search(r"\[\s*\[", text)
    return records if is_flat else (where, lines, [flat_record(row, whole, {}) for row in rows])
