"""Queries and their results as arrays, on which the engine works for a whole batch at once."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from index.query.messages import Query, Record, Result
from towers.packed import END, Packed, join_texts
from towers.schema import User


class QueryBatch:
    """Row `q` of each array is `queries[q]`."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.queries = queries

    def __len__(self) -> int:
        return len(self.queries)

    @cached_property
    def users(self) -> list[User]:
        return [User(query.user, query.history, query.times, query.now) for query in self.queries]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([query.size for query in self.queries])

    def k(self) -> np.ndarray:
        return np.array([query.k for query in self.queries])

    def min_values(self) -> np.ndarray:
        return np.array([-np.inf if query.min_value is None else query.min_value for query in self.queries], np.float64)

    def caps(self) -> np.ndarray:
        """The most ads of one advertiser, or 0 for any number."""
        return np.array([min(query.per_advertiser or 0, query.k) for query in self.queries])

    def bid_weights(self, *, trained: bool) -> np.ndarray | None:
        """A `trained` score is a log-probability, so adding ln(bid) picks a ranker's candidates by expected value.

        A caller's own vector and features have no known scale.
        """
        weights = [trained and query.ranks if query.bid_weight is None else query.bid_weight for query in self.queries]
        return np.array(weights, np.float32) if any(weights) else None

    def vectors(self, dim: int) -> np.ndarray:
        """Zeros for a query that brings none."""
        zeros = bytes(4 * dim)
        return _joined((query.vector or zeros for query in self.queries), np.float32).reshape(len(self), dim)

    def features(self) -> tuple[np.ndarray, Packed, np.ndarray]:
        """The offsets, names and weights of those that the queries bring."""
        offsets = np.array([0, *accumulate(len(query.feature_weights) // 4 for query in self.queries)])
        names = _joined((query.feature_names or b"" for query in self.queries), np.uint8)
        return offsets, names, _joined((query.feature_weights for query in self.queries), np.float32)

    @cached_property
    def excluded(self) -> tuple[np.ndarray, Packed]:
        """Each excluded id's query, and the ids."""
        lists = [query.exclude for query in self.queries]
        return np.arange(len(self)).repeat([*map(len, lists)]), join_texts(lists)


class ResultBatch(NamedTuple):
    """The ads of a batch's answers. Query `q` has those from `offsets[q]` up to `offsets[q + 1]`."""

    offsets: np.ndarray
    ids: Packed
    figures: np.ndarray  # float64 [ads, figures]
    records: Sequence[Record] = ()

    def share_out(self, batch: QueryBatch, results: Sequence[Result]) -> None:
        ids, figures, width = self.ids.tobytes(), self.figures.tobytes(), 8 * self.figures.shape[1]
        text_offsets = np.append(0, np.flatnonzero(self.ids == END) + 1)[self.offsets].tolist()
        spans = zip(batch.queries, results, pairwise(self.offsets.tolist()), pairwise(text_offsets), strict=True)
        for query, result, (first, end), (first_byte, end_byte) in spans:
            result.ids = ids[first_byte:end_byte]
            result.figures = figures[first * width : end * width]
            if query.with_records:
                result.records = list(self.records[first:end])


def _joined(parts: Iterable[bytes], dtype: type) -> np.ndarray:
    return np.frombuffer(bytearray().join(parts), dtype)  # writable, so that Numba compiles one signature
