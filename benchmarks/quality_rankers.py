"""The four rankers, with default settings, beside one-hot logistic regression on flat click tables."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from benchmarks.report import publish
from kernels.device import select_device
from towers import metrics
from towers.columns import label_column, number_column, text_column
from towers.ctr import MODELS
from towers.ranker_training import RankerOptions, fit_ranker
from towers.schema import Field
from towers.schema.roles import infer_flat
from towers.tables import find_column, read_table

_TRAINING_SHARE = 0.8
_STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1.0)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks quality_rankers", description=__doc__)
    parser.add_argument(
        "tables",
        nargs="+",
        type=Path,
        help="each is split in order, and its last fifth tests; or a folder of train.* and test.*",
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--label", help="by default, the column named label or click")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    device = select_device(options.device)
    rows = [
        row for path in options.tables for row in _compare(path, options.label, options.models, options.seeds, device)
    ]
    publish("quality_rankers", rows, device)


def _read(path: Path) -> tuple[pa.Table, int]:
    """All the rows, and how many of the first are for training."""
    if not path.is_dir():
        table = read_table(path)
        return table, int(len(table) * _TRAINING_SHARE)
    files = [*path.glob("train.*"), *path.glob("test.*")]
    if [file.name.split(".")[0] for file in files] != ["train", "test"]:
        raise SystemExit(f"{path} must hold one file train.* and one file test.*")
    training, testing = map(read_table, files)
    return pa.concat_tables([training, testing], promote_options="permissive"), len(training)


def _compare(
    path: Path, label: str | None, models: list[str], seeds: int, device: torch.device
) -> list[dict[str, Any]]:
    table, cut = _read(path)
    label = label or find_column(table.column_names, "label") or "click"
    training, testing = table.slice(0, cut), table.slice(cut)
    schema = infer_flat(training, label=label).schema
    label, fields = schema.label or label, schema.with_role("context")
    labels = label_column(table[label])

    def row(model: str, runs: list[np.ndarray], started: float) -> dict[str, Any]:
        aucs = [metrics.auc(labels[cut:], chances) for chances in runs]
        return {
            "table": path.name,
            "model": model,
            "auc": statistics.mean(aucs),
            "lowest auc": min(aucs),
            "logloss": statistics.mean(metrics.logloss(labels[cut:], chances) for chances in runs),
            "calibration": statistics.mean(metrics.calibration(labels[cut:], chances) for chances in runs),
            "cpu seconds": (time.process_time() - started) / len(runs),
        }

    started = time.process_time()
    rows = [row("logistic regression", [_logistic_regression(table, fields, labels, cut)], started)]
    for model in models:
        started = time.process_time()
        settings = [RankerOptions(model=model, seed=seed) for seed in range(seeds)]
        rankers = [fit_ranker(fields, lambda: [training], label, options=each, device=device) for each in settings]
        rows.append(row(model, [ranker.predict(testing) for ranker in rankers], started))
    return rows


def _logistic_regression(table: pa.Table, fields: tuple[Field, ...], labels: np.ndarray, cut: int) -> np.ndarray:
    """Its penalty is chosen on the last fifth of the training rows. Numbers get the usual squared-log buckets."""
    columns = []
    for field in fields:
        if field.type == "numeric":
            numbers = number_column(table[field.name])
            columns.append(np.where(numbers > 2, np.log(numbers.clip(min=1)) ** 2, numbers).round().astype(str))
        else:
            columns.append(np.asarray(text_column(table[field.name]).fill_null("")).astype(str))
    features = OneHotEncoder().fit_transform(np.stack(columns, 1))

    def predict(strength: float, split: int, end: int) -> np.ndarray:
        model = LogisticRegression(C=strength, max_iter=1000).fit(features[:split], labels[:split])
        return model.predict_proba(features[split:end])[:, 1]

    split = int(cut * _TRAINING_SHARE)
    best = min(_STRENGTHS, key=lambda strength: metrics.logloss(labels[split:cut], predict(strength, split, cut)))
    return predict(best, cut, len(table))
