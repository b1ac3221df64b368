"""A log cut in two: the earlier events to learn from, and the later ones to be judged on."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from towers.errors import InputError
from towers.log import Log
from towers.log.clicks import Clicks, Events, Joiner, read_clicks
from towers.log.moments import Moments
from towers.log.samples import joined, moments_of
from towers.names import places_in
from towers.progress import Progress, silent
from towers.retrieval import RetrievalModel
from towers.retrieval.quality import Scorer, full_scores, incidence, judge, most_users
from towers.schema import User
from towers.tables.arrays import whole

Split = Literal["user", "time"]
"""Hold out the last fifth of each user's events, or all events from the moment that leaves a fifth."""

_TRAINING_SHARE = 0.8
_MOST_HELD = 0.4  # a split by user that takes more than this has too many users with one or two events
_MOST_EVENTS, _MOST_CLICKS = 100_000, 10_000  # of the later ones that are given as moments


class Holdout:
    """Judges scores for the users with a later click. Unless repeats are kept, an ad that a user has already met is
    neither offered nor counted. The split needs every event's keys in memory: about 50 bytes an event.

    `held` has an entry for each event, and then for each interaction. Where a log has both, the events decide the
    split. No interaction is learned that is as late as a held-out event: of its user, or in a split by time of anyone.
    """

    def __init__(
        self, log: Log, *, split: Split = "user", keep_repeats: bool = False, progress: Progress = silent
    ) -> None:
        if split not in ("user", "time"):
            raise InputError(f"unknown split {split!r}: use user or time")
        self.joiner = Joiner(log)
        parts = [_keys(part) for part in self.joiner.events()]
        self._events = sum(len(keys[0]) for keys in parts)
        parts += map(_keys, self.joiner.interactions())
        if not parts:
            raise InputError("there are no events to evaluate on")
        users, ads, times, clicked = map(np.concatenate, zip(*parts, strict=True))
        del parts
        self.split, self.held = _split(users, times, self._events or len(users), split)
        self.earlier = dataclasses.replace(
            log,
            events=lambda: self._earlier(self.joiner.events(), 0),
            interactions=log.interactions and (lambda: self._earlier(self.joiner.interactions(), self._events)),
        )
        self.clicks = read_clicks(Joiner(self.earlier), progress)

        shown = np.flatnonzero((self.held & (ads >= 0))[: self._events])
        self._later_events = shown[np.argsort(users[shown], kind="stable")[:_MOST_EVENTS]]  # whole users, for GAUC
        known = (~self.held & (ads >= 0))[: self._events]
        self.ad_impressions, self.ad_clicks = (
            np.bincount(ads[: self._events][rows], minlength=len(self.joiner.ads))
            for rows in (known, known & clicked[: self._events])
        )

        later = np.flatnonzero(self.held & clicked & (ads >= 0))
        self._later_clicks = np.random.default_rng(0).permutation(later)[:_MOST_CLICKS]
        later = later[np.argsort(times[later], kind="stable")]
        judged, firsts = np.unique(users[later], return_index=True)
        # Hashes are in no meaningful order, so every n-th is a fair sample.
        step = -(-len(judged) // most_users(len(self.joiner.ads))) or 1
        judged, firsts = judged[::step], later[firsts[::step]]
        rows, shape = places_in(judged, users), (len(judged), len(self.joiner.ads))
        wanted = incidence(rows[later], ads[later], shape).astype(bool)
        met = incidence(rows[~self.held], ads[~self.held], shape).astype(bool)
        self.repeat_share = float(wanted.multiply(met).sum() / max(wanted.sum(), 1))
        wanted = wanted if keep_repeats else wanted > met
        kept = np.flatnonzero(np.diff(wanted.indptr))
        self.users, self._firsts = judged[kept], firsts[kept]
        self._wanted, self._barred = wanted[kept], None if keep_repeats else met[kept]
        self.own_clicks = incidence(
            places_in(self.users, self.clicks.users)[self.clicks.owners()], self.clicks.ads, self._wanted.shape
        )

    def judge(self, scorer: Scorer) -> dict[str, float]:
        return judge(scorer, self._wanted, self._barred)

    def moments(self, clicks: Clicks) -> tuple[Moments, Moments]:
        """Samples of the later events, and of the later clicks and interactions, with histories from `clicks`."""
        samples: tuple[list[Moments], list[Moments]] = [], []
        for first, part in self._parts():
            for sample, rows in zip(samples, (self._later_events, self._later_clicks), strict=True):
                inside = rows[(rows >= first) & (rows < first + len(part.ads))]
                sample.append(moments_of(self.joiner, clicks, part, np.sort(inside) - first))
        return joined(samples[0]), joined(samples[1])

    def popularity(self) -> Scorer:
        counts = np.bincount(self.clicks.ads, minlength=len(self.joiner.ads)).astype(np.float32)
        return lambda rows: np.tile(counts, (rows.stop - rows.start, 1))

    def most_clicked(self) -> Scorer:
        """Each user's own most clicked ads, with popularity to break ties and to fill the list."""
        popular = self.popularity()(slice(0, 1))
        return lambda rows: self.own_clicks[rows].toarray() + popular / (popular.max() + 1)

    def model(self, model: RetrievalModel) -> Scorer:
        """The model as a server would use it, with no click later than the split."""
        (vectors, matrix), clicks, fields = model.embed_ads(self.joiner.ads), self.clicks, self._fields()
        starts, ends = clicks.before(self.users, np.full(len(self.users), np.inf), model.history_length)
        ids = whole(self.joiner.ads[self.joiner.schema.ad_id])

        def user(row: int) -> User:
            span = slice(starts[row], ends[row])
            return User(fields[row], ids.take(clicks.ads[span]).to_pylist(), clicks.times[span].tolist())

        return lambda rows: full_scores(model.embed_users([*map(user, range(rows.start, rows.stop))]), vectors, matrix)

    def _fields(self) -> dict[int, dict[str, object]]:
        """Each judged user's profile, and the context of their first later click."""
        fields: dict[int, dict[str, object]] = {}
        for first, part in self._parts():
            rows = np.flatnonzero((self._firsts >= first) & (self._firsts < first + len(part.ads)))
            columns = moments_of(self.joiner, self.clicks, part, self._firsts[rows] - first).columns
            fields.update(zip(rows.tolist(), self.joiner.user_columns(columns).to_pylist(), strict=True))
        return fields

    def _parts(self) -> Iterator[tuple[int, Events]]:
        """The events and the interactions, each part with the place in `held` where it starts."""
        yield from ((part.first, part) for part in self.joiner.events())
        yield from ((self._events + part.first, part) for part in self.joiner.interactions())

    def _earlier(self, parts: Iterable[Events], origin: int) -> Iterator[pa.Table]:
        for part in parts:
            yield part.table.filter(~self.held[origin + part.first :][: len(part.ads)])


def _keys(part: Events) -> tuple[np.ndarray, ...]:
    return part.users, part.ads, part.times, part.clicked


def _split(users: np.ndarray, times: np.ndarray, deciding: int, split: Split) -> tuple[Split, np.ndarray]:
    """The split that was possible, and the rows that it holds out. The first `deciding` rows are cut, and the rest
    follow them."""
    first, rest = slice(deciding), slice(deciding, None)
    if split == "user" and (held := _later_of_each(users[first], times[first])).mean() <= _MOST_HELD:
        cut_users, owners = np.unique(users[first][held], return_inverse=True)
        cuts = np.full(len(cut_users) + 1, np.inf)  # the last is for users with no events
        np.minimum.at(cuts, owners, times[first][held])
        return "user", np.concatenate([held, times[rest] >= cuts[places_in(cut_users, users[rest])]])
    held = _later_of_all(times[first])
    return "time", np.concatenate([held, times[rest] >= times[first][held].min()])


def _later_of_each(users: np.ndarray, times: np.ndarray) -> np.ndarray:
    order = np.lexsort((times, users))
    _, starts, sizes = np.unique(users[order], return_index=True, return_counts=True)
    held = np.empty(len(users), bool)
    held[order] = np.arange(len(users)) >= (starts + (_TRAINING_SHARE * sizes).astype(np.int64)).repeat(sizes)
    return held


def _later_of_all(times: np.ndarray) -> np.ndarray:
    """No moment is cut in two, unless most of the log shares it."""
    order, cut = np.argsort(times, kind="stable"), int(_TRAINING_SHARE * len(times))
    held = times >= times[order[cut]]
    if held.mean() > _MOST_HELD:
        held[order[:cut]] = False
    return held
