"""From rows of clicks and non-clicks to a calibrated ranker."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from towers import metrics
from towers.columns import label_column
from towers.ctr import MODELS, ClickModel, Slot, count_columns
from towers.ctr.models import Shifted
from towers.ctr.spool import Spool
from towers.ctr.trainer import Trainer
from towers.encoder import Encoder
from towers.errors import InputError
from towers.options import CPU
from towers.progress import Progress, silent
from towers.ranker import Ranker, slots_of, split_sides
from towers.ranker_files import FlatTable
from towers.schema import Field
from towers.tables import ReadOptions
from towers.tables.options import DETECT

_BUCKETS = 16
_HELD_SHARE, _MOST_HELD = 0.1, 200_000
_LEAST_GAIN = 2e-3  # of the logloss; an epoch that gains less does not put off the stop
_LONG_LOG = 50_000  # rows; from here on validation is steady enough to stop after one such epoch, and not two
_CALIBRATION_CLICKS = 2500  # so many know their own rate to 2%


@dataclass(frozen=True)
class RankerOptions:
    model: str | Callable[[Sequence[Slot]], nn.Module] = "dcnv2"  # a name, or what builds a module from the slots
    dim: int = 16
    hidden: Sequence[int] = (128, 64)
    cross_layers: int = 2
    epochs: int = 12  # at most
    seed: int = 0
    batch_size: int | None = None  # by default it grows with the log
    learning_rate: float = 3e-3  # of all but the fields' tables
    regularization: float = 1.0  # multiplies the pull of rare values towards zero
    min_count: int = 2
    max_vocabulary: int = 200_000

    def __post_init__(self) -> None:
        if not callable(self.model) and self.model not in MODELS:
            raise InputError(f"unknown ranker model {self.model!r}: use one of {', '.join(MODELS)}")
        least = {"dim": 1, "cross_layers": 0, "epochs": 1, "seed": 0, "batch_size": 2, "learning_rate": 1e-9}
        for name, bound in (least | {"regularization": 0, "min_count": 1, "max_vocabulary": 1}).items():
            value = getattr(self, name)
            if value is not None and not bound <= value < math.inf:
                raise InputError(f"the ranker setting {name} is {value}, and must be at least {bound}")
        if any(size < 1 for size in self.hidden):
            raise InputError(f"the ranker setting hidden is {list(self.hidden)}, and each size must be at least 1")


DEFAULTS = RankerOptions()


def train_flat(
    source: str | Path,
    *,
    label: str,
    ignore: Collection[str] = (),
    read_options: ReadOptions = DETECT,
    options: RankerOptions = DEFAULTS,
    device: torch.device = CPU,
    progress: Progress = silent,
    warn: Callable[[str], None] = lambda message: None,
) -> Ranker:
    """Train on one table of clicks and non-clicks, whose other columns are all fields."""
    table = FlatTable(source, label, ignore, read_options, warn)
    ranker = fit_ranker(table.fields, table.batches, table.label, options=options, device=device, progress=progress)
    ranker.report["notes"] = table.notes
    if ranker.report["sorted_by_label"]:
        warn(f"{source}: the rows are sorted by {table.label}, so validation used random rows and not the latest")
    return ranker


def fit_ranker(
    fields: Sequence[Field],
    batches: Callable[[], Iterable[pa.Table]],
    label: str,
    *,
    options: RankerOptions = DEFAULTS,
    device: torch.device = CPU,
    progress: Progress = silent,
    calibrated: bool = True,
) -> Ranker:
    """`batches` is called twice, and gives the same rows, oldest first. Memory does not grow with their number.

    Pass `calibrated=False` where the non-clicks are sampled, so that the answers do not claim to be click rates.
    """
    fields = [field for field in fields if field.role not in ("ignore", "rules_only") and field.name != label]
    if not fields:
        raise InputError(f"a ranker needs at least one field besides the label {label!r}")
    encoder = Encoder.fit(
        fields,
        _reported(batches(), "ranker: counting values", progress),
        min_count=options.min_count,
        max_vocabulary=options.max_vocabulary,
        buckets=_BUCKETS,
        learn_missing=True,
    )
    slots, (users, ads) = slots_of(encoder), split_sides(encoder)
    with Spool(count_columns(slots)) as spool, torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed)
        model, architecture = _build(encoder, options)
        for batch in _reported(batches(), "ranker: encoding", progress):
            if label not in batch.column_names:
                raise InputError(f"the rows have no label column {label!r}")
            spool.append([*users.encode_table(batch), *ads.encode_table(batch)], label_column(batch[label]))
        clicks = spool.clicks
        if not 0 < clicks < spool.rows:
            raise InputError(f"a ranker needs clicks and non-clicks, and {clicks:,} of {spool.rows:,} rows are clicks")
        if sorted_by_label := spool.is_sorted_by_label():
            spool.shuffle(np.random.default_rng(options.seed))
        model.intercept().data.fill_(math.log(clicks / (spool.rows - clicks)))
        trainer = Trainer(
            model,
            slots,
            [coder.unknown is not None for coder in encoder.coders],
            spool,
            batch_size=options.batch_size or min(max(16, int(1.5 * math.sqrt(spool.rows))), 4096),
            learning_rate=options.learning_rate,
            regularization=options.regularization,
            device=device,
        )
        held = min(int(spool.rows * _HELD_SHARE), _MOST_HELD)
        report = {"rows": spool.rows, "clicks": clicks, "sorted_by_label": sorted_by_label}
        report |= _train(trainer, spool.rows, held, options, progress)
        latest = max(held, _CALIBRATION_CLICKS * spool.rows // clicks)
        model.intercept().data += _shift(*trainer.logits(range(max(0, spool.rows - latest), spool.rows)))
        trainer.finish()
    if not all(tensor.isfinite().all() for tensor in model.parameters()):
        raise InputError(f"the ranker's training diverged: lower learning_rate from {options.learning_rate}")
    if architecture is None:
        return Ranker.from_module(encoder, model, calibrated=calibrated, report=report)
    return Ranker(encoder, model, architecture, calibrated=calibrated, report={"model": options.model, **report})


def _build(encoder: Encoder, options: RankerOptions) -> tuple[ClickModel, dict[str, Any] | None]:
    if callable(options.model):
        module = options.model(slots_of(encoder))
        Ranker.from_module(encoder, module)  # what cannot be stored is refused before the training, and not after
        return Shifted(module), None
    settings = {"dim": options.dim, "hidden": list(options.hidden)}
    if options.model in ("dcn", "dcnv2"):
        settings["cross_layers"] = options.cross_layers
    return MODELS[options.model](slots_of(encoder), **settings), {"model": options.model, "settings": settings}


def _train(trainer: Trainer, rows: int, held: int, options: RankerOptions, progress: Progress) -> dict[str, Any]:
    """Find the best epoch on the `held` latest rows, then run that epoch again with those rows in it."""
    least, last_gain, patience = math.inf, 0, 1 if rows >= _LONG_LOG else 2
    for epoch in range(1, options.epochs + 1):
        before = trainer.snapshot()
        trainer.epoch(range(rows - held), (options.seed, epoch), f"ranker: epoch {epoch}", progress)
        logits, clicked = trainer.logits(range(rows - held, rows))
        labels, chances = clicked.numpy(), logits.sigmoid().numpy()
        loss = metrics.logloss(labels, chances)
        if loss < least * (1 - _LEAST_GAIN):
            last_gain = epoch
        if epoch == 1 or loss < least:
            figures = {
                "auc": metrics.auc(labels, chances),
                "logloss": loss,
                "calibration": metrics.calibration(labels, chances),
            }
            least, best, start = loss, epoch, before
        del before
        if epoch - last_gain >= patience:
            break
    trainer.restore(start)
    trainer.epoch(range(rows), (options.seed, best), "ranker: last epoch, on all rows", progress)
    return {"epochs": best, "validation_rows": held, **metrics.figures(figures)}


def _shift(logits: Tensor, labels: Tensor) -> float:
    """What to add to the logits so that they predict as many clicks as there were, by bisection."""
    low, high = -3.0, 3.0  # a stretch of the log with no clicks at all must not silence the ranker
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (low, middle) if (logits + middle).sigmoid().sum() > labels.sum() else (middle, high)
    return (low + high) / 2


def _reported(batches: Iterable[pa.Table], stage: str, progress: Progress) -> Iterable[pa.Table]:
    done = 0
    for batch in batches:
        yield batch
        done += batch.num_rows
        progress(stage, done, 0)
