"""Searching a generation and its overlay as one, and reading what was found."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic_core import from_json

from index.engine.auction import Ranked
from index.engine.bits import read_bits, with_bits
from index.engine.eligibility import Audience, Eligibility
from index.engine.overlay import Overlay
from index.engine.segment import Query, Segment, join_queries
from index.search import Hits, Plan
from kernels.ranking import Encoded, gather_rows
from kernels.search.contents import plans_of
from kernels.transfer import to_host
from towers.names import NO_TEXTS, Packed

Probabilities = dict[tuple[int, ...], torch.Tensor]
"""For the queries that each ranker took: their candidates' click probabilities, one query after another."""


class Candidates(NamedTuple):
    """What one query found, on the host."""

    plan: str
    places: np.ndarray
    scores: np.ndarray  # float64
    ranked: Ranked | None


class View:
    """The overlay at one moment. It is used under the overlay's lock, for one batch.

    *Places* number the segments' rows one after another, and -1 is no ad.
    """

    def __init__(self, overlay: Overlay, now: float) -> None:
        self.overlay, self.now = overlay, now
        self.segments = [overlay.base, *overlay.segments]
        self.starts = [0, *itertools.accumulate(len(segment.eligibility) for segment in self.segments)]

    def mask(self, segment: Segment, audiences: Sequence[Audience]) -> torch.Tensor:
        mask = segment.eligibility.mask(audiences, self.now)
        for patch in self.overlay.patches if segment is self.overlay.base else ():
            own = read_bits(
                patch.eligibility.mask(audiences, self.now), torch.arange(len(patch.rows), device=mask.device)
            )
            mask = with_bits(mask, patch.rows, own | read_bits(mask, patch.rows))
        return mask

    def search(self, queries: Sequence[Query], audiences: Sequence[Audience], k: int, plan: Plan) -> Hits:
        """Each query's best ads, on the device, with places for rows. The plans are those of the generation's own."""
        joined, base = join_queries(queries), self.overlay.base

        def boost(segment: Segment) -> torch.Tensor | None:
            return None if joined.boost_weights is None else segment.eligibility.boost()

        k, mask = max(1, min(k, self.starts[-1])), self.mask(base, audiences)
        found = base.index.search(joined, k, plan=plan, mask=mask, boost=boost(base))
        for segment, start in zip(self.segments[1:], self.starts[1:], strict=False):
            own, mask = segment.queries(queries, joined), self.mask(segment, audiences)
            found = segment.index.merge_into(found, start, own, mask, boost(segment))
        return found

    def encoded(self, ranker: str, places: torch.Tensor) -> Encoded:
        """The ranker's inputs for these ads, gathered on the device."""
        return gather_rows([segment.encoded[ranker] for segment in self.segments], places)

    def read(self, found: Hits, probabilities: Probabilities) -> list[Candidates]:
        """This is where a batch waits for the device."""
        probed = () if found.scanned is None else (found.scanned,)
        places, scores, *others = to_host([found.rows, found.scores, *probabilities.values(), *probed])
        plans, scores = plans_of(others.pop().tolist() if probed else None, len(places)), scores.astype(np.float64)
        ctr: dict[int, np.ndarray] = {}
        for queries, array in zip(probabilities, others, strict=True):
            ctr.update(zip(queries, array.reshape(len(queries), -1), strict=True))
        bids, candidates = self.bids(places) if ctr else scores, []
        for query, own in enumerate(places):
            count = len(own) if own[-1] >= 0 else np.count_nonzero(own >= 0)
            hits = own[:count], scores[query, :count]
            ranked = Ranked(*hits, ctr[query][:count], bids[query, :count]) if query in ctr else None
            candidates.append(Candidates(plans[query], *hits, ranked))
        return candidates

    def ids(self, places: np.ndarray) -> Packed:
        ids = NO_TEXTS
        for segment, start in zip(self.segments[::-1], self.starts[-2::-1], strict=True):  # the most text last
            ids = segment.eligibility.ids.take_packed(places, start, ids)
        return ids

    def column(self, name: str, places: np.ndarray) -> list[Any]:
        """A stored column of these ads as they are now."""
        values = np.empty(len(places), object)
        for eligibility, positions, rows in self._holders(places):
            values[positions] = eligibility.ads[name].take(rows).to_pylist()
        return values.tolist()

    def bids(self, places: np.ndarray) -> np.ndarray:
        """Of any shape. Place -1 gets any number."""
        if len(self.segments) == 1 and not self.overlay.patches and self.starts[-1]:
            return self.overlay.base.eligibility.paced_bids(places)
        bids = np.zeros(places.size)
        for eligibility, positions, rows in self._holders(places.ravel()):
            bids[positions] = eligibility.paced_bids(rows)
        return bids.reshape(places.shape)

    def fields(self, names: Sequence[str], places: np.ndarray) -> list[dict[str, Any]]:
        """The named fields of these ads, with null for one that an ad lacks."""
        records: list[dict[str, Any]] = [from_json(text) if text else {} for text in self.column("fields", places)]
        for name in {"advertiser", "campaign"}.intersection(names):
            for record, value in zip(records, self.column(name, places), strict=True):
                record[name] = record.get(name) if value is None else value
        return [{name: record.get(name) for name in names} for record in records]

    def _holders(self, places: np.ndarray) -> list[tuple[Eligibility, np.ndarray, np.ndarray]]:
        """Each eligibility that holds some of these ads, with their positions in `places` and their rows in it."""
        base = self.overlay.base.eligibility
        holders: list[tuple[Eligibility, np.ndarray, np.ndarray]] = []
        for segment, start, end in zip(self.segments, self.starts, self.starts[1:], strict=False):
            positions = np.flatnonzero((places >= start) & (places < end))
            holders.append((segment.eligibility, positions, places[positions] - start))
        if not self.overlay.patches:
            return holders
        moved = np.flatnonzero((places >= 0) & (places < len(base)))
        moved = moved[~base.present[places[moved]]]
        for patch in self.overlay.patches if len(moved) else ():
            rows = patch.eligibility.ids.find(base.ids.take(places[moved]))
            held = (rows >= 0) & patch.eligibility.present[rows]
            holders.append((patch.eligibility, moved[held], rows[held]))  # written after the base's, so these win
        return holders
