"""From a log to a retrieval model and a ranker."""

import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from towers.clicks import Clicks, Joiner, read_clicks
from towers.errors import InputError
from towers.log import Log
from towers.metrics import figures
from towers.options import CPU, DEFAULT_TRAINING, TrainingOptions
from towers.progress import Progress, silent
from towers.ranker import Ranker
from towers.ranker_rows import LABEL, RankerRows
from towers.ranker_training import RankerOptions, fit_ranker
from towers.retrieval import RetrievalModel
from towers.retrieval.fitting import RetrievalFit, hold_out
from towers.timeline import Timeline

MIN_CLICKS = 2
_FEW_CLICKS = 1000
_SUSPECT_AUC = 0.99


class Trained(NamedTuple):
    retrieval: RetrievalModel
    ranker: Ranker
    report: dict[str, Any]


def train(
    log: Log, *, options: TrainingOptions = DEFAULT_TRAINING, device: torch.device = CPU, progress: Progress = silent
) -> Trained:
    """Both models stop early on held-out events, which the report's figures come from, and then learn those too."""
    joiner = Joiner(log)
    clicks = read_clicks(joiner, progress)
    counts = clicks.counts
    if len(clicks.ads) < MIN_CLICKS:
        raise InputError(
            f"training needs at least {MIN_CLICKS} clicks on known ads, and found {len(clicks.ads)}: of "
            f"{counts['events']:,} events, {counts['clicks']:,} are clicks, and {counts['unknown_ad']:,} name an ad "
            f"that is not among the {len(joiner.ads):,} loaded (column {log.schema.ad_id})"
        )
    rows = RankerRows(joiner, clicks, seed=options.seed)
    users, ends = hold_out(clicks, np.random.default_rng(options.seed))
    fit = RetrievalFit(joiner, clicks, users, ends, options, device, progress)
    retrieval, found = fit.finish(), fit.report
    with tempfile.TemporaryFile() as file:
        ranker = fit_ranker(
            rows.fields,
            partial(rows.tables, Timeline(joiner, clicks, file)),
            LABEL,
            options=RankerOptions(model=options.ranker, seed=options.seed, epochs=options.epochs),
            device=device,
            progress=progress,
            calibrated=not rows.sampled,
        )
    ranked = ("auc", "logloss", "calibration") if ranker.calibrated else ("auc", "logloss")
    report = {
        "events": counts["events"],
        "clicks": counts["clicks"],
        "ads": len(joiner.ads),
        "users_with_clicks": len(clicks.users),
        "events_with_unknown_ad": counts["unknown_ad"],
        "events_with_no_profile": counts["no_profile"],
        "events_with_no_time": counts["no_time"],
        "calibrated": ranker.calibrated,
        **figures({**found, "calibration": None} | {name: ranker.report[name] for name in ranked}),
    }
    return Trained(retrieval, ranker, report | {"warnings": _warnings(report, clicks)})


def _warnings(report: Mapping[str, Any], clicks: Clicks) -> list[str]:
    warnings = [
        f"{report[key]:,} of {report['events']:,} events {what}"
        for key, what in (
            ("events_with_unknown_ad", "name an unknown ad, and were left out"),
            ("events_with_no_profile", "have a user with no profile, and were used without one"),
            ("events_with_no_time", "have no time, and count as the oldest"),
        )
        if report[key]
    ]
    if len(clicks.ads) < clicks.counts["usable_clicks"]:
        warnings.append(f"retrieval and histories use the latest {len(clicks.ads):,} of {report['clicks']:,} clicks")
    if not report["calibrated"]:
        warnings.append("every event is a click, so non-clicks were sampled: scores rank ads, but are not click rates")
    if len(clicks.ads) < _FEW_CLICKS:
        warnings.append(f"{len(clicks.ads):,} clicks are too few to learn much from, and the figures are rough")
    elif (report["auc"] or 0) > _SUSPECT_AUC and report["calibrated"]:
        warnings.append(f"an AUC of {report['auc']:.3f} is rarely real: a field may give the label away")
    return warnings
