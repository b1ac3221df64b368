"""Searching a generation and its overlay as one, and reading what was found."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from index.engine.bits import read_bits, with_bits
from index.engine.eligibility import Eligibility
from index.engine.overlay import Overlay
from index.engine.segment import Segment, Terms
from index.query.batches import QueryBatch
from index.query.messages import Record
from index.search import Hits, Plan
from kernels.ranking import Encoded, gather_rows
from towers.packed import NO_TEXTS, Packed

_RECORD_COLUMNS = ("fields", "advertiser", "campaign")


class View:
    """The overlay at one moment. It is used under the overlay's lock, for one batch.

    *Places* number the segments' rows one after another, and -1 is no ad.
    """

    def __init__(self, overlay: Overlay, now: float) -> None:
        self.overlay, self.now = overlay, now
        self.segments = [overlay.base, *overlay.segments]
        self.starts = [0, *itertools.accumulate(len(segment.eligibility) for segment in self.segments)]

    def mask(self, segment: Segment, batch: QueryBatch) -> torch.Tensor:
        mask = segment.eligibility.mask(batch, self.now)
        for patch in self.overlay.patches if segment is self.overlay.base else ():
            rows = torch.arange(len(patch.rows), device=mask.device)
            own = read_bits(patch.eligibility.mask(batch, self.now), rows)
            mask = with_bits(mask, patch.rows, own | read_bits(mask, patch.rows))
        return mask

    def search(self, batch: QueryBatch, terms: Terms, plan: Plan) -> Hits:
        """Each query's best ads, on the device, with places for rows. The plans are those of the generation's own."""
        base = self.overlay.base

        def boost(segment: Segment) -> torch.Tensor | None:
            return None if terms.queries.boost_weights is None else segment.eligibility.boost()

        k, mask = max(1, min(int(batch.sizes.max()), self.starts[-1])), self.mask(base, batch)
        found = base.index.search(base.queries(terms), k, plan=plan, mask=mask, boost=boost(base))
        for segment, start in zip(self.segments[1:], self.starts[1:], strict=False):
            mask = self.mask(segment, batch)
            found = segment.index.merge_into(found, start, segment.queries(terms), mask, boost(segment))
        return found

    def places(self, ids: Packed) -> np.ndarray:
        """Of the ads whose rows are current. One that is deleted, patched or waiting has -1."""
        places = None
        for segment, start in zip(self.segments, self.starts, strict=False):
            rows = segment.eligibility.ids.find_packed(ids)
            held = np.flatnonzero(rows >= 0)
            held = held[segment.eligibility.present[rows[held]]]
            places = np.full(len(rows), -1) if places is None else places
            places[held] = start + rows[held]
        assert places is not None
        return places

    def encoded(self, ranker: str, places: torch.Tensor) -> Encoded:
        """The ranker's inputs for these ads, gathered on the device."""
        return gather_rows([segment.encoded[ranker] for segment in self.segments], places)

    def ids(self, places: np.ndarray) -> Packed:
        ids = NO_TEXTS
        for segment, start in zip(self.segments[::-1], self.starts[-2::-1], strict=True):  # the most text last
            ids = segment.eligibility.ids.take_packed(places, start, ids)
        return ids

    def bids(self, places: np.ndarray) -> np.ndarray:
        return self._gather(places, Eligibility.paced_bids, np.float64)

    def advertisers(self, places: np.ndarray) -> np.ndarray:
        return self._gather(places, lambda holder, rows: holder.advertisers[rows], np.uint64)

    def records(self, places: np.ndarray) -> Sequence[Record]:
        def read(holder: Eligibility, rows: np.ndarray) -> np.ndarray:
            columns = (holder.ads[name].take(rows).to_pylist() for name in _RECORD_COLUMNS)
            return np.fromiter(zip(*columns, strict=True), object, len(rows))

        return self._gather(places, read, object).tolist()

    def _gather(
        self, places: np.ndarray, read: Callable[[Eligibility, np.ndarray], np.ndarray], dtype: type
    ) -> np.ndarray:
        """A value for each of these ads as it is now, in any shape. Place -1 gets any value."""
        base, flat = self.overlay.base.eligibility, places.ravel()
        base_rows = np.minimum(np.maximum(flat, 0), len(base) - 1)
        values = read(base, base_rows) if len(base) else np.zeros(len(flat), dtype)
        for holder, positions, rows in self._changed(flat):
            values[positions] = read(holder, rows)
        return values.reshape(places.shape)

    def _changed(self, places: np.ndarray) -> Iterator[tuple[Eligibility, np.ndarray, np.ndarray]]:
        """Each part of the overlay that holds some of these ads, with their positions in `places` and its rows."""
        base = self.overlay.base.eligibility
        if len(self.segments) > 1 and len(newer := np.flatnonzero(places >= len(base))):
            own = places[newer]
            for segment, start, end in zip(self.segments[1:], self.starts[1:], self.starts[2:], strict=False):
                held = (own >= start) & (own < end)
                yield segment.eligibility, newer[held], own[held] - start
        if self.overlay.patches:
            moved = np.flatnonzero((places >= 0) & (places < len(base)))
            moved = moved[~base.present[places[moved]]]
            for patch in self.overlay.patches if len(moved) else ():
                rows = patch.eligibility.ids.find(base.ids.take(places[moved]))
                held = (rows >= 0) & patch.eligibility.present[rows]
                yield patch.eligibility, moved[held], rows[held]
