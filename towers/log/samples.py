"""Choosing the moments of a log that models are judged on."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from towers.log.clicks import Clicks, Events, Joiner
from towers.log.moments import Moments

DRAWN = 3  # ads against each click

_SHARE = 0.1  # of the log
_FEWEST_CLICKS, _MOST_CLICKS = 500, 50_000
_FEWEST_IMPRESSIONS, _MOST_IMPRESSIONS = 2000, 500_000
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 over the golden ratio


def latest_clicks(joiner: Joiner, clicks: Clicks) -> Moments:
    """Interactions among them."""
    count = int(np.clip(_SHARE * len(clicks.ads), _FEWEST_CLICKS, _MOST_CLICKS))
    return Moments.of_clicks(joiner, clicks, np.sort(np.argsort(clicks.times, kind="stable")[-count:]))


def latest_impressions(joiner: Joiner, clicks: Clicks) -> Moments:
    """From a log in any order, in bounded memory. A log of clicks alone has none.

    If the latest all have one label, as where the log is sorted by it or has stopped recording clicks, they say nothing
    of click rates, and a sample of the whole log takes their place.
    """
    none, total = Moments.of_clicks(joiner, clicks, np.empty(0, np.int64)), clicks.counts["impressions"]
    if not clicks.counts["non_clicks"]:
        return none
    count = int(np.clip(_SHARE * total, _FEWEST_IMPRESSIONS, _MOST_IMPRESSIONS))
    parts = [none]
    for part in _impressions(joiner, clicks, 1):
        parts.append(part)
        if sum(map(len, parts)) > 2 * count:
            parts = [_latest(parts, count)]
    latest = _latest(parts, count)
    if 0 < latest.clicked.sum() < len(latest):
        return latest
    return joined([none, *_impressions(joiner, clicks, count / total)])


def with_drawn_ads(moments: Moments, clicks: Clicks) -> Moments:
    """Each click, and ads that stand for non-clicks. They give an AUC, and no click rates."""
    shares = drawing_shares(clicks, len(moments.joiner.ads))
    drawn = np.random.default_rng(0).choice(len(shares), (len(moments), DRAWN), p=shares)
    rows, turns = np.divmod(np.arange(len(moments) * (1 + DRAWN)), 1 + DRAWN)
    return dataclasses.replace(moments[rows], ads=np.c_[moments.ads, drawn].ravel(), clicked=turns == 0)


def drawing_shares(clicks: Clicks, ads: int) -> np.ndarray:
    """Drawn in proportion to their clicks, popular ads would look no better than others; drawn evenly, too easy."""
    weights = np.sqrt(np.bincount(clicks.ads, minlength=ads) + 0.1)
    return weights / weights.sum()


def moments_of(joiner: Joiner, clicks: Clicks, events: Events, rows: np.ndarray) -> Moments:
    columns = joiner.own_columns(events.table)
    if not columns.num_columns:  # Arrow forgets the length of a table with no columns
        columns = pa.table({joiner.schema.user_id: pa.nulls(len(events.ads), pa.string())})
    return Moments(joiner, clicks, events.users, events.times, columns, events.ads, events.clicked)[rows]


def joined(parts: Sequence[Moments]) -> Moments:
    """Of one log. A part may lack columns that another has."""
    keys, times, ads, clicked = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("keys", "times", "ads", "clicked")
    )
    columns = pa.concat_tables([part.columns for part in parts], promote_options="default")
    return Moments(parts[0].joiner, parts[0].clicks, keys, times, columns, ads, clicked)


def _impressions(joiner: Joiner, clicks: Clicks, share: float) -> Iterator[Moments]:
    random = np.random.default_rng(0)
    for events in joiner.events():
        kept = (events.ads >= 0) & (random.random(len(events.ads)) < share)
        yield moments_of(joiner, clicks, events, np.flatnonzero(kept))


def _latest(parts: Sequence[Moments], count: int) -> Moments:
    """A hash decides among equal times, since one day of a log may be sorted by its label."""
    moments = joined(parts)
    lots = (moments.keys + moments.ads.astype(np.uint64)) * _SCRAMBLE
    return moments[np.sort(np.lexsort((lots, moments.times))[-count:])]
