"""How often the sequential test calls a canary worse, better or miscalibrated, in trials on simulated traffic."""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np

from benchmarks.report import publish
from index.delivery.sequential import Verdict, look
from index.delivery.trials import BUCKETS, LOOKS
from kernels.device import CPU
from scheduler.rebuilds.schedule import Rebuilds

SETTINGS = Rebuilds()
_REQUESTS_A_USER = 10
_CLICKS_A_REQUEST = 0.1
_MEDIAN_DELAY_SECONDS = 30
_LARGE_BIDS, _LARGE_FACTOR = 0.001, 20


class Canary(NamedTuple):
    clicks: float  # as a multiple of the active generation's
    calibration: float = 1.0


CANARIES = {
    "10% worse": Canary(0.9),
    "10% better": Canary(1.1),
    "equal": Canary(1.0),
    "equal, but predicts 30% too many clicks": Canary(1.0, 1.3),
}


def trial(canary: Canary, requests: int, seed: int) -> tuple[Verdict, int]:
    """The verdict and the number of its look.

    Users differ widely in how often they ask and click, and keep their habits. Bids are log-normal, with a few far
    larger. A click's delay is log-normal too, and one in fifty comes after the wait.
    """
    random, users = np.random.default_rng(seed), requests // _REQUESTS_A_USER
    activity = random.lognormal(0, 1.25, users)
    buckets = random.integers(BUCKETS, size=users)
    on_canary = buckets < SETTINGS.canary_share * BUCKETS
    rates = _CLICKS_A_REQUEST * random.gamma(2, 0.5, users) * np.where(on_canary, canary.clicks, 1)
    predicted = _CLICKS_A_REQUEST * np.where(on_canary, canary.clicks * canary.calibration, 1)
    sums = np.zeros((BUCKETS, 4))
    waiting = np.empty((0, 3))  # each click's bucket, bid and time of arrival
    for number, (start, end) in enumerate(zip((0, *LOOKS), LOOKS, strict=False), 1):
        asked = random.poisson(activity * (requests * (end - start) / activity.sum()))
        clicked = np.repeat(np.arange(BUCKETS), random.poisson(np.bincount(buckets, asked * rates, BUCKETS)))
        count = len(clicked)
        bids = random.lognormal(0, 0.75, count) * np.where(random.random(count) < _LARGE_BIDS, _LARGE_FACTOR, 1)
        delays = random.lognormal(np.log(_MEDIAN_DELAY_SECONDS), 2, count)
        arrivals = random.uniform(start, end, count) * SETTINGS.canary_seconds + delays
        waiting = np.concatenate([waiting, np.column_stack([clicked, bids, arrivals])])
        has_come = waiting[:, 2] <= end * SETTINGS.canary_seconds + SETTINGS.click_wait_seconds
        come, waiting = waiting[has_come], waiting[~has_come]
        terms = [(buckets, asked), (come[:, 0], come[:, 1]), (come[:, 0], None), (buckets, asked * predicted)]
        sums += np.column_stack([np.bincount(rows.astype(int), weights, BUCKETS) for rows, weights in terms])
        verdict = look(sums, SETTINGS.canary_share, last=number == len(LOOKS)).verdict
        if verdict != "undecided":
            break
    return verdict, number


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks releases", description=__doc__)
    parser.add_argument(
        "--requests", type=int, nargs="+", default=[1_000_000, 100_000, 10_000, 100], help="in one trial"
    )
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args(arguments)
    rows = []
    for requests in options.requests:
        for name, canary in CANARIES.items():
            verdicts, looks = zip(*(trial(canary, requests, seed) for seed in range(options.trials)), strict=True)
            counts = Counter(verdicts)
            seconds = np.median([LOOKS[number - 1] for number in looks]) * SETTINGS.canary_seconds
            rows.append(
                {"requests": requests, "canary": name}
                | {
                    verdict: counts[verdict]
                    for verdict in ("worse", "miscalibrated", "doubtful", "better", "undecided")
                }
                | {"median hours": float(seconds + SETTINGS.click_wait_seconds) / 3600}
            )
    publish("releases", rows, CPU)
