"""Searching a generation and its overlay as one, and reading what was found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic_core import from_json

from index.bits import read_bits, with_bits
from index.search import Hits, Plan
from index.serving.overlay import Overlay
from index.serving.roster import Audience, Roster
from index.serving.segment import Encoded, Query, Segment


@dataclass(frozen=True)
class Found:
    """Each query's best ads, on the device. `places` number the segments' rows one after another; -1 is no ad."""

    places: torch.Tensor
    scores: torch.Tensor
    base: Hits  # of the generation's own ads, which say which plan ran


class View:
    """The overlay at one moment. It is used under the overlay's lock, for one batch."""

    def __init__(self, overlay: Overlay, now: float) -> None:
        self.overlay, self.now = overlay, now
        self.segments = [overlay.base, *overlay.segments]
        self.starts = np.cumsum([0, *(len(segment.roster) for segment in self.segments)]).tolist()

    def mask(self, segment: Segment, audiences: Sequence[Audience]) -> torch.Tensor:
        mask = segment.roster.mask(audiences, self.now)
        for patch in self.overlay.patches if segment is self.overlay.base else ():
            own = read_bits(patch.roster.mask(audiences, self.now), torch.arange(len(patch.rows), device=mask.device))
            mask = with_bits(mask, patch.rows, own | read_bits(mask, patch.rows))
        return mask

    def search(self, queries: Sequence[Query], audiences: Sequence[Audience], k: int, plan: Plan) -> Found:
        hits: list[Hits] = []
        for segment in self.segments:
            mask, batch = self.mask(segment, audiences), segment.queries(queries)
            boost = None if batch.boost_weights is None else segment.roster.boost()
            wanted = max(1, min(k, len(segment.roster)))
            hits.append(segment.index.search(batch, wanted, plan="exact" if hits else plan, mask=mask, boost=boost))
        if len(hits) == 1:
            return Found(hits[0].rows, hits[0].scores, hits[0])
        scores, order = torch.cat([hit.scores for hit in hits], 1).sort(dim=1, descending=True, stable=True)
        places = torch.cat([hit.rows + start for hit, start in zip(hits, self.starts, strict=False)], 1)
        scores = scores[:, :k]
        return Found(places.gather(1, order[:, :k]).masked_fill_(scores.isneginf(), -1), scores, hits[0])

    def encoded(self, ranker: str, places: torch.Tensor) -> Encoded:
        """The ranker's inputs for these ads, gathered on the device. Place -1 gets some ad's."""
        gathered: list[torch.Tensor] = []
        for segment, start in zip(self.segments, self.starts, strict=False):
            if len(segment.roster):
                rows = (places - start if start else places).clamp(0, len(segment.roster) - 1)
                own = [array.index_select(0, rows) for array in segment.encoded[ranker]]
                if gathered:
                    own = [torch.where((places >= start)[:, None], *pair) for pair in zip(own, gathered, strict=True)]
                gathered = own
        return gathered[0], gathered[1]

    def ids(self, places: np.ndarray) -> list[str]:
        if len(self.segments) == 1:
            return self.overlay.base.roster.ids.take(places)
        ids = np.empty(len(places), object)
        for roster, positions, rows in self._holders(places):
            ids[positions] = roster.ids.take(rows)
        return ids.tolist()

    def column(self, name: str, places: np.ndarray) -> list[Any]:
        """A stored column of these ads as they are now."""
        holders = self._holders(places)
        if len(holders) == 1:
            return holders[0][0].ads[name].take(holders[0][2]).to_pylist()
        values = np.empty(len(places), object)
        for roster, positions, rows in holders:
            values[positions] = roster.ads[name].take(rows).to_pylist()
        return values.tolist()

    def bids(self, places: np.ndarray) -> np.ndarray:
        bids = np.empty(len(places))
        for roster, positions, rows in self._holders(places):
            bids[positions] = roster.paced_bids(rows)
        return bids

    def fields(self, names: Sequence[str], places: np.ndarray) -> list[dict[str, Any]]:
        """The named fields of these ads, with null for one that an ad lacks."""
        records: list[dict[str, Any]] = [from_json(text) if text else {} for text in self.column("fields", places)]
        for name in {"advertiser", "campaign"}.intersection(names):
            for record, value in zip(records, self.column(name, places), strict=True):
                record[name] = record.get(name) if value is None else value
        return [{name: record.get(name) for name in names} for record in records]

    def _holders(self, places: np.ndarray) -> list[tuple[Roster, np.ndarray | slice, np.ndarray]]:
        """Each roster that holds some of these ads, with their positions in `places` and their rows in it."""
        base = self.overlay.base.roster
        if len(self.segments) == 1 and not self.overlay.patches:
            return [(base, slice(None), places)]
        holders: list[tuple[Roster, np.ndarray | slice, np.ndarray]] = []
        for segment, start, end in zip(self.segments, self.starts, self.starts[1:], strict=False):
            positions = np.flatnonzero((places >= start) & (places < end))
            holders.append((segment.roster, positions, places[positions] - start))
        moved = np.flatnonzero(places < len(base))
        moved = moved[~base.present[places[moved]]]
        for patch in self.overlay.patches if len(moved) else ():
            rows = patch.roster.ids.find(base.ids.take(places[moved]))
            held = (rows >= 0) & patch.roster.present[rows]
            holders.append((patch.roster, moved[held], rows[held]))  # written after the base's, so these win
        return holders
