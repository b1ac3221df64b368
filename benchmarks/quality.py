"""The retrieval model, with default settings, beside popularity, each user's most clicked ads, and EASE."""

import argparse
import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch

from benchmarks.report import publish
from benchmarks.timing import median_seconds
from kernels.device import select_device
from towers.columns import conform
from towers.log import Log
from towers.log.clicks import Joiner, read_clicks
from towers.log.holdout import Holdout
from towers.options import TrainingOptions
from towers.progress import silent
from towers.retrieval import RetrievalModel
from towers.retrieval.fitting import RetrievalFit, hold_out
from towers.retrieval.quality import Scorer
from towers.schema import User
from towers.schema.roles import infer_schema
from towers.tables import read_table
from towers.training.train import train

MODELS = {
    "towers": TrainingOptions(ipnn=False, hitmatch=False),
    "+ IPNN": TrainingOptions(hitmatch=False),
    "+ HitMatch": TrainingOptions(),
}
_EASE_ADS = 4000  # the most clicked; its matrix is dense
_EASE_PENALTIES = (30.0, 100.0, 300.0, 1000.0, 3000.0)
_REPEATING = 0.1  # where more of the later clicks than this are repeats, they are kept


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks quality", description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="folders that hold events.csv, users.csv and ads.csv")
    parser.add_argument("--splits", nargs="+", choices=("user", "time"), default=("user", "time"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-ablation", action="store_true", help="train only the whole model")
    parser.add_argument("--cost", action="store_true", help="instead, time `train` on each whole log")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    device, rows = select_device(options.device), []
    models = list(MODELS)[-1:] if options.no_ablation else list(MODELS)
    for folder in options.logs:
        log = read_log(folder)
        for row in (
            [_cost(log, device)] if options.cost else _compare(log, options.splits, models, options.seeds, device)
        ):
            rows.append({"log": folder.name, **row})
            print(rows[-1], flush=True)  # the whole table takes a while
    publish("training_cost" if options.cost else "quality", rows, device)


def read_log(folder: Path) -> Log:
    """With the fields that `adframe init` would infer."""
    tables = {name: read_table(folder / f"{name}.csv") for name in ("ads", "users", "events")}
    schema = infer_schema(**tables).schema
    ads, users, events = (conform(table, schema, source=name, warn=print) for name, table in tables.items())
    return Log(schema, ads, users, lambda: (pa.Table.from_batches([part]) for part in events.to_batches(100_000)))


def _cost(log: Log, device: torch.device) -> dict[str, Any]:
    """The peak is that of the process, which holds the whole log too: name the smaller logs first."""
    started, used = time.perf_counter(), time.process_time()
    trained = train(log, device=device)
    return {
        "events": trained.report["events"],
        "ads": trained.report["ads"],
        "threads": torch.get_num_threads(),
        "seconds": time.perf_counter() - started,
        "cpu seconds": time.process_time() - used,
        "peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
        **{f"{name}, µs": 1e6 * seconds for name, seconds in _embedding_times(log, trained.retrieval).items()},
    }


def _embedding_times(log: Log, model: RetrievalModel) -> dict[str, float]:
    """One call each, rotating through the hundred users with the most clicks."""
    joiner = Joiner(log)
    clicks = read_clicks(joiner, silent)
    busiest = np.argsort(-np.diff(clicks.offsets))[:100]
    profiles = joiner.user_columns(clicks.columns(clicks.offsets[busiest])).to_pylist()

    def embed(length: int) -> Callable[[int], object]:
        rows = [np.arange(*clicks.offsets[user : user + 2])[-length:] for user in busiest]
        users = [
            User(profile, joiner.ads[model.ad_id].take(clicks.ads[own]).to_pylist(), clicks.times[own].tolist())
            for profile, own in zip(profiles, rows, strict=True)
        ]
        return lambda step: model.embed_users([users[step % len(users)]])

    calls = {
        "user with 50 clicks": embed(50),
        "with up to 1,000": embed(1000),
        "ad": lambda step: model.embed_ads(joiner.ads.slice(step % len(joiner.ads), 1)),
    }
    return median_seconds(calls, torch.device("cpu"), repeats=600)


def _compare(
    log: Log, splits: list[Any], models: list[str], seeds: int, device: torch.device
) -> Iterator[dict[str, Any]]:
    for split in splits:
        repeats = Holdout(log, split=split).repeat_share > _REPEATING
        holdout = Holdout(log, split=split, keep_repeats=repeats)
        case = {"split": split, "repeats": "kept" if repeats else "left out", "users": len(holdout.users)}
        yield case | _row("popularity", [holdout.judge(holdout.popularity())])
        if repeats:
            yield case | _row("own most clicked", [holdout.judge(holdout.most_clicked())])
        inner = Holdout(holdout.earlier, split=split, keep_repeats=repeats)
        penalty = max(_EASE_PENALTIES, key=lambda penalty: inner.judge(ease(inner, penalty))["recall_at_50"])
        yield case | _row("EASE", [holdout.judge(ease(holdout, penalty))])
        for name in reversed(models):
            settings = (dataclasses.replace(MODELS[name], seed=seed) for seed in range(seeds))
            yield case | _row(name, [holdout.judge(holdout.model(_fit(holdout, each, device))) for each in settings])


def _fit(holdout: Holdout, options: TrainingOptions, device: torch.device) -> RetrievalModel:
    users, ends = hold_out(holdout.clicks, np.random.default_rng(options.seed))
    return RetrievalFit(Joiner(holdout.earlier), holdout.clicks, users, ends, options, device, silent).finish()


def _row(model: str, runs: list[dict[str, float]]) -> dict[str, Any]:
    recalls = [run["recall_at_50"] for run in runs]
    return {
        "model": model,
        "recall@50": statistics.mean(recalls),
        **({"lowest": min(recalls), "highest": max(recalls)} if len(runs) > 1 else {}),
        "ndcg@50": statistics.mean(run["ndcg_at_50"] for run in runs),
    }


def ease(holdout: Holdout, penalty: float) -> Scorer:
    """Steck's closed form: each ad's clicks regressed on those of all the others."""
    clicks, ads = holdout.clicks, len(holdout.joiner.ads)
    head = np.argsort(-np.bincount(clicks.ads, minlength=ads), kind="stable")[:_EASE_ADS]
    cells = np.ones(len(clicks.ads), bool), (clicks.owners(), clicks.ads)
    clicked = scipy.sparse.csr_array(cells, shape=(len(clicks.users), ads))[:, head].astype(np.float32)
    gram = torch.from_numpy((clicked.T @ clicked).toarray()) + penalty * torch.eye(len(head))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = np.ascontiguousarray((-inverse / inverse.diagonal()).fill_diagonal_(0).numpy())
    popular = holdout.popularity()

    def scorer(rows: slice) -> np.ndarray:
        scores = 1e-9 * popular(rows)  # for users with no earlier click
        scores[:, head] += holdout.own_clicks[rows][:, head].sign() @ weights
        return scores

    return scorer
