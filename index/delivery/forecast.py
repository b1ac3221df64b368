"""How a day's requests will fall over its hours. It goes by a zone's clock, as people do when that changes.

Once whole days are known, their mean is the forecast. Until then it is a mixture of Gaussian processes over the
logarithm of the hourly requests. Each has a likely curve as its mean, and is weighed by its fit to the hours so far.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from index.catalog.database import Database
from index.delivery.traffic import HOUR, logged_events, recent_requests

_FLAT_SHARE = 0.02  # so that no hour of the day is without budget
_PRIOR_REQUESTS = 100  # so that a handful of requests sets no shape
_LOGGED_CLOCK_HOURS = 6  # a log with fewer has dates, or the times of a batch job
_HOUR_SPREAD = 0.2  # of the logarithm of one hour's requests
_TYPICAL_SPREAD, _LOGGED_SPREAD = 0.3, 0.1  # how far a day strays from a curve, for hours on end
_LEVEL_SPREAD = 10  # nothing is assumed of how many requests a day has
_DEPTH_WEIGHTS = {0: 0.05, 1: 0.2, 2: 0.5, 3: 0.25}  # by the logarithm of the day's traffic over the night's
_ELSEWHERE, _ELSEWHERE_IF_UTC = 0.05, 0.5  # the chance that users live far from the zone. UTC may be just the default
_CAUTION = 1.25  # times a first day's later hours, since spend can catch up and cannot be taken back
_LOGGED_WEIGHT = 20  # beside 1 for all the typical curves


class _Curves(NamedTuple):
    shares: np.ndarray  # [curves, 24], by the clock
    weights: np.ndarray
    spread: float


class Forecast(NamedTuple):
    recent: Mapping[int, int]  # requests, for consecutive hours up to the last that has ended
    logged: Mapping[int, int]  # earlier events, by the hour
    this_hour: int

    @classmethod
    def read(cls, database: Database, now: float) -> "Forecast":
        recent, this_hour = recent_requests(database, now), int(now // HOUR)
        if sum(recent.values()) < _PRIOR_REQUESTS:  # someone tried the server, and its first day is still to come
            recent = dict(list(recent.items())[-23:])
        logged = logged_events(database, HOUR * min(recent, default=this_hour)) if len(recent) < 24 else {}
        return cls(recent, logged, this_hour)

    def requests(self, zone: ZoneInfo, hours: range) -> np.ndarray:
        """In each of a day's hours, up to a common factor."""
        if len(self.recent) >= 24:
            return self._from_whole_days(zone)[_clock(hours, zone)]
        expected = self._from_first_hours(zone)[_clock(hours, zone)]
        so_far = [self.recent.get(hour, 0) for hour in range(hours.start, self.this_hour)]
        return np.concatenate([so_far, [expected[len(so_far)]], _CAUTION * expected[len(so_far) + 1 :]])

    def _from_whole_days(self, zone: ZoneInfo) -> np.ndarray:
        hours = list(self.recent)[len(self.recent) % 24 :]
        clock, counts = _clock(hours, zone), [self.recent[hour] for hour in hours]
        means = np.bincount(clock, counts, 24) / np.bincount(clock, minlength=24).clip(1)
        return _shares(means * len(hours) / 24)

    def _from_first_hours(self, zone: ZoneInfo) -> np.ndarray:
        """The first hour is left out if there are others, since traffic began at some point within it."""
        families = [_typical_curves(zone), *self._logged_curves(zone)]
        hours = list(self.recent)[1:] or list(self.recent)
        counts = np.array([self.recent[hour] for hour in hours], float)
        counts += _PRIOR_REQUESTS / 24 + _FLAT_SHARE * counts.sum() / max(len(counts), 1)  # an hour may have none
        fits = [_fitted(curves, _clock(hours, zone), counts) for curves in families]
        evidence, logs = (np.concatenate(parts) for parts in zip(*fits, strict=True))
        return np.exp(np.average(logs, axis=0, weights=np.exp(evidence - evidence.max())))

    def _logged_curves(self, zone: ZoneInfo) -> list[_Curves]:
        logged = np.bincount(_clock(self.logged, zone), list(self.logged.values()), 24)
        if np.count_nonzero(logged) < _LOGGED_CLOCK_HOURS:
            return []
        return [_Curves(_shares(logged)[None], np.array([_LOGGED_WEIGHT]), _LOGGED_SPREAD)]


def _typical_curves(zone: ZoneInfo) -> _Curves:
    """Nights of each depth, at each hour."""
    elsewhere = _ELSEWHERE_IF_UTC if zone.key == "UTC" else _ELSEWHERE
    near = np.exp(20 * np.cos(2 * np.pi / 24 * np.arange(24)))  # within an hour or so
    shift_weights = (1 - elsewhere) * near / near.sum() + elsewhere / 24
    shares = [np.roll(curve, shift) for curve in map(_typical, _DEPTH_WEIGHTS) for shift in range(24)]
    return _Curves(np.array(shares), np.outer(list(_DEPTH_WEIGHTS.values()), shift_weights).ravel(), _TYPICAL_SPREAD)


def _fitted(curves: _Curves, clock: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of each curve's posterior weight, and of the requests that it then expects in each hour."""
    angles = 2 * np.pi / 24 * (np.arange(24)[:, None] - clock)
    covariance = _LEVEL_SPREAD**2 + curves.spread**2 * np.exp(2 * (np.cos(angles) - 1))  # [24, hours so far]
    known = covariance[clock] + np.diag(_HOUR_SPREAD**2 + 1 / counts)
    residuals = np.log(counts / curves.shares[:, clock])
    solved = np.linalg.solve(known, residuals.T).T
    evidence = np.log(curves.weights) - ((residuals * solved).sum(1) + np.linalg.slogdet(known)[1]) / 2
    return evidence, np.log(curves.shares) + solved @ covariance.T


def _typical(depth: float = 2) -> np.ndarray:
    """People sleep: a level day, and a dip of about seven hours whose lowest hour starts at 03:00 or 04:00."""
    night = np.exp(2 * (np.cos(2 * np.pi / 24 * (np.arange(24) - 3.5)) - 1))
    requests = np.exp(-depth * night)
    return requests / requests.sum()


def _shares(counts: np.ndarray) -> np.ndarray:
    counts = counts + _PRIOR_REQUESTS * _typical()
    return (1 - _FLAT_SHARE) * counts / counts.sum() + _FLAT_SHARE / 24


def _clock(hours: Iterable[int], zone: ZoneInfo) -> np.ndarray:
    return np.array([datetime.fromtimestamp(hour * HOUR, zone).hour for hour in hours], int)
