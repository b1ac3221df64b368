"""Lists and objects that were written into one cell of text: as JSON, or by Python, NumPy, Spark or PostgreSQL."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from towers.errors import InputError

LIST_START = r"^(?:[\[{(]|array\(|set\()"
_START = re.compile(LIST_START)
_LONGEST = 1 << 20  # for Python's parser, whose tree takes far more memory than the text
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_NUMBER = r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?(?:e[-+][0-9]++)?(?!\w)"
_VALUE_END = rf"[ub]?(?:{_QUOTED})|{_NUMBER}|None|True|False|np\.(?:True|False)_|nan|<NA>|[\])}}]"
_CALL = r"(?:array|set|frozenset|Timestamp|Decimal|UUID|(?:np|datetime)\.\w++)(?=\()"
_KEYWORDS = rf"(?:,\s*+\w++=(?:\w++|{_QUOTED}))++(?=\))"  # such as `dtype=object`
# The end of a value, with any space that stands for a comma, or what a call puts around a value.
_TOKEN = re.compile(rf"({_VALUE_END})(\s++(?![,:\])}}]))?|({_CALL}|{_KEYWORDS})")
_LITERAL = re.compile(rf"(?:{_VALUE_END}|{_CALL}|{_KEYWORDS}|[\[({{,:\s])*+")  # re fails on groups under `*+`
_CONSTANTS = {"nan": "None", "<NA>": "None", "np.True_": "True", "np.False_": "False"}
_BARE = r"""[\s\{0}]*+("(?:[^"\\]|\\.)*+"|[^,\{0}\{1}"]*+)[\s\{1}]*+(?:,|\Z)"""
_ELEMENTS = {ends: _BARE.format(*ends) for ends in ("{}", "[]")}  # of PostgreSQL's arrays, and of Spark's


def decode_list(value: Any, *, strict: bool = False) -> Any:
    """The list that text such as `["a", "b"]`, `['a' 'b']` or `{a,b}` spells. Any other value is left as it is.

    So is a list that was cut short, unless `strict`, as it is for files: a request must not fail its batch.
    """
    if not isinstance(value, str) or not _START.match(value):
        return value
    is_postgres = value[0] == "{" and not re.match(rf"\{{\s*(?:'|np\.|(?:{_QUOTED})\s*:)", value)
    with suppress(ValueError):
        if not is_postgres:
            return flat_list(found) if isinstance(found := decode_literal(value), list) else value
    if re.match(r"""(?s)\[['"]|(array\()?\[(?=.*[\])]$)[^\]]*\s\.\.\.[\s,]""", value):
        if strict:
            raise InputError(f"{value!r:.60} is a list that is cut short or broken: write it whole, as JSON")
        return value
    element = _ELEMENTS.get(value[0] + value[-1])
    if not element or not re.fullmatch(f"(?:{element})*+", value):
        return value
    return [_bare_element(text.strip()) for text in re.findall(element, value) if text.strip()]


def decode_literal(text: str) -> Any:
    """The value that JSON, or Python's and NumPy's way of printing, spells. Raises `ValueError` for other text."""
    try:
        # Most of what Python prints is JSON with other quotes.
        return from_json(text if '"' in text or "\\" in text else text.replace("'", '"'))
    except ValueError as error:
        failure = error
    with suppress(SyntaxError, RecursionError, MemoryError, TypeError, ValueError):
        if len(text) <= _LONGEST and _LITERAL.fullmatch(text := text.strip()):
            return from_json(json.dumps(ast.literal_eval(_TOKEN.sub(_as_python, text)), default=_as_json))
    raise failure


def flat_list(values: list[Any]) -> list[Any]:
    """With the elements of inner lists in place of those lists."""
    if list not in map(type, values):
        return values
    return [inner for value in values for inner in (flat_list(value) if type(value) is list else [value])]


def _as_python(token: re.Match[str]) -> str:
    """With the comma that NumPy leaves out, without which Python would join two texts into one."""
    return "" if token[3] else _CONSTANTS.get(token[1], token[0]) + "," * bool(token[2])


def _as_json(value: bytes | set[Any]) -> Any:
    return value.decode() if isinstance(value, bytes) else sorted(value, key=str)


def _bare_element(text: str) -> str | None:
    if text.startswith('"'):
        return re.sub(r"\\(.)", r"\1", text[1:-1])
    return None if text in ("NULL", "null") else text
