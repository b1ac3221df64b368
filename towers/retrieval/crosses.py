"""What a click history says about each feature. Training and serving both call `tally`, so they cannot disagree."""

import math
from typing import NamedTuple

import numba
import numpy as np

MAX_FEATURES = 2000
"""The most features in one user's query. Newer clicks have the first claim."""
MAX_NEIGHBOURS = 400  # of those, the ads that are there only as neighbours of clicked ones
NEIGHBOUR_SOURCES = 64  # how many of the latest clicks bring their neighbours

CLICK_HALF_LIVES = (1.5, 8.0, 40.0)
HOUR_HALF_LIVES = (24.0, 240.0, 1440.0)
PACES = len(CLICK_HALF_LIVES)

# The columns of a tally. All are positive or zero, and the gate reads their logarithms.
RECENT = 0  # a count that fades with each later click, at each pace
FRESH = 3  # a count that fades with time, at each pace
NEAR = 6  # the weight of the ad as a neighbour of recent clicks, at each pace
COUNT = 9
VISITS = 10  # distinct moments
CLICKS_SINCE = 11
HOURS_SINCE = 12
LENGTH = 13  # of the whole history
PAUSE = 14  # hours from the history's end to now
TIMED = 15
REACH = 16  # how many users have clicked the feature
COLUMNS = 17  # with the habit they make a multiple of three, as the gate on the host needs

# The gate reads log(count + floor) - centre. Like the half-lives, these are part of the stored format.
FLOORS = np.array([0.05] * 6 + [0.01] * 3 + [0.5, 0.5, 1, 1, 1, 1, 1, 5], np.float32)
CENTRES = np.array([-1.5] * 6 + [-3] * 3 + [0.5, 0.5, 2.5, 3, 4, 1, 0, 4], np.float32)
_FAINTEST = 30.0  # halvings; fading stops here, clear of subnormal numbers, which are slow
_FADES = np.exp2(-(np.arange(1024)[:, None] / CLICK_HALF_LIVES).clip(max=_FAINTEST)).astype(np.float32)
_LONGEST_HOURS = 1e5
_SLOTS = 4096  # of the table that finds a feature's row: a power of two, at most half full


class Links(NamedTuple):
    """What is known of each ad, as compressed rows: its features, and its neighbours with their weights."""

    feature_offsets: np.ndarray
    features: np.ndarray
    neighbour_offsets: np.ndarray  # may hold several tables, one after another
    neighbours: np.ndarray  # an ad's number is also the number of its id feature
    neighbour_weights: np.ndarray
    reach: np.ndarray  # of each feature


class Histories(NamedTuple):
    """User `u` clicked `ads[starts[u]:ends[u]]`, oldest first. Unknown ads are -1, and unknown times not finite."""

    ads: np.ndarray
    times: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    nows: np.ndarray  # NaN means the time of the latest click
    longest_pauses: np.ndarray  # the most seconds from the latest click to now; a negative number hides all times
    tables: np.ndarray  # where each user's table starts in `Links.neighbour_offsets`


class Tallies(NamedTuple):
    offsets: np.ndarray  # [users + 1]
    features: np.ndarray  # [entries], distinct within a user
    counts: np.ndarray  # [entries, COLUMNS]
    totals: np.ndarray  # [users, PACES]: the fading count of all clicks


def tally(histories: Histories, links: Links) -> Tallies:
    users = len(histories.starts)
    offsets, totals = np.zeros(users + 1, np.int64), np.zeros((users, PACES), np.float32)
    features, counts = np.empty(users * MAX_FEATURES, np.int64), np.empty((users * MAX_FEATURES, COLUMNS), np.float32)
    scratch = np.empty(_SLOTS, np.int16), np.empty(MAX_FEATURES)
    _tally(*histories, *links, _FADES, *scratch, offsets, features, counts, totals)
    return Tallies(offsets, features[: offsets[-1]], counts[: offsets[-1]], totals)


def gate_inputs(counts: np.ndarray) -> np.ndarray:
    """Tallies on a scale that a small network can read."""
    inputs = counts + FLOORS
    np.log(inputs, out=inputs)
    inputs -= CENTRES
    return inputs


