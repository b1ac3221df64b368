"""A checkpoint's fields as coders."""

import re
from typing import Any

import numpy as np

from towers.encoder import PADDING, Coder
from towers.encoder.coders import Vocabulary
from towers.encoder.imported import PREPROCESSORS, TYPES, ImportedCategory, ImportedNumber, ImportedSequence
from towers.fuxictr.checkpoint import FIRST_ORDER, TABLES, Checkpoint, by_name
from towers.fuxictr.processor import check_column, read_processor
from towers.fuxictr.scalers import read_scalers
from towers.fuxictr.vocabularies import read_vocabulary
from towers.schema import Field

_MEAN, _SUM = "layers.MaskedAveragePooling()", "layers.MaskedSumPooling()"
_READ_HOUR = ("convert_hour", "convert_weekday", "convert_weekend")
_LARGEST_PRODUCT = 1e28  # leaves the layers' sums ten orders of magnitude below float32's end
_NOTHING = 1e-9  # a weight below this cannot show in a prediction


def read_fields(checkpoint: Checkpoint, cross_layers: int) -> tuple[list[Coder], list[str]]:
    """The coders in the model's order, and the names of the sequences that are summed."""
    if not checkpoint.settings.get("feature_cols") or checkpoint.settings.get("rebuild_dataset") is False:
        raise checkpoint.refusal("it was trained on ids made elsewhere (no feature_cols, or rebuild_dataset: false)")
    columns = by_name(checkpoint.settings["feature_cols"])
    features = {name: spec for name, spec in checkpoint.features.items() if spec["type"] != "meta"}
    for name, spec in features.items():
        _check(checkpoint, name, spec, columns)
    _check_sharing(checkpoint, columns)
    cells = {name: _cell(checkpoint, name, columns) for name in features}
    processor = read_processor(checkpoint.data_folder)
    if processor is not None:
        for name, cell in cells.items():
            check_column(checkpoint, processor, name, columns[name])
            check_column(checkpoint, processor, cell["column"], columns[cell["column"]])
    scaled = [name for name, spec in features.items() if spec["type"] == "numeric" and columns[name].get("normalizer")]
    scalers = read_scalers(checkpoint.data_folder, processor, {name: columns[name]["normalizer"] for name in scaled})
    coders: list[Coder] = []
    for name, spec in features.items():
        cell = cells[name]
        if spec["type"] == "numeric":
            largest = checkpoint.tensor(f"{TABLES}.{name}.weight").abs().max().item()
            limit = _LARGEST_PRODUCT ** (1 / (cross_layers + 1)) / max(largest, _NOTHING)
            coders.append(
                ImportedNumber(field=Field(name, "numeric", "context"), limit=limit, **cell, **scalers.get(name, {}))
            )
        elif spec["type"] == "categorical":
            texts, ids, unknown = read_vocabulary(checkpoint, name, cell)
            field, vocabulary = Field(name, "categorical", "context"), Vocabulary.of(texts, ids)
            coders.append(
                ImportedCategory(field=field, size=spec["vocab_size"], unknown=unknown, vocabulary=vocabulary, **cell)
            )
        else:
            coders.append(_sequence(checkpoint, name, columns[name], cell))
    return coders, [name for name, spec in features.items() if spec.get("feature_encoder") == _SUM]


def _check(checkpoint: Checkpoint, name: str, spec: dict[str, Any], columns: dict[str, dict[str, Any]]) -> None:
    if name not in columns:
        raise checkpoint.refusal(f"field {name!r} is in the feature map, and not in the data set's feature_cols")
    sequence = spec["type"] == "sequence"
    allowed = {
        "type": ("categorical", "numeric", "sequence"),
        "dtype": {"sequence": ("str",), "numeric": ("int", "float")}.get(spec["type"], tuple(TYPES)),
        "feature_encoder": (_MEAN, _SUM) if sequence else (None,),
        "padding": (None, "pre", "post"),
        "pretrained_emb": (None,),
        "category_processor": (None,),
    }
    stated = spec | {key: columns[name].get(key) for key in ("dtype", "padding")}
    for key, values in allowed.items():
        if stated.get(key) not in values:
            raise checkpoint.refusal(f"field {name!r} has {key}: {stated.get(key)}, which is not supported")


