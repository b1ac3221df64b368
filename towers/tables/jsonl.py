"""JSON Lines, and JSON files that hold an array of rows."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import orjson
import pyarrow as pa

from towers.errors import InputError
from towers.values import as_text

Records = tuple[list[int], list[dict[str, Any]]]
"""Line numbers, and the object that starts on each."""

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789.", b"0000000001")
_BETWEEN = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:ads|users|events|rows|records|items|data)"\s*:\s*(?=\[\s*[{\]])')
_FLAT_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'(?:\s*+(?://|#|```).*\n)*+\s*(?:\{\s*["\'}]|\[\s*[{\]])', text))


def json_records(blocks: Iterator[str], name: str) -> Iterator[Records]:
    first, line = next(blocks, ""), 1
    if re.match(r"\s*(\[|\{\s*\n)", first) or _WRAPPER.match(first):
        yield _read_document("".join([first, *blocks]), name)
        return
    for block in chain([first], blocks):
        # orjson rounds a whole number beyond 64 bits to a float, so a block that may hold one goes to `json`.
        shapes = block.encode().translate(_DIGITS_AS_ZERO, b" \t-")
        loads: Any = json.loads if any(mark + b"0" * 19 in shapes for mark in (b":", b",", b"[")) else orjson.loads
        lines, records = [], []
        for number, text in enumerate(block.split("\n")[:-1], line):
            try:
                record = loads(text)
            except (ValueError, RecursionError):
                if not text.strip() or text.lstrip().startswith(("//", "#", "```")):
                    continue
                record, end = _decode(text, len(text) - len(text.lstrip()), name, number)
                if text[end:].strip(" \t,"):
                    raise InputError(f"{name}, line {number}, column {end + 1}: more follows the object") from None
            lines.append(number)
            records.append(record)
        _check(records, lines, name, block)
        line += block.count("\n")
        yield lines, records


def records_table(records: Sequence[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(records))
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


def _read_document(text: str, name: str) -> Records:
    """An array of objects, perhaps under one key such as `ads`; or objects that each span several lines."""
    wrapper = _WRAPPER.match(text)
    position = wrapper.end() if wrapper else len(text) - len(text.lstrip())
    in_array = text[position] == "["
    position += in_array
    lines, records, line, counted = [], [], 1, 0
    while (position := _skip(text, position)) < len(text) and text[position] != "]":
        line, counted = line + text.count("\n", counted, position), position
        record, position = _decode(text, position, name, 1)
        lines.append(line)
        records.append(record)
    if "".join(text[position:].split()) != "]" * in_array + "}" * bool(wrapper):
        line += text.count("\n", counted, position)
        raise InputError(f"{name}, line {line}: the array of rows is cut short, or more follows it")
    _check(records, lines, name, text)
    return lines, records


def _skip(text: str, position: int) -> int:
    between = _BETWEEN.match(text, position)
    return between.end() if between else position


def _decode(text: str, position: int, name: str, first_line: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, position)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{name}, {place}: is not JSON: {error.msg.removesuffix(' at')}") from None
    except (ValueError, RecursionError):
        line = first_line + text.count("\n", 0, position)
        raise InputError(f"{name}, line {line}: is nested too deeply, or has a number that is too long") from None


def _check(records: list[Any], lines: list[int], name: str, text: str) -> None:
    has_surrogates = "\\ud" in text or "\\uD" in text
    for line, record in zip(lines, records, strict=True):
        if type(record) is not dict:
            raise InputError(f'{name}, line {line}: {record!r:.40} is not an object such as {{"id": "a1"}}')
        if has_surrogates and re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False)):
            raise InputError(f"{name}, line {line}: holds half of a character (a lone \\ud800 to \\udfff escape)")