@numba.njit(nogil=True, cache=True)
def _slot(slots: np.ndarray, features: np.ndarray, first: int, feature: int) -> int:
    """The slot that holds the feature's row, counted from `first`, or the empty one (-1) where it would go."""
    slot = (feature * 2654435761 >> 12) & (_SLOTS - 1)
    while slots[slot] >= 0 and features[first + slots[slot]] != feature:
        slot = (slot + 1) & (_SLOTS - 1)
    return slot


@numba.njit(nogil=True, cache=True)
def _tally(  # type: ignore[no-untyped-def]
    ads, times, starts, ends, nows, longest_pauses, tables,
    feature_offsets, ad_features, neighbour_offsets, neighbours, neighbour_weights, reach,
    fades, slots, visited, offsets, features, counts, totals,
):  # fmt: skip
    for user in range(len(starts)):
        first, size, length, latest = offsets[user], 0, 0, -math.inf
        for click in range(starts[user], ends[user]):
            if ads[click] >= 0:
                length += 1
                if math.isfinite(times[click]) and times[click] > latest:
                    latest = times[click]
        timed = math.isfinite(latest) and longest_pauses[user] >= 0
        pause = min(nows[user] - latest, longest_pauses[user]) / 3600 if timed and nows[user] > latest else 0.0
        for slot in range(_SLOTS):
            slots[slot] = -1

        since, hours, faded_to, day, days, weeks = 0, pause, -1.0, 0.0, 0.0, 0.0
        for click in range(ends[user] - 1, starts[user] - 1, -1):
            ad = ads[click]
            if ad < 0:
                continue
            if timed and math.isfinite(times[click]):
                hours = min(pause + (latest - times[click]) / 3600, _LONGEST_HOURS)
            if timed and hours != faded_to:
                faded_to = hours
                day = math.exp2(-min(hours / HOUR_HALF_LIVES[0], _FAINTEST))
                days = math.exp2(-min(hours / HOUR_HALF_LIVES[1], _FAINTEST))
                weeks = math.exp2(-min(hours / HOUR_HALF_LIVES[2], _FAINTEST))
            step = min(since, len(fades) - 1)
            for link in range(feature_offsets[ad], feature_offsets[ad + 1]):
                slot = _slot(slots, features, first, ad_features[link])
                if slots[slot] < 0:
                    if size == MAX_FEATURES:
                        continue
                    slots[slot], features[first + size], visited[size] = size, ad_features[link], -1.0
                    for column in range(COLUMNS):
                        counts[first + size, column] = 0.0
                    counts[first + size, CLICKS_SINCE], counts[first + size, HOURS_SINCE] = since, hours
                    size += 1
                row = first + slots[slot]
                counts[row, COUNT] += 1
                if not timed or visited[row - first] != hours:
                    counts[row, VISITS] += 1
                    visited[row - first] = hours
                for pace in range(PACES):
                    counts[row, RECENT + pace] += fades[step, pace]
                counts[row, FRESH] += day
                counts[row, FRESH + 1] += days
                counts[row, FRESH + 2] += weeks
            for pace in range(PACES):
                totals[user, pace] += fades[step, pace]
            since += 1

        since, room = 0, min(size + MAX_NEIGHBOURS, MAX_FEATURES)
        for click in range(ends[user] - 1, starts[user] - 1, -1):
            if ads[click] < 0:
                continue
            source = tables[user] + ads[click]
            for link in range(neighbour_offsets[source], neighbour_offsets[source + 1]):
                slot = _slot(slots, features, first, neighbours[link])
                if slots[slot] < 0:
                    if size == room:
                        continue
                    slots[slot], features[first + size] = size, neighbours[link]
                    for column in range(COLUMNS):
                        counts[first + size, column] = 0.0
                    size += 1
                for pace in range(PACES):
                    counts[first + slots[slot], NEAR + pace] += fades[since, pace] * neighbour_weights[link]
            since += 1
            if since == NEIGHBOUR_SOURCES:
                break

        for row in range(first, first + size):
            counts[row, LENGTH], counts[row, PAUSE] = length, pause
            counts[row, TIMED], counts[row, REACH] = timed, reach[features[row]]
        offsets[user + 1] = first + size
