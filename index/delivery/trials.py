"""What each arm of a trial was asked, and what it earned.

An arm's users are hashed into buckets, and each arm has buckets in proportion to its share. So all buckets expect the
same traffic, and no user is in two. A *cell* is one bucket in one period, which is the time between two looks. A token
names its request's cell, so a click counts beside its request however late it comes.
"""

import bisect
import hashlib
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from index.catalog.database import Database, get_document, put_document
from index.delivery.events import Event
from index.lifecycle import Trial, read_state

BUCKETS = 200
LOOKS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # where each period ends, as a share of the trial
REQUESTS, VALUE, CLICKS, PREDICTED = FIGURES = range(4)
Additions = Mapping[tuple[int, int], Sequence[float]]
"""`FIGURES`, by the trial's id and the cell."""


def canary_buckets(share: float) -> int:
    """They come first."""
    return round(share * BUCKETS)


def periods_ended(trial: Trial, now: float) -> int:
    return bisect.bisect(LOOKS, (now - trial.started_at) / trial.seconds)


def cell_of(trial: Trial, key: str, on_canary: bool, now: float) -> int | None:
    """`key` is what picked the arm, or empty if it was drawn. None once the last period is over."""
    period = periods_ended(trial, now)
    if period == len(LOOKS):
        return None
    split = canary_buckets(trial.share)
    buckets = range(split) if on_canary else range(split, BUCKETS)
    digest = hashlib.blake2b(f"{trial.id}:{key}".encode(), digest_size=8).digest() if key else random.randbytes(8)
    return period * BUCKETS + buckets[int.from_bytes(digest) % len(buckets)]


def count_events(connection: sa.Connection, events: Sequence[Event]) -> None:
    """Of those that the ledger counts in this transaction. A click is worth its ad's bid."""
    additions: dict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0] * len(FIGURES))
    for event in events:
        served = event.served
        if served.cell and event.kind == "impression":
            additions[served.cell][PREDICTED] += served.ctr
        elif served.cell and event.kind == "click":
            additions[served.cell][CLICKS] += 1
            additions[served.cell][VALUE] += served.bid
    if additions:
        add_to_cells(connection, additions)


def add_to_cells(connection: sa.Connection, additions: Additions) -> None:
    """What is for a trial that is over is left out."""
    if not (trial := read_state(connection).running_trial):
        return
    periods: dict[int, np.ndarray] = {}
    for (trial_id, cell), figures in additions.items():
        if trial_id == trial.id:
            period, bucket = divmod(cell, BUCKETS)
            if period not in periods:
                periods[period] = _sums(connection, trial, period)
            periods[period][bucket] += figures
    for period, sums in periods.items():
        put_document(connection, _document(period), {"trial": trial.id, "sums": sums.tolist()})


def bucket_sums(database: Database, trial: Trial, periods: int) -> np.ndarray:
    """[BUCKETS, FIGURES], over the first `periods`."""
    with database.read() as connection:
        return np.sum([_sums(connection, trial, period) for period in range(periods)], axis=0)


def _sums(connection: sa.Connection, trial: Trial, period: int) -> np.ndarray:
    stored = get_document(connection, _document(period))
    return np.array(stored["sums"]) if stored and stored["trial"] == trial.id else np.zeros((BUCKETS, len(FIGURES)))


def _document(period: int) -> str:
    """Each trial writes over the last one's."""
    return f"trial_period_{period}"
