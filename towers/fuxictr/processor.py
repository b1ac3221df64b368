"""FuxiCTR's pickled feature processor. It is read as data: nothing that it names is run."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from towers.errors import InputError
from towers.fuxictr.checkpoint import Checkpoint, by_name

_DEFINED_IN = {
    "convert_to_bucket": "fuxictr.datasets.criteo",
    "convert_hour": "fuxictr.datasets.avazu",
    "convert_weekday": "fuxictr.datasets.avazu",
    "convert_weekend": "fuxictr.datasets.avazu",
}


class Inert:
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
        return type(name, (Inert,), {"__module__": module})


@dataclass(frozen=True)
class Processor:
    """What turned the training rows into ids and numbers."""

    path: Path
    kind: type  # has the name and the module of the pickled class
    columns: dict[str, dict[str, Any]]  # `feature_cols` as they were then
    fitted: dict[str, Inert]  # the tokenizers and normalizers


def read_processor(folder: Path) -> Processor | None:
    """None if the folder has no pickle, which only scalers need."""
    path = folder / "feature_processor.pkl"
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            pickled = _InertUnpickler(file).load()
        columns = by_name(pickled.state.get("feature_cols", ()))
        return Processor(path, type(pickled), columns, pickled.state["processor_dict"])
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise InputError(
            f"{path} cannot be read ({error!r}): copy it again, or remove it and export any scalers to normalizers.json"
        ) from error


def check_column(checkpoint: Checkpoint, processor: Processor, name: str, column: dict[str, Any]) -> None:
    """Refuse a column that was made for training in another way than the import would make it."""
    if name not in processor.columns:
        return
    trained = _cell_settings(processor.columns[name])
    for key, value in _cell_settings(column).items():
        if value != trained[key]:
            raise checkpoint.refusal(
                f"field {name!r} has {key}: {value!r} in the YAML, and {processor.path.name} says that it was trained "
                f"with {trained[key]!r}"
            )
    function = (trained["preprocess"] or "").partition("(")[0]
    module = processor.kind.__module__
    if function in _DEFINED_IN and module != _DEFINED_IN[function]:
        raise checkpoint.refusal(
            f"field {name!r} has preprocess: {function}, which is known from {_DEFINED_IN[function]}, and it was "
            f"trained with that of {module}.{processor.kind.__name__}; if the two are the same function, remove "
            f"{processor.path.name} and export any scalers to normalizers.json"
        )


def _cell_settings(column: dict[str, Any]) -> dict[str, Any]:
    """The settings that the feature map and the vocabulary do not record, with FuxiCTR's defaults."""
    dtype = getattr(column["dtype"], "__name__", column["dtype"])  # a program may give the type itself
    return {
        "dtype": dtype,
        "fill_na": column.get("fill_na", "" if dtype == "str" else 0),
        "preprocess": column.get("preprocess") or None,
        "normalizer": column.get("normalizer") or None,
        "splitter": column.get("splitter", "^"),
        "padding": column.get("padding", "post"),
    }
