"""The fitted scalers, which FuxiCTR keeps only in a pickle. It is read as data: nothing that it names is run."""

import json
import math
import pickle
import struct
from pathlib import Path
from typing import Any

from towers.errors import InputError

_NUMBERS = {"StandardScaler": ("mean_", "scale_"), "MinMaxScaler": ("min_", "scale_")}


class _Inert:
    """Takes the place of every class and function in a pickle, and only records what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *items: Any) -> None:
        """Stands for filling a container."""

    __setitem__ = append = extend = add = _ignore


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def read_scalers(folder: Path, kinds: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The `mean`, `factor` and `offset` of each field in `kinds`: x becomes (x - mean) * factor + offset."""
    if not kinds:
        return {}
    for name, kind in kinds.items():
        if kind not in _NUMBERS:
            raise InputError(f"field {name!r} has the normalizer {kind!r}; only {' and '.join(_NUMBERS)} are read")
    path = next(
        (folder / name for name in ("normalizers.json", "feature_processor.pkl") if (folder / name).exists()), None
    )
    if path is None:
        raise InputError(
            f"{folder}: the fitted scalers of {', '.join(kinds)} are missing: copy feature_processor.pkl there, "
            'or write normalizers.json as {"FIELD": {"kind": "StandardScaler", "mean_": 0.5, "scale_": 2.0}}'
        )
    try:
        fitted = json.loads(path.read_bytes()) if path.suffix == ".json" else _unpickle(path, kinds)
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise InputError(f"{path}: cannot read the scalers ({error!r}): export them to normalizers.json") from error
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


def _unpickle(path: Path, kinds: dict[str, str]) -> dict[str, dict[str, Any]]:
    with path.open("rb") as file:
        processors = _InertUnpickler(file).load().state["processor_dict"]
    fitted = {}
    for name in kinds:
        scaler = processors[f"{name}::normalizer"].state["normalizer"]
        kind = type(scaler).__name__
        fitted[name] = {"kind": kind, **{key: _only_number(scaler.state[key]) for key in _NUMBERS[kind]}}
    return fitted


def _only_number(array: _Inert) -> float:
    """The one element of a pickled NumPy array, whose bytes are an argument in protocol 5, and state before it."""
    content, dtype = array.arguments[:2] if array.state is None else (array.state[4], array.state[2])
    return struct.unpack(dtype.state[1] + {"f8": "d", "f4": "f"}[dtype.arguments[0]], content)[0]
