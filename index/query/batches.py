"""Queries and their results as arrays, on which the engine works for a whole batch at once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from index.query.messages import RECORD_TEXTS, Query, Result
from index.rules.filter_batch import FilterBatch
from towers.names import Wanted
from towers.packed import END, Packed, joined_array
from towers.users import Users


class QueryBatch:
    """Row `q` of each array is `queries[q]`."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.queries = queries
        self.sizes = np.array([query.size for query in queries])
        self.filtered = any(query.filter for query in queries)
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

    def auction_terms(self) -> np.ndarray:
        """As `kernels.auction` takes them."""
        return np.array([query.auction_terms for query in self.queries], np.float64)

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
    records: Packed  # empty if no query wants them

    def share_out(self, batch: QueryBatch, results: Sequence[Result]) -> None:
        offsets = np.array([0, *accumulate(self.counts.tolist())])
        ids = _pieces(self.ids, _text_starts(self.ids)[offsets])
        figures = _pieces(self.figures, offsets * (8 * self.figures.shape[1]))
        for result, own_ids, own_figures in zip(results, ids, figures, strict=True):
            result.ids, result.figures = own_ids, own_figures
        if len(self.records):
            records = _pieces(self.records, _text_starts(self.records)[offsets * RECORD_TEXTS])
            for query, result, own in zip(batch.queries, results, records, strict=True):
                result.records = own if query.with_records else b""


def _text_starts(texts: Packed) -> np.ndarray:
    return np.concatenate([[0], (texts == END).nonzero()[0] + 1])


def _pieces(array: np.ndarray, byte_offsets: np.ndarray) -> list[bytes]:
    whole = array.tobytes()
    return [whole[first:end] for first, end in pairwise(byte_offsets.tolist())]
