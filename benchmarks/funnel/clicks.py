"""Logs of clicks alone: each user's last one is held out, and looked for among the ten ads returned."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

_JUDGED = 6040


@dataclass(frozen=True)
class HeldOut:
    requests: list[dict[str, Any]]
    ads: list[str]

    def ranks(self, answers: list[dict[str, Any]]) -> np.ndarray:
        """Each held-out ad's rank, from 1; infinite where it was not returned."""
        returned = ([ad["id"] for ad in answer["ads"]] for answer in answers)
        return np.array(
            [ids.index(ad) + 1 if ad in ids else np.inf for ad, ids in zip(self.ads, returned, strict=True)]
        )


def split_log(source: Path, target: Path, *, validation: bool = False) -> HeldOut:
    """Write `source`'s tables to `target`, without the held-out events, the label, and the rows that are no clicks.

    For `validation`, the last event is dropped and the one before it is held out.
    """
    events = _read_clicks(source)
    users, ads = (pc.dictionary_encode(events[name]).combine_chunks() for name in ("user_id", "ad_id"))
    user_codes, ad_codes = users.indices.to_numpy(), ads.indices.to_numpy()
    times = pc.rank(events["time"], tiebreaker="dense").to_numpy().astype(np.int64)
    kept = np.arange(len(events))
    for _ in range(1 + validation):
        earlier, last = hold_out(user_codes[kept], ad_codes[kept], times[kept])
        held = kept[last]
        kept = kept[earlier]
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    pyarrow.csv.write_csv(events.take(kept), target / "events.csv")
    for path in [*source.glob("ads.*"), *source.glob("users.*")]:
        shutil.copyfile(path, target / path.name)
    judged = events.take(np.random.default_rng(0).permutation(held)[:_JUDGED])
    met = events.take(kept).group_by("user_id", use_threads=False).aggregate([("ad_id", "distinct")])
    met = met.take(pc.index_in(judged["user_id"], met["user_id"].combine_chunks())).to_pylist()
    requests = [{"user": {"user_id": row["user_id"]}, "exclude": row["ad_id_distinct"], "k": 10} for row in met]
    return HeldOut(requests, judged["ad_id"].to_pylist())


def hold_out(users: np.ndarray, ads: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and each user's held-out row.

    Earlier ads are excluded from the answer, so the held-out row is the user's last with an ad that is new to them, and
    their later rows are dropped. Among rows of one time it is drawn by lot, since files often sort those by id. A user
    with only one ad is not judged.
    """
    order = np.lexsort((np.random.default_rng(0).random(len(users)), times, users))
    pairs = users[order].astype(np.int64) * (ads.max() + 1) + ads[order]
    firsts = order[np.sort(np.unique(pairs, return_index=True)[1])]
    counts = np.bincount(users[firsts])
    held = firsts[counts.cumsum()[counts > 1] - 1]
    held_time = np.full(len(counts), np.inf)
    held_time[users[held]] = times[held]
    held_ad = np.full(len(counts), -1)
    held_ad[users[held]] = ads[held]
    return np.flatnonzero((times <= held_time[users]) & (ads != held_ad[users])), held


def figures(runs: list[dict[str, np.ndarray]]) -> dict[str, float]:
    """Means over the runs' ranks. The standard error is that of the ratio, from each user's paired difference."""
    found, gains = {}, {}
    for route in ("retrieve", "recommend"):
        ranks = np.stack([run[route] for run in runs])
        gains[route] = (1 / np.log2(1 + ranks)).mean(0)
        found[f"{route} HR@10"] = float(np.isfinite(ranks).mean())
        found[f"{route} NDCG@10"] = float(gains[route].mean())
    if base := found["retrieve NDCG@10"]:
        ratio = found["recommend NDCG@10"] / base
        residuals = gains["recommend"] - ratio * gains["retrieve"]
        found |= {"NDCG ratio": ratio, "its error": float(residuals.std() / np.sqrt(len(residuals)) / base)}
    return found


def _read_clicks(folder: Path) -> pa.Table:
    paths = list(folder.glob("events.*"))
    if len(paths) != 1:
        raise ValueError(f"{folder} must hold one events.csv, events.csv.gz or events.parquet, and has {len(paths)}")
    ids = {"user_id": pa.string(), "ad_id": pa.string()}
    if paths[0].suffix == ".parquet":
        events = pyarrow.parquet.read_table(paths[0])
    else:
        events = pyarrow.csv.read_csv(paths[0], convert_options=pyarrow.csv.ConvertOptions(column_types=ids))
    if missing := {*ids, "time"} - set(events.column_names):
        raise ValueError(f"{paths[0]} has no column {', '.join(sorted(missing))}")
    if "click" in events.column_names:
        events = events.filter(events["click"].cast(pa.bool_()))
    return pa.table({name: events[name].cast(kind) for name, kind in ids.items()} | {"time": events["time"]})
