"""Lists and objects that were written into one cell of text: as JSON, or by Python, NumPy, Spark or PostgreSQL."""

import ast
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
# The end of a value, with any space that stands for a comma; a call, as in `array(`; its `dtype=`; or punctuation.
_TOKEN = re.compile(rf"({_VALUE_END})(\s++(?![,:\])}}]))?|[A-Za-z][\w.]*+\(|\w++=\w*+|[\[({{,:\s]")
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
        if len(text) <= _LONGEST and re.fullmatch(f"(?:{_TOKEN.pattern})*+", text := text.strip()):
            return _value(ast.parse(_TOKEN.sub(_as_python, text), mode="eval").body)
    raise failure


def flat_list(values: list[Any]) -> list[Any]:
    """With the elements of inner lists in place of those lists."""
    if list not in map(type, values):
        return values
    return [inner for value in values for inner in (flat_list(value) if type(value) is list else [value])]


def _as_python(token: re.Match[str]) -> str:
    """With the comma that NumPy leaves out, without which Python would join two texts into one."""
    return ("None" if token[1] in ("nan", "<NA>") else token[0]) + "," * bool(token[2])


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.List(elts) | ast.Tuple(elts) | ast.Set(elts):
            return [_value(element) for element in elts]
        case ast.Dict(keys, values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(args=args) if len(args) <= 1:  # array([1]), np.str_('a'), Timestamp('2026-01-31'), set()
            return _value(args[0]) if args else []
        case ast.Attribute(attr="True_" | "False_" as name):
            return name == "True_"
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.Constant(bytes() as value):
            return value.decode()
        case ast.Constant(str() | int() | float() | None as value):
            return value
    raise ValueError(node)


def _bare_element(text: str) -> str | None:
    if text.startswith('"'):
        return re.sub(r"\\(.)", r"\1", text[1:-1])
    return None if text in ("NULL", "null") else text
