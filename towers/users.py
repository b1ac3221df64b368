"""Many users at once, with their fields and clicks as arrays."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, overload

import numpy as np

from towers.flat_fields import FIGURE_BYTES, FlatFields, flatten
from towers.names import Wanted
from towers.packed import Packed, join_texts, joined_array, offsets_of, unpack_texts
from towers.schema import User


class Profiles(NamedTuple):
    """Users' `FlatFields`, one after another. User `u` has the texts from `offsets[u]` up to `offsets[u + 1]`."""

    offsets: np.ndarray
    texts: Wanted
    figures: np.ndarray  # float64 [texts, 3]
    raw: Callable[[int], Mapping[str, Any]]  # one user's fields as they were

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        flat = [*map(flatten, records)]
        return cls._joined([texts for texts, _ in flat], [figures for _, figures in flat], records.__getitem__)

    @classmethod
    def joined(cls, flat: Sequence[FlatFields]) -> Self:
        return cls._joined([own.texts for own in flat], [own.figures for own in flat], lambda user: flat[user].raw())

    @classmethod
    def _joined(cls, texts: list[bytes], figures: list[bytes], raw: Callable[[int], Mapping[str, Any]]) -> Self:
        offsets = offsets_of([len(own) // FIGURE_BYTES for own in figures])
        wanted = Wanted.of(joined_array(texts, np.uint8))
        return cls(offsets, wanted, joined_array(figures, np.float64).reshape(-1, 3), raw)

    @property
    def users(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True, eq=False)
class Users(Sequence[User]):
    """User `u` has the clicks from `offsets[u]` up to `offsets[u + 1]`, oldest first. An unknown time is NaN."""

    profiles: Profiles
    offsets: np.ndarray
    ads: Packed
    times: np.ndarray
    nows: np.ndarray

    @classmethod
    def of(cls, users: Sequence[User], most_clicks: int) -> "Users":
        """With at least the last `most_clicks` of each."""
        if type(users) is Users:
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
            Profiles.of([user.fields for user in users]),
            offsets_of(map(len, histories)),
            join_texts(histories),
            np.concatenate([np.empty(0), *times]),
            np.array([user.now for user in users], np.float64),
        )

    @cached_property
    def clicked(self) -> Wanted:
        """`ads`, hashed once for all the models that read them."""
        return Wanted.of(self.ads)

    def __len__(self) -> int:
        return len(self.nows)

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
        for number, ((first, end), now) in enumerate(zip(spans, self.nows.tolist(), strict=True)):
            yield User(self.profiles.raw(number), ads[first:end], times[first:end], None if math.isnan(now) else now)
