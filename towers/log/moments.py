"""Events of a log, each with its user as a request would have described them just before it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from towers.log.clicks import Clicks, Joiner
from towers.log.position import is_position
from towers.schema import User
from towers.tables.arrays import whole


@dataclass(frozen=True)
class Moments:
    joiner: Joiner
    clicks: Clicks  # where histories come from
    keys: np.ndarray  # the hashes of the users
    times: np.ndarray
    columns: pa.Table  # `Joiner.own_columns` of each event
    ads: np.ndarray  # rows of the ads table
    clicked: np.ndarray

    @classmethod
    def of_clicks(cls, joiner: Joiner, clicks: Clicks, rows: np.ndarray) -> "Moments":
        keys = clicks.users[clicks.offsets.searchsorted(rows, "right") - 1]
        clicked = np.ones(len(rows), bool)
        return cls(joiner, clicks, keys, clicks.times[rows], clicks.columns(rows), clicks.ads[rows], clicked)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray | slice) -> "Moments":
        rows = np.arange(len(self))[rows]
        parts = self.keys[rows], self.times[rows], self.columns.take(rows), self.ads[rows], self.clicked[rows]
        return Moments(self.joiner, self.clicks, *parts)

    def earlier(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The span of `clicks` that holds each user's latest `limit` clicks before the moment."""
        return self.clicks.before(self.keys, self.times, limit)

    def users(self, history_length: int) -> list[User]:
        """Histories are spelled out, so take a few hundred moments at a time."""
        clicks, schema = self.clicks, self.joiner.schema
        ids, table = whole(self.joiner.ads[schema.ad_id]), self.joiner.user_columns(self.columns)
        unsent = [field.name for field in schema.fields if is_position(field) and field.name in table.column_names]
        records = table.drop_columns(unsent).to_pylist()
        records = records or [{}] * len(self)  # Arrow forgets the length of a table with no columns
        return [
            User(
                fields,
                ids.take(clicks.ads[start:end]).to_pylist(),
                clicks.times[start:end].tolist() if schema.time else (),
            )
            for fields, start, end in zip(records, *self.earlier(history_length), strict=True)
        ]
