"""How good the models are, from a fit that has not seen the events it is judged on."""

from typing import Any

import numpy as np
import torch

from towers import metrics
from towers.holdout import Holdout, Split
from towers.log import Log
from towers.options import CPU, DEFAULT_TRAINING, TrainingOptions
from towers.progress import Progress, silent
from towers.ranker import Ranker
from towers.ranker_rows import LABEL, RankerRows
from towers.training import train


def evaluate(
    log: Log,
    *,
    options: TrainingOptions = DEFAULT_TRAINING,
    device: torch.device = CPU,
    progress: Progress = silent,
    split: Split = "user",
    keep_repeats: bool = False,
) -> dict[str, Any]:
    """Figures for retrieval and for the ranker, beside baselines. One that the log leaves undefined is None."""
    holdout = Holdout(log, split=split, keep_repeats=keep_repeats, progress=progress)
    trained = train(holdout.earlier, options=options, device=device, progress=progress)
    progress("judging", 0, 2)
    found = holdout.judge(holdout.model(trained.retrieval))
    baselines = {
        "popularity": holdout.popularity(),
        **({"most_clicked": holdout.most_clicked()} if keep_repeats else {}),
    }
    for name, scorer in baselines.items():
        found |= {f"{name}_{key}": value for key, value in holdout.judge(scorer).items()}
    progress("judging", 1, 2)
    found |= _judge_ranker(trained.ranker, holdout, options.seed)
    progress("judging", 2, 2)
    warnings = list(trained.report["warnings"])
    if holdout.split != split:
        warnings.append("most users have too few events to hold out their last fifth, so the log was split by time")
    if not len(holdout.users):
        warnings.append("no user has a later click that counts, so recall is undefined")
    return {
        **metrics.figures(found | {"repeat_share": holdout.repeat_share}),
        "calibrated": trained.ranker.calibrated,
        "split": holdout.split,
        "keep_repeats": keep_repeats,
        "training_events": int((~holdout.held).sum()),
        "held_out_events": int(holdout.held.sum()),
        "judged_users": len(holdout.users),
        "warnings": warnings,
    }


def _judge_ranker(ranker: Ranker, holdout: Holdout, seed: int) -> dict[str, float]:
    """Where the log has only clicks, they are told from sampled ads, and calibration means nothing."""
    source = RankerRows(holdout.joiner, holdout.clicks, seed=seed + 1)
    parts = [(np.empty(0), np.empty(0), np.empty(0, np.uint64), np.empty(0, np.int32))]
    shown, clicked = np.zeros((2, len(holdout.joiner.ads)))
    for events in holdout.joiner.events():
        held, known = holdout.held[events.first : events.first + len(events.ads)], events.ads >= 0
        for table, users, ads in source.of(events, held & known):
            parts.append((table[LABEL].to_numpy(), ranker.predict(table), users, ads))
        for counts, rows in ((shown, known), (clicked, known & events.clicked)):
            counts += np.bincount(events.ads[rows & ~held], minlength=len(counts))
    labels, chances, users, ads = map(np.concatenate, zip(*parts, strict=True))
    if source.sampled:
        shown += source.expected_negatives(clicked.sum())
    rate = clicked.sum() / shown.sum()
    usual = ((clicked + 1) / (shown + 1 / rate))[ads]  # each ad's earlier click rate, drawn towards that of all
    return {
        "auc": metrics.auc(labels, chances),
        "gauc": metrics.gauc(labels, chances, users),
        "logloss": metrics.logloss(labels, chances),
        "calibration": metrics.calibration(labels, chances) if ranker.calibrated else np.nan,
        "ad_rate_auc": metrics.auc(labels, usual),
        "ad_rate_gauc": metrics.gauc(labels, usual, users),
        "ad_rate_logloss": metrics.logloss(labels, usual),
        "constant_logloss": metrics.logloss(labels, np.full(len(labels), rate)),
    }
