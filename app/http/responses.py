"""From the engine's result to the JSON that a caller gets."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from index.query.messages import RECOMMENDED, RETRIEVED, Query, Result
from towers.packed import unpack_texts

_PARTIAL = (
    "the stored user cannot be read now, so only what was sent is used, and ads that may exclude them are left out"
)


class _Retrieved(msgspec.Struct, omit_defaults=True):
    id: str
    score: float
    fields: dict[str, Any] | None = None


class _Recommended(msgspec.Struct, omit_defaults=True):
    id: str
    value: float
    ctr: float
    bid: float
    score: float
    price: float
    fields: dict[str, Any] | None = None


def answer_json(query: Query, result: Result, fields: Sequence[str] | None, request_id: str) -> bytes:
    """`fields` are the names that the request asked for. A score that is not a number is written as null."""
    answer: dict[str, Any] = {"generation": result.generation, "model": result.model}
    if query.route == "score":
        answer |= {"calibrated": result.calibrated, "scores": np.frombuffer(result.figures).tolist()}
    elif query.explained is not None:
        answer |= {"plan": result.plan, **result.explanation}
    elif query.ranks:
        ads = _ads(_Recommended, RECOMMENDED, result, fields)
        answer |= {"plan": result.plan, "calibrated": result.calibrated, "ads": ads}
    else:
        answer |= {"plan": result.plan, "ads": _ads(_Retrieved, RETRIEVED, result, fields)}
    if warnings := list(_warnings(result)):
        answer["warnings"] = warnings
    answer["request_id"] = request_id
    return msgspec.json.encode(answer)


def click_probabilities(result: Result) -> list[float]:
    """Of a recommendation's ads."""
    return np.frombuffer(result.figures)[RECOMMENDED.index("ctr") :: len(RECOMMENDED)].tolist()


def _ads(kind: type, figures: Sequence[str], result: Result, fields: Sequence[str] | None) -> list[Any]:
    columns: list[Any] = np.frombuffer(result.figures).reshape(-1, len(figures)).T.tolist()
    if fields is not None:
        names = list(dict.fromkeys(fields))
        owners = unpack_texts(result.owners)
        records = zip(unpack_texts(result.fields), owners[::2], owners[1::2], strict=True)
        columns.append([_picked(names, *record) for record in records])
    return list(map(kind, unpack_texts(result.ids), *columns))


def _picked(names: Sequence[str], text: str, advertiser: str, campaign: str) -> dict[str, Any]:
    """With null for a field that the ad lacks."""
    values = from_json(text) if text else {}
    for name, value in (("advertiser", advertiser), ("campaign", campaign)):
        if value:
            values[name] = value
    return {name: values.get(name) for name in names}


def _warnings(result: Result) -> Iterator[str]:
    for name in result.unused_fields:
        yield f"user.{name} was ignored: no model or rule uses it"
    for name in result.unheld_fields:
        yield f"filter tests the field {name}, which no ad has"
    if result.partial:
        yield _PARTIAL
