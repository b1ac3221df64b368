"""A field's vocabulary, checked against what the field can hold, and spelled as its coder will look values up.

`feature_vocab.json` spells a key by the type that the value had in training, which need not be the field's `dtype`.
FuxiCTR 2.3.9 casts what `preprocess` gives and 2.3.10 does not, and neither casts a Parquet column. So the same
float field has `"4.0"` in one checkpoint and `"4"` in another.
"""

import json
import math
import sys
from typing import Any

import numpy as np

from towers.encoder.imported import PREPROCESSORS, TYPES
from towers.fuxictr.checkpoint import Checkpoint

_RESERVED = ("__PAD__", "__OOV__")
_RESULTS = {
    "convert_to_bucket": range(-(2**63), PREPROCESSORS["convert_to_bucket"](sys.float_info.max) + 1),
    "convert_hour": range(24),
    "convert_weekday": range(7),
    "convert_weekend": range(2),
}


def read_vocabulary(checkpoint: Checkpoint, name: str, cell: dict[str, Any]) -> tuple[list[str], np.ndarray, int]:
    """The texts, their ids, and the id of an unknown value. `cell` says how the field's value is made."""
    entries, size = checkpoint.vocabularies.get(name, {}), checkpoint.features[name]["vocab_size"]
    ids = np.array(list(entries.values()), np.int64)
    if "__OOV__" not in entries or ids.min() < 0 or ids.max() != size - 1:
        raise checkpoint.refusal(f"feature_vocab.json does not give field {name!r} the {size} ids of its feature map")
    converted = cell.get("preprocess") in _RESULTS
    if cell["dtype"] == "str" and not converted:
        return list(entries), ids, entries["__OOV__"]

    keys: dict[str, str] = {}  # by the coder's spelling
    for key in entries:
        text = key if key in _RESERVED else _respelled(key, cell)
        if text is None:
            setting = f"preprocess: {cell['preprocess']}" if converted else f"dtype: {cell['dtype']}"
            raise checkpoint.refusal(f"field {name!r} has {setting}, which cannot give the {key!r} in its vocabulary")
        if text in keys:
            raise checkpoint.refusal(
                f"the vocabulary of {name!r} has {keys[text]!r} and {key!r}, which are one {cell['dtype']}"
            )
        keys[text] = key
    return list(keys), ids, entries["__OOV__"]


def _respelled(key: str, cell: dict[str, Any]) -> str | None:
    """The key as the coder spells that value, or None if no cell gives it."""
    dtype, results = cell["dtype"], _RESULTS.get(cell.get("preprocess", ""))
    if cell.get("fills_result") and key == str(cell["fill"]):
        return key
    if key == "NaN" and results is None:  # it equals nothing, so FuxiCTR never finds it either
        return key
    number = _number(key)
    if number is None or (dtype == "str" and isinstance(number, float)):
        return None
    if (dtype == "int" or results is not None) and number != int(number):
        return None
    if results is not None and int(number) not in results:
        return None
    return str(TYPES[dtype](number + 0))  # -0.0 is 0.0


def _number(key: str) -> int | float | None:
    """The finite number that is written so. A key such as `07` was a text in training."""
    try:
        number = json.loads(key)
        return number if type(number) in (int, float) and str(number) == key and math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None
