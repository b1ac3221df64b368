"""The fitted scalers, which FuxiCTR keeps only in its pickled feature processor."""

import json
import math
import struct
from pathlib import Path
from typing import Any

from towers.errors import InputError
from towers.fuxictr.processor import Inert, Processor

_NUMBERS = {"StandardScaler": ("mean_", "scale_"), "MinMaxScaler": ("min_", "scale_")}
_STRUCT_CODES = {"f8": "d", "f4": "f", "i8": "q", "i4": "i"}  # 2.3.10 gives a constant column the integer scale 1


def read_scalers(folder: Path, processor: Processor | None, kinds: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The `mean`, `factor` and `offset` of each field in `kinds`: x becomes (x - mean) * factor + offset."""
    if not kinds:
        return {}
    for name, kind in kinds.items():
        if kind not in _NUMBERS:
            raise InputError(f"field {name!r} has the normalizer {kind!r}; only {' and '.join(_NUMBERS)} are read")
    path = folder / "normalizers.json"
    if path.exists():
        fitted = _exported(path)
    elif processor is not None:
        path, fitted = processor.path, _pickled(processor, kinds)
    else:
        raise InputError(
            f"{folder}: the fitted scalers of {', '.join(kinds)} are missing: copy feature_processor.pkl there, "
            'or write normalizers.json as {"FIELD": {"kind": "StandardScaler", "mean_": 0.5, "scale_": 2.0}}'
        )
    scalers = {}
    for name, kind in kinds.items():
        entry = fitted.get(name) or {}
        shift, scale = (entry.get(key, math.nan) for key in _NUMBERS[kind])
        if entry.get("kind") != kind or not (_is_finite(shift) and _is_finite(scale) and scale > 0):
            raise InputError(f"{path} has no {kind} for field {name!r}, with finite {' and '.join(_NUMBERS[kind])}")
        standard = kind == "StandardScaler"
        scalers[name] = {"mean": shift, "factor": 1 / scale} if standard else {"factor": scale, "offset": shift}
    return scalers


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _exported(path: Path) -> dict[str, dict[str, Any]]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the scalers: {error}") from error


def _pickled(processor: Processor, kinds: dict[str, str]) -> dict[str, dict[str, Any]]:
    try:
        return {name: _numbers_of(processor.fitted[f"{name}::normalizer"].state["normalizer"]) for name in kinds}
    except (LookupError, AttributeError, TypeError, ValueError, struct.error) as error:
        raise InputError(
            f"{processor.path}: cannot read the scalers ({error!r}): export them to normalizers.json"
        ) from error


def _numbers_of(scaler: Inert) -> dict[str, Any]:
    """FuxiCTR 2.3.9 keeps the scaler. 2.3.10 keeps its method, which is pickled as `getattr(scaler, "transform")`."""
    if type(scaler).__name__ == "getattr" and scaler.arguments[1] == "transform":
        scaler = scaler.arguments[0]
    kind = type(scaler).__name__
    return {"kind": kind, **{key: _only_number(scaler.state[key]) for key in _NUMBERS[kind]}}


def _only_number(array: Inert) -> float:
    """The one element of a pickled NumPy array, whose bytes are an argument in protocol 5, and state before it."""
    content, dtype = array.arguments[:2] if array.state is None else (array.state[4], array.state[2])
    return struct.unpack(dtype.state[1] + _STRUCT_CODES[dtype.arguments[0]], content)[0]