def _check_sharing(checkpoint: Checkpoint, columns: dict[str, dict[str, Any]]) -> None:
    """FuxiCTR gives the number 4 and the text "4" an id each, and `feature_vocab.json` writes both as "4"."""
    for name, column in columns.items():
        owner = column.get("share_embedding")
        if owner not in columns or column.get("active") is False or not {name, owner} & checkpoint.features.keys():
            continue
        ours, theirs = _values_of(column), _values_of(columns[owner])
        if ours != theirs:
            raise checkpoint.refusal(
                f"field {name!r} ({ours}) has share_embedding: {owner} ({theirs}), and feature_vocab.json does not "
                "tell their values apart"
            )


def _values_of(column: dict[str, Any]) -> str:
    function = (column.get("preprocess") or "").partition("(")[0]
    return column["dtype"] if function in ("", "copy_from") else f"{column['dtype']} from {function}"


def _cell(checkpoint: Checkpoint, name: str, columns: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """How the field's value comes from a raw cell. FuxiCTR fills and preprocesses its columns from last to first."""
    column = columns[name]
    cell = {"column": name, "column_dtype": column["dtype"], "dtype": column["dtype"], "fill": _fill(column)}
    if not column.get("preprocess"):
        return cell
    call = re.fullmatch(r"(\w+)(?:\((.*)\))?", column["preprocess"])
    if call is None or call[1] not in PREPROCESSORS:
        known = ", ".join(PREPROCESSORS)
        raise checkpoint.refusal(f"field {name!r} has preprocess: {column['preprocess']}; those known are {known}")
    source = "hour" if call[1] in _READ_HOUR else call[2] or name
    takes = {"convert_to_bucket": ("int", "float"), "copy_from": (column["dtype"],)}.get(call[1], ("str",))
    if columns.get(source, {}).get("dtype") not in takes:
        raise checkpoint.refusal(f"field {name!r} has preprocess: {call[0]}, which needs {source!r} as {takes[-1]}")
    cell |= {"column": source, "column_dtype": columns[source]["dtype"], "preprocess": call[1]}
    order = list(columns)
    if order.index(source) <= order.index(name):
        return cell | {"fills_result": source != name}
    if columns[source].get("preprocess"):
        raise checkpoint.refusal(f"field {name!r} is made from {source!r} after that field's own preprocess")
    fill = _fill(columns[source])
    if call[1] == "copy_from" and column["dtype"] == "int" and isinstance(fill, float):
        raise checkpoint.refusal(f"the int field {name!r} copies fill_na: {fill}, which only some FuxiCTR versions cut")
    return cell | {"fill": fill}


def _fill(column: dict[str, Any]) -> Any:
    kind = TYPES[column["dtype"]]
    fill = column.get("fill_na", kind())
    if kind is int and isinstance(fill, float) and not fill.is_integer():
        return fill  # FuxiCTR's column becomes one of floats
    return None if fill is None else kind(fill)


def _sequence(checkpoint: Checkpoint, name: str, column: dict[str, Any], cell: dict[str, Any]) -> ImportedSequence:
    spec = checkpoint.features[name]
    texts, ids, unknown = read_vocabulary(checkpoint, name, cell)
    tables = [checkpoint.tensor(f"{TABLES}.{name}.weight")]
    if prefix := FIRST_ORDER.get(checkpoint.settings["model"]):
        tables.append(checkpoint.tensor(f"{prefix}.{TABLES}.{name}.weight"))
    if any(len(table) != spec["vocab_size"] or table[PADDING].any() for table in tables) or spec["max_len"] < 1:
        raise checkpoint.refusal(f"the table of {name!r} does not fit its feature map, or its padding row is not zero")
    if spec["feature_encoder"] == _MEAN:
        # FuxiCTR leaves rows that sum to 0 out of the count. Regularisation does wear rows down to that, and
        # such a row is then padding in all but name.
        uncounted = tables[0].sum(1) == 0
        if any((table[uncounted].abs() > _NOTHING).any() for table in tables):
            raise checkpoint.refusal(f"the table of {name!r} has a row that sums to 0 and is not padding")
        ids = np.where(uncounted.numpy()[ids], PADDING, ids)
        unknown *= not uncounted[unknown]
    blank = column.get("fill_na", "")
    return ImportedSequence(
        field=Field(name, "history", "context", column.get("splitter", "^")),
        size=spec["vocab_size"],
        width=spec["max_len"],
        unknown=unknown or None,
        vocabulary=Vocabulary.of(texts, ids),
        blank=blank if isinstance(blank, str) else None,
        keep_last=column.get("padding") == "pre",
        **cell,
    )
