"""Queries and their results as arrays, on which the engine works for a whole batch at once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from index.query.messages import Query, Result
from index.rules.filter_batch import FilterBatch
from towers.names import Wanted
from towers.packed import END, Packed, join_texts, joined_array
from towers.users import Users


class QueryBatch:
    """Row `q` of each array is `queries[q]`."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.queries = queries
        self.sizes = np.array([query.size for query in queries])
        self.filtered = any(query.filter for query in queries)
        self.reserves = (
            np.array([query.reserve for query in queries]) if any(query.reserve for query in queries) else None
        )
        self.partial = [number for number, query in enumerate(queries) if query.partial]
        self.excluded_ids = Wanted.of(joined_array([query.exclude for query in queries], np.uint8))
        self.excluders = np.arange(len(queries)).repeat([query.exclude.count(END) for query in queries])
        self.users = Users(
            [query.user for query in queries],
            np.array([0, *accumulate(len(query.times) // 8 for query in queries)]),
            joined_array([query.history for query in queries], np.uint8),
            joined_array([query.times for query in queries], np.float64),
            np.array([query.now for query in queries], np.float64),
        )

    def __len__(self) -> int:
        return len(self.queries)

    @cached_property
    def filters(self) -> FilterBatch:
        return FilterBatch([query.filter for query in self.queries])

    @cached_property
    def exhausted(self) -> tuple[np.ndarray, Wanted] | None:
        """The campaigns of which each user may see no more, after each query's offset among them. None if none."""
        lists = [
            [key for key, left in own.items() if left <= 0] if (own := query.impressions_left) else ()
            for query in self.queries
        ]
        return (np.array([0, *accumulate(map(len, lists))]), Wanted.of(join_texts(lists))) if any(lists) else None

    def bid_weights(self, *, trained: bool) -> np.ndarray | None:
        """A `trained` score is a log-probability, so adding ln(bid) picks a ranker's candidates by expected value.

        A caller's own vector and features have no known scale.
        """
        weights = [trained and query.ranks if query.bid_weight is None else query.bid_weight for query in self.queries]
        return np.array(weights, np.float32) if any(weights) else None

    def vectors(self, dim: int) -> np.ndarray:
        """Zeros for a query that brings none."""
        zeros = bytes(4 * dim)
        return joined_array([query.vector or zeros for query in self.queries], np.float32).reshape(len(self), dim)

    def features(self) -> tuple[np.ndarray, Packed, np.ndarray]:
        """The offsets, names and weights of those that the queries bring."""
        offsets = np.array([0, *accumulate(len(query.feature_weights) // 4 for query in self.queries)])
        names = joined_array([query.feature_names or b"" for query in self.queries], np.uint8)
        return offsets, names, joined_array([query.feature_weights for query in self.queries], np.float32)


class ResultBatch(NamedTuple):
    """The ads of a batch's answers, one query's after another's."""

    counts: np.ndarray
    ids: Packed
    figures: np.ndarray  # float64 [ads, figures]
    fields: Packed  # this and the next are empty if no query wants them
    owners: Packed

    def share_out(self, batch: QueryBatch, results: Sequence[Result]) -> None:
        offsets = np.array([0, *accumulate(self.counts.tolist())])
        ids = _pieces(self.ids, _text_starts(self.ids)[offsets])
        figures = _pieces(self.figures, offsets * (8 * self.figures.shape[1]))
        fields, owners = (
            _pieces(texts, _text_starts(texts)[offsets * each]) if len(texts) else [b""] * len(batch)
            for texts, each in ((self.fields, 1), (self.owners, 2))
        )
        for number, (query, result) in enumerate(zip(batch.queries, results, strict=True)):
            result.ids, result.figures = ids[number], figures[number]
            result.fields = fields[number] if query.with_fields else b""
            result.owners = owners[number] if query.with_fields or query.ranks else b""


def _text_starts(texts: Packed) -> np.ndarray:
    return np.concatenate([[0], (texts == END).nonzero()[0] + 1])


def _pieces(array: np.ndarray, byte_offsets: np.ndarray) -> list[bytes]:
    whole = array.tobytes()
    return [whole[first:end] for first, end in pairwise(byte_offsets.tolist())]
