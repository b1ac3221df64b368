"""What a click history says about each feature. Training and a CPU's serving share `tally_user`.

`kernels/user_tower/tower.cu` is its twin for GPUs, and repeats the constants.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float32, uint64

from kernels.jit import jit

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
COLUMNS = 17

# The gate reads log(count + floor) - centre. Like the half-lives, these are part of the stored format.
FLOORS = np.array([0.05] * 6 + [0.01] * 3 + [0.5, 0.5, 1, 1, 1, 1, 1, 5], np.float32)
CENTRES = np.array([-1.5] * 6 + [-3] * 3 + [0.5, 0.5, 2.5, 3, 4, 1, 0, 4], np.float32)
_FAINTEST = 30.0  # halvings; fading stops here, clear of subnormal numbers, which are slow
_FADES = np.exp2(-(np.arange(1024)[:, None] / CLICK_HALF_LIVES).clip(max=_FAINTEST)).astype(np.float32)
_LONGEST_HOURS = 1e5
_SLOT_BITS = 13  # of the table that finds a feature's entry, which is at most a quarter full


class Links(NamedTuple):
    """What is known of each ad, as compressed rows: its features, and its neighbours with their weights."""

    feature_offsets: np.ndarray
    features: np.ndarray
    neighbour_offsets: np.ndarray  # may hold several tables, one after another
    neighbours: np.ndarray  # an ad's number is also the number of its id feature
    neighbour_weights: np.ndarray
    reach: np.ndarray  # of each feature


class Histories(NamedTuple):
    """User `u` clicked `ads[starts[u]:ends[u]]`, oldest first. Unknown times are not finite.

    An ad is unknown if its number is negative, or past the last ad's.
    """

    ads: np.ndarray
    times: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    nows: np.ndarray  # NaN means the time of the latest click
    longest_pauses: np.ndarray  # the most seconds from the latest click to now; a negative number hides all times
    tables: np.ndarray | None = None  # where each user's table starts in `Links.neighbour_offsets`, if it has several


class Latest(NamedTuple):
    """User `u` clicked the known `ads` from `offsets[u]` up to `offsets[u + 1]`, newest first."""

    offsets: np.ndarray
    ads: np.ndarray
    hours: np.ndarray  # since each click
    pauses: np.ndarray  # each user's hours since the latest click, or -1 if their hours mean nothing


class Tallies(NamedTuple):
    offsets: np.ndarray  # [users + 1]
    features: np.ndarray  # [entries], distinct within a user
    counts: np.ndarray  # [entries, COLUMNS]
    totals: np.ndarray  # [users, PACES]: the fading count of all clicks


def tally(histories: Histories, links: Links) -> Tallies:
    users = len(histories.starts)
    offsets, totals = np.zeros(users + 1, np.int64), np.empty((users, PACES), np.float32)
    room = users * MAX_FEATURES + 1
    features, counts = np.empty(room, np.int64), np.empty((room, COLUMNS), np.float32)
    tables = np.zeros(users, np.int64) if histories.tables is None else histories.tables
    _tally(newest_first(histories, links), tables, links, offsets, features, counts, totals)
    return Tallies(offsets, features[: offsets[-1]], counts[: offsets[-1]], totals)


def newest_first(histories: Histories, links: Links) -> Latest:
    return Latest._make(_newest_first(*histories[:-1], len(links.feature_offsets) - 1))


@jit(nogil=True)
def _tally(latest, tables, links, offsets, features, counts, totals):  # type: ignore[no-untyped-def]
    for user in range(len(totals)):
        first = offsets[user]
        _, size = tally_user(latest, user, tables[user], links, features[first:], counts[first:], totals[user])
        offsets[user + 1] = first + size


@jit(nogil=True)
def tally_user(latest, user, table, links, features, counts, totals):  # type: ignore[no-untyped-def]
    """Fill the start of `features` and `counts`, and `totals`, for one user.

    Gives the number of clicked features, which come first, and of all entries. Both arrays need room for one entry more
    than `MAX_FEATURES`: what does not fit is counted there, and forgotten.
    """
    first, end, pause = latest.offsets[user], latest.offsets[user + 1], latest.pauses[user]
    ads, hours, timed = latest.ads[first:end], latest.hours[first:end], pause >= 0
    clicked, starts = _gather(links.feature_offsets, links.features, ads)
    sources = ads[:NEIGHBOUR_SOURCES] + table
    near, near_starts = _gather(links.neighbour_offsets, links.neighbours, sources)
    closeness, _ = _gather(links.neighbour_offsets, links.neighbour_weights, sources)

    slots = np.zeros(1 << _SLOT_BITS, np.uint16)
    own = _enter(clicked, slots, features, 0, MAX_FEATURES)
    size = _enter(near, slots, features, own, min(own + MAX_NEIGHBOURS, MAX_FEATURES))
    counts[: size + 1].reshape(-1)[:] = 0
    _count_clicks(clicked, starts, hours, timed, counts[: own + 1], totals)
    for since in range(len(sources)):
        fast, middle, slow = _FADES[since, 0], _FADES[since, 1], _FADES[since, 2]
        for link in range(uint64(near_starts[since]), uint64(near_starts[since + 1])):
            entry, weight = uint64(near[link]), closeness[link]
            counts[entry, NEAR] += fast * weight
            counts[entry, NEAR + 1] += middle * weight
            counts[entry, NEAR + 2] += slow * weight
    reach = links.reach
    for entry in range(size):
        counts[entry, LENGTH], counts[entry, PAUSE] = len(ads), max(pause, 0)
        counts[entry, TIMED], counts[entry, REACH] = timed, reach[uint64(features[entry])]
    return own, size


@jit()  # it keeps the GIL, which takes longer to win back than this runs
def _newest_first(all_ads, times, starts, ends, nows, longest_pauses, known_ads):  # type: ignore[no-untyped-def]
    offsets, pauses, room, filled = np.zeros(len(starts) + 1, np.int64), np.empty(len(starts)), 0, 0
    for user in range(len(starts)):
        room += ends[user] - starts[user]
    ads, hours = np.empty(room, np.int64), np.empty(room)
    for user in range(len(starts)):
        latest = -math.inf
        for click in range(ends[user] - 1, starts[user] - 1, -1):
            if 0 <= all_ads[click] < known_ads:
                ads[filled], hours[filled], filled = all_ads[click], times[click], filled + 1
                if math.isfinite(times[click]) and times[click] > latest:
                    latest = times[click]
        timed = math.isfinite(latest) and longest_pauses[user] >= 0
        age = pause = min(nows[user] - latest, longest_pauses[user]) / 3600 if timed and nows[user] > latest else 0.0
        for click in range(offsets[user], filled):
            if timed and math.isfinite(hours[click]):
                age = min(pause + (latest - hours[click]) / 3600, _LONGEST_HOURS)
            hours[click] = age
        offsets[user + 1], pauses[user] = filled, pause if timed else -1
    return offsets, ads[:filled], hours[:filled], pauses


@jit(nogil=True)
def _gather(offsets: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These compressed rows end to end, and where each starts. Done apart from their use, the cache misses overlap."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for place in range(len(rows)):
        starts[place + 1] = starts[place] + offsets[rows[place] + 1] - offsets[rows[place]]
    gathered = np.empty(starts[-1], values.dtype)
    for place in range(len(rows)):
        source, target = uint64(offsets[rows[place]]), uint64(starts[place])
        for step in range(uint64(starts[place + 1] - starts[place])):
            gathered[target + step] = values[source + step]
    return gathered, starts


@jit(nogil=True)
def _enter(found: np.ndarray, slots: np.ndarray, features: np.ndarray, size: int, room: int) -> int:
    """Turn each feature into its entry's number, adding entries while there is room. Gives the new size.

    A slot holds one more than an entry's number. Whether a feature is new cannot be predicted, so it is no branch.
    """
    for link in range(len(found)):
        feature = found[link]
        features[uint64(size)] = feature
        slot = uint64(feature * 2654435761 & 0xFFFFFFFF) >> uint64(32 - _SLOT_BITS)
        while True:
            held = np.int64(slots[slot])
            entry = held - 1 + (size + 1) * (held == 0)
            if features[uint64(entry)] == feature:
                break
            slot = (slot + uint64(1)) & uint64(len(slots) - 1)
        found[link], slots[slot] = entry, (entry + 1) * (entry < room)
        size = min(size + (entry == size), room)
    return size


@jit(nogil=True)
def _count_clicks(entries, starts, hours, timed, counts, totals):  # type: ignore[no-untyped-def]
    visited, faded_to, one = np.full(len(counts), -1.0), -1.0, float32(1)
    day = days = weeks = float32(0)
    totals[:] = 0
    for since in range(len(hours)):
        age, step = hours[since], min(since, len(_FADES) - 1)
        if timed and age != faded_to:
            faded_to = age
            day = float32(np.exp2(-min(age / HOUR_HALF_LIVES[0], _FAINTEST)))
            days = float32(np.exp2(-min(age / HOUR_HALF_LIVES[1], _FAINTEST)))
            weeks = float32(np.exp2(-min(age / HOUR_HALF_LIVES[2], _FAINTEST)))
        fades, moment = (_FADES[step, 0], _FADES[step, 1], _FADES[step, 2]), age if timed else float(since)
        for pace in range(PACES):
            totals[pace] += fades[pace]
        for link in range(uint64(starts[since]), uint64(starts[since + 1])):
            entry = uint64(entries[link])
            first = one - min(counts[entry, COUNT], one)
            counts[entry, CLICKS_SINCE] += first * float32(since)
            counts[entry, HOURS_SINCE] += first * float32(age)
            counts[entry, COUNT] += one
            counts[entry, VISITS] += float32(visited[entry] != moment)
            visited[entry] = moment
            for pace in range(PACES):
                counts[entry, RECENT + pace] += fades[pace]
            counts[entry, FRESH] += day
            counts[entry, FRESH + 1] += days
            counts[entry, FRESH + 2] += weeks
