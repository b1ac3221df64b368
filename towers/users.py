"""Many users at once, with their clicks as arrays."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from towers.packed import Packed, join_texts, unpack_texts
from towers.schema import User


@dataclass(frozen=True, eq=False)
class Users(Sequence[User]):
    """User `u` has the clicks from `offsets[u]` up to `offsets[u + 1]`, oldest first. An unknown time is NaN."""

    fields: Sequence[Mapping[str, Any]]
    offsets: np.ndarray
    ads: Packed
    times: np.ndarray
    nows: np.ndarray

    @classmethod
    def of(cls, users: Sequence[User], most_clicks: int) -> "Users":
        """With at least the last `most_clicks` of each."""
        if isinstance(users, Users):
            return users
        latest = slice(-most_clicks, None)
        histories = [user.history[latest] for user in users]
        times = [
            np.asarray(user.times[latest], np.float64)
            if len(user.times) == len(user.history)
            else np.full(len(own), np.nan)
            for user, own in zip(users, histories, strict=True)
        ]
        return cls(
            [user.fields for user in users],
            np.array([0, *itertools.accumulate(map(len, histories))]),
            join_texts(histories),
            np.concatenate([np.empty(0), *times]),
            np.array([user.now for user in users], np.float64),
        )

    def __len__(self) -> int:
        return len(self.fields)

    @overload
    def __getitem__(self, number: int) -> User: ...
    @overload
    def __getitem__(self, number: slice) -> list[User]: ...
    def __getitem__(self, number: int | slice) -> User | list[User]:
        if isinstance(number, slice):
            return list(self)[number]
        return next(itertools.islice(self, range(len(self))[number], None))

    def __iter__(self) -> Iterator[User]:
        ads, times = unpack_texts(self.ads), self.times.tolist()
        spans = itertools.pairwise(self.offsets.tolist())
        for fields, (first, end), now in zip(self.fields, spans, self.nows.tolist(), strict=True):
            yield User(fields, ads[first:end], times[first:end], None if math.isnan(now) else now)
