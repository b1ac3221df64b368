"""Where a log of impressions is cut in two, and whether all of it is impressions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from towers.errors import InputError
from towers.log.clicks import Clicks, Events

_MOST_SAMPLED = 2_000_000
_HELD_SHARES = (0.2, 0.5)  # of the impressions: the least, and the most
_ENOUGH_CLICKS, _MOST_CLICKS, _MOST_HELD = 500, 8000, 500_000
_LONG_RUN, _UNLIKELY, _RUNS_SHARE = 50, 1e-12, 0.1


class Sample(NamedTuple):
    """Evenly spaced impressions, by time and then by user."""

    times: np.ndarray
    users: np.ndarray
    clicked: np.ndarray
    stride: int

    @classmethod
    def of(cls, impressions: Iterable[Events], count: int) -> "Sample":
        stride = -(-count // _MOST_SAMPLED)
        parts = [[each[::stride].copy() for each in (part.times, part.users, part.clicked)] for part in impressions]
        times, users, clicked = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((users, times))
        return cls(times[order], users[order], clicked[order], stride)

    @property
    def clicks(self) -> int:
        """In the whole log, and at least 1."""
        return max(int(self.clicked.sum()), 1) * self.stride


class Cut(NamedTuple):
    """Later events are held out. At this very time, which may be most of a log of dates, the user decides."""

    time: float
    user: int

    def holds(self, times: np.ndarray, users: np.ndarray) -> np.ndarray:
        return (times > self.time) | ((times == self.time) & (users >= self.user))

    def ends(self, clicks: Clicks) -> np.ndarray:
        """Each user's first held click."""
        times = np.where(clicks.users >= self.user, self.time, np.nextafter(self.time, np.inf))
        return clicks.before(clicks.users, times, 0)[1]


NO_CUT = Cut(math.inf, 0)


def find_cut(sample: Sample, all_clicks: int) -> Cut:
    """More is held out where the impressions have few clicks, or where interactions do most of the teaching.

    A log too short to have clicks and non-clicks on both sides is not cut.
    """
    share = np.clip(max(_ENOUGH_CLICKS, 0.1 * all_clicks) / sample.clicks, *_HELD_SHARES)
    cut = _latest(sample, share)
    held = cut.holds(sample.times, sample.users)
    return cut if all(0 < side.sum() < len(side) for side in (sample.clicked[held], sample.clicked[~held])) else NO_CUT


def find_recent(sample: Sample) -> Cut:
    """As many of the latest impressions as are worth scoring. The held ones are among them."""
    return _latest(sample, 1.0)


def _latest(sample: Sample, share: float) -> Cut:
    size = len(sample.times)
    share = min(share, _MOST_CLICKS / sample.clicks, _MOST_HELD / (size * sample.stride))
    first = int((1 - share) * size)
    return Cut(float(sample.times[first]), int(sample.users[first]))


def refuse_organic(sample: Sample) -> None:
    """Stop where many of the clicks lie in stretches of time with no non-click, too long for the others' click rate.

    Rows of one time are one stretch, since their order says nothing.
    """
    starts = np.flatnonzero(np.r_[True, sample.times[1:] != sample.times[:-1]])
    sizes = np.diff(starts, append=len(sample.times))
    pure = np.logical_and.reduceat(sample.clicked, starts)
    runs = np.bincount((~pure).cumsum(), sizes * pure)
    clicks, long = int(sample.clicked.sum()), runs[runs >= _LONG_RUN].sum()
    rate = (clicks - long + 1) / (len(sample.times) - long + 2)
    organic = int(runs[runs >= max(_LONG_RUN, math.log(_UNLIKELY) / math.log(rate))].sum())
    if organic > _RUNS_SHARE * clicks:
        raise InputError(
            f"{organic * sample.stride:,} of the events' {clicks * sample.stride:,} clicks come in long stretches with "
            f"no non-click, while the other events have a click rate of {rate:.1%}. Click rates learned from both "
            "would be false. If those rows are organic, such as purchases, or were logged without their impressions, "
            "give them in a file of their own with --interactions (sources.interactions). If the file is sorted by "
            "its label, give it a column of times"
        )
