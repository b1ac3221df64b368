"""A log's impressions as the flat rows that a click model reads."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from towers.log.clicks import Clicks, Events, Joiner, spans
from towers.ranker import HISTORY
from towers.schema import Field
from towers.tables.arrays import lists_of, whole

LABEL = "\0label"  # no field has this name
HISTORY_LENGTH = 20  # of the clicks that the click model sees
_EVENTS_AT_ONCE = 16_384


class RankerRows:
    def __init__(self, joiner: Joiner, clicks: Clicks) -> None:
        self._joiner, self._clicks, schema = joiner, clicks, joiner.schema
        ad_fields = [Field(schema.ad_id, "categorical", "ad"), *schema.with_role("ad")]
        fields = {field.name: field for field in (*joiner.logged_fields, *ad_fields) if field.name != schema.user_id}
        self._adds_history = HISTORY not in fields and bool(np.diff(clicks.offsets).max() > 1)
        self.fields = (*fields.values(), *([Field(HISTORY, "history", "user")] if self._adds_history else []))
        names = {field.name for field in ad_fields}
        self._ads = joiner.ads.select([name for name in joiner.ads.column_names if name in names])
        self._ad_ids = whole(joiner.ads[schema.ad_id])

    def tables(self, events: Events, chosen: np.ndarray) -> Iterator[pa.Table]:
        """A row for each of the events with these numbers, whose ads must be known."""
        for first in range(0, len(chosen), _EVENTS_AT_ONCE):
            rows = chosen[first : first + _EVENTS_AT_ONCE]
            users, shown = self._joiner.user_columns(events.table.take(rows)), self._ads.take(events.ads[rows])
            columns = {name: table[name] for table in (users, shown) for name in table.column_names}
            if self._adds_history:
                starts, ends = self._clicks.before(events.users[rows], events.times[rows], HISTORY_LENGTH)
                columns[HISTORY] = lists_of(self._ad_ids.take(self._clicks.ads[spans(starts, ends)]), ends - starts)
            yield pa.table({**columns, LABEL: events.clicked[rows].astype(np.float32)})
