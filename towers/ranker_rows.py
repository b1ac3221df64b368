"""A log's events as the flat rows that a ranker reads."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from towers.clicks import Clicks, Events, Joiner, spans
from towers.ranker import HISTORY
from towers.schema import Field
from towers.tables.arrays import lists_of, whole

LABEL = "\0label"  # no field has this name
HISTORY_LENGTH = 20  # of the clicks that the ranker sees
NEGATIVES = 3  # drawn for each click, where a log has only clicks
MAX_SAMPLED_CLICKS = 200_000
_EVENTS_AT_ONCE = 16_384


class RankerRows:
    """With `sampled`, the log has only clicks, and each is followed by ads that were drawn to stand for non-clicks."""

    def __init__(self, joiner: Joiner, clicks: Clicks, *, seed: int) -> None:
        self._joiner, self._clicks, self._seed = joiner, clicks, seed
        schema, counts = joiner.schema, clicks.counts
        self.sampled = counts["usable_clicks"] == counts["events"] - counts["unknown_ad"]
        ad_fields = [Field(schema.ad_id, "categorical", "ad"), *schema.with_role("ad")]
        fields = {field.name: field for field in (*joiner.user_fields, *ad_fields) if field.name != schema.user_id}
        self._adds_history = HISTORY not in fields and bool(np.diff(clicks.offsets).max() > 1)
        self.fields = (*fields.values(), *([Field(HISTORY, "history", "user")] if self._adds_history else []))
        names = {field.name for field in ad_fields}
        self._ads = joiner.ads.select([name for name in joiner.ads.column_names if name in names])
        self._ad_ids = whole(joiner.ads[schema.ad_id])
        # Drawn in proportion to their clicks, popular ads would look no better than others; drawn evenly, too easy.
        self._cumulative = np.sqrt(np.bincount(clicks.ads, minlength=len(joiner.ads)) + 0.1).cumsum()
        self._share = MAX_SAMPLED_CLICKS / counts["usable_clicks"] if self.sampled else 1.0

    def expected_negatives(self, clicks: float) -> np.ndarray:
        """How often each ad would be drawn for so many clicks."""
        return NEGATIVES * clicks * np.diff(self._cumulative, prepend=0) / self._cumulative[-1]

    def tables(self, parts: Iterable[Events]) -> Iterator[pa.Table]:
        """The same parts give the same rows."""
        for events in parts:
            for table, _, _ in self.of(events, events.ads >= 0):
                yield table

    def of(self, events: Events, chosen: np.ndarray) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
        """Rows for the chosen events, whose ads must be known, with each row's user and ad."""
        random = np.random.default_rng([self._seed, events.first])
        chosen = np.flatnonzero(chosen & (random.random(len(chosen)) < self._share))
        for first in range(0, len(chosen), _EVENTS_AT_ONCE):
            rows = chosen[first : first + _EVENTS_AT_ONCE]
            ads, labels = events.ads[rows], events.clicked[rows]
            if self.sampled:
                drawn = self._cumulative.searchsorted(random.random((len(rows), NEGATIVES)) * self._cumulative[-1])
                ads, labels = np.c_[ads, drawn].ravel(), np.c_[labels, np.zeros_like(drawn)].ravel()
                rows = rows.repeat(1 + NEGATIVES)
            users, shown = self._joiner.user_columns(events.table.take(rows)), self._ads.take(ads)
            columns = {name: table[name] for table in (users, shown) for name in table.column_names}
            if self._adds_history:
                starts, ends = self._clicks.before(events.users[rows], events.times[rows], HISTORY_LENGTH)
                columns[HISTORY] = lists_of(self._ad_ids.take(self._clicks.ads[spans(starts, ends)]), ends - starts)
            yield pa.table({**columns, LABEL: labels.astype(np.float32)}), events.users[rows], ads
