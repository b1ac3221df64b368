"""Searching a generation and its overlay as one."""

from collections.abc import Callable

import numpy as np
import torch

from index.engine.delivery import Rules
from index.engine.overlay import Overlay
from index.engine.segment import Segment, Terms
from index.query.batches import QueryBatch
from index.search import Hits, Plan
from kernels.masks.bits import read_bits, with_bits
from towers.packed import Packed


class View:
    """The overlay and the rules of delivery at one moment. It is used under the overlay's lock, for one batch."""

    def __init__(self, overlay: Overlay, now: float, rules: Rules) -> None:
        self.rules = rules
        self.overlay, self.now, self.layout = overlay, now, overlay.layout
        self.segments, self.starts = self.layout.segments, self.layout.starts
        self.masks: dict[Segment, torch.Tensor] = {}  # the latest that `mask` made

    def mask(self, segment: Segment, batch: QueryBatch) -> torch.Tensor:
        mask = segment.eligibility.mask(batch, self.now, self.rules)
        for patch in self.layout.patches if segment is self.overlay.base else ():
            rows = torch.arange(len(patch.rows), device=mask.device)
            own = read_bits(patch.eligibility.mask(batch, self.now, self.rules), rows)
            mask = with_bits(mask, patch.rows, own | read_bits(mask, patch.rows))
        self.masks[segment] = mask
        return mask

    def search(self, batch: QueryBatch, terms: Terms, plan: Plan) -> Hits:
        """Each query's best ads, on the device, with places for rows. The plans are those of the generation's own."""
        return self.best(terms, int(batch.sizes.max()), plan, lambda segment: self.mask(segment, batch))

    def best(self, terms: Terms, k: int, plan: Plan, mask_of: Callable[[Segment], torch.Tensor]) -> Hits:
        base = self.overlay.base

        def boost(segment: Segment) -> torch.Tensor | None:
            return None if terms.queries.boost_weights is None else segment.eligibility.boost

        k, mask = max(1, min(k, self.starts[len(self.segments)])), mask_of(base)
        found = base.index.search(base.queries(terms), k, plan=plan, mask=mask, boost=boost(base))
        for segment, start in zip(self.segments[1:], self.starts[1:], strict=False):
            mask = mask_of(segment)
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
