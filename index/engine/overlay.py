"""A generation's ads together with every change to the catalogue since it was built.

A new status or bid is written into the ad's row. Any other change retires the row, and the ad goes into a small exact
segment. Past the cap no more ads are embedded: one that the generation has keeps its old vector under its new rules
(a patch), and a new one waits for the rebuild.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from index.ads import Ad
from index.catalog.ads import DELETED, Changed, ads_as_changes, changed_ads, changed_campaigns
from index.catalog.database import Database
from index.engine.eligibility import Eligibility
from index.engine.segment import Segment, SegmentMaker
from kernels.device import loading

_SMALL = 128  # a last segment up to this size is made again with the next change, so that single edits do not pile up
_MOST_PARTS = 8
_QUIET_SECONDS = 0.5

Owns = Callable[[str], bool]


@dataclass(frozen=True, eq=False)
class Patch:
    """Newer rules and fields for some of the generation's own rows."""

    eligibility: Eligibility
    rows: torch.Tensor


class _Entry(NamedTuple):
    change: Changed
    part: Segment | Patch
    row: int


class Overlay:
    """Hold `lock` while reading. Changes are prepared outside it, and take it only to be put in place.

    Where `base` is a slice of the generation, `owns` tells which ids are its concern.
    """

    def __init__(
        self, base: Segment, position: int, maker: SegmentMaker, database: Database, cap: int, owns: Owns | None = None
    ) -> None:
        self.lock = threading.RLock()
        self.base = base
        self.segments: list[Segment] = []
        self.patches: list[Patch] = []
        self.campaigns = {campaign.id: campaign for campaign in changed_campaigns(database, -1)}
        self.waiting: set[str] = set()
        self.position = position
        self._built_at = position
        self._maker, self._database, self._cap, self._owns = maker, database, cap, owns
        self._entries: dict[str, _Entry] = {}
        self._staged: Mapping[str, bytes] = {}
        self._updating = threading.Lock()
        self._changed_at = 0.0
        base.eligibility.set_campaigns(list(self.campaigns.values()))

    def __len__(self) -> int:
        """The ads with new content. Bids, pauses and deletes do not count."""
        return len(self._entries) + len(self.waiting)

    @property
    def eligibilities(self) -> list[Eligibility]:
        return [
            self.base.eligibility,
            *(part.eligibility for part in self.segments),
            *(part.eligibility for part in self.patches),
        ]

    def current(self, ad_id: str) -> tuple[Eligibility, int] | None:
        """The row that holds an ad's present state and rules."""
        if entry := self._entries.get(ad_id):
            return entry.part.eligibility, entry.row
        row = int(self.base.eligibility.ids.find([ad_id])[0])
        return (self.base.eligibility, row) if row >= 0 and self.base.eligibility.present[row] else None

    def searched(self, ad_id: str) -> tuple[Segment, int]:
        """The row that holds the vector and features of an ad that is `current`."""
        entry = self._entries.get(ad_id)
        if entry and isinstance(entry.part, Segment):
            return entry.part, entry.row
        return self.base, int(self.base.eligibility.ids.find([ad_id])[0])

    def changed(self, ad_id: str) -> Ad | None:
        return entry.change.ad if (entry := self._entries.get(ad_id)) else None

    def catch_up(self, ids: Collection[str] | None = None) -> None:
        """Apply every change that was committed before this call, or at least those to campaigns and to these ads."""
        with self._updating:
            position = self._database.position()
            if position == self.position:
                return
            campaigns = changed_campaigns(self._database, self.position)
            with self.lock:
                self.campaigns |= {campaign.id: campaign for campaign in campaigns}
                for eligibility in self.eligibilities:
                    eligibility.set_campaigns(campaigns)
            for changes in changed_ads(self._database, self.position):
                own = [change for change in changes if self._owns(change.ad.id)] if self._owns else changes
                self._add_content(self._apply_states(own))
            self.position = position

    def reconcile(self, staged: Mapping[str, bytes]) -> None:
        """The base holds these ads as a source had them, each with its digests. The catalogue decides what serves."""
        with self._updating:
            self._staged = staged
            for changes in ads_as_changes(self._database, filter(self._owns, staged) if self._owns else staged):
                self._add_content(self._apply_states(changes))

    def compact(self) -> None:
        """Merge the segments, and the patches, once changes pause or there are many: each costs a query some time."""
        for parts in (self.segments, self.patches):
            with self._updating:
                quiet = time.monotonic() - self._changed_at > _QUIET_SECONDS
                old: list[Segment | Patch] = [*parts]
                if len(old) < 2 or not (quiet or len(old) > _MOST_PARTS):
                    continue
                changes = [entry.change for entry in self._entries.values() if entry.part in old]
            merged = self._make(changes, patch=parts is self.patches)
            with self._updating:
                still = {ad_id: entry for ad_id, entry in self._entries.items() if entry.part in old}
                merged.eligibility.retire([row for row, change in enumerate(changes) if change.ad.id not in still])
                kept = [
                    (row, still[change.ad.id].change) for row, change in enumerate(changes) if change.ad.id in still
                ]
                merged.eligibility.set_state([row for row, _ in kept], [change.ad for _, change in kept])
                entries = {change.ad.id: _Entry(change, merged, row) for row, change in kept}
                emptied = [(part.eligibility, np.flatnonzero(part.eligibility.present)) for part in old]
                with self.lock:  # requests wait here, so nothing in it is done ad by ad in Python
                    for eligibility, rows in emptied:
                        eligibility.retire(rows)
                    self._entries |= entries
                    self._add_part(merged)

    def _apply_states(self, changes: Sequence[Changed]) -> list[tuple[Changed, int]]:
        """Apply what needs no embedding. Returns the changes with new content, each with its row in the base or -1."""
        base = self.base.eligibility
        states: dict[Eligibility, list[tuple[int, Ad]]] = defaultdict(list)
        content, deleted, entries = [], [], {}
        for change, row in zip(changes, base.ids.find([change.ad.id for change in changes]).tolist(), strict=True):
            ad, entry = change.ad, self._entries.get(change.ad.id)
            in_base = row >= 0 and base.present[row]
            if entry or in_base:
                states[entry.part.eligibility if entry else base].append((entry.row if entry else row, ad))
            if entry and isinstance(entry.part, Patch):
                states[base].append((row, ad))  # the search reads the bid term there
            if ad.status == DELETED:
                deleted.append((ad.id, row))
            elif entry and change.content_position == entry.change.content_position:
                entries[ad.id] = entry._replace(change=change)
            elif not (in_base and self._base_holds(change)):
                content.append((change, row))
        # An ad that is also being edited is only stopped here. It starts again with its new rules, never its old.
        editing = {change.ad.id for change, _ in content}
        with self.lock:
            for eligibility, pairs in states.items():
                pairs = [(row, ad) for row, ad in pairs if ad.id not in editing or ad.status != "active"]
                eligibility.set_state([row for row, _ in pairs], [ad for _, ad in pairs])
            self._entries |= entries
            self._remove(deleted)
            self._drop_empty()
        return content

    def _base_holds(self, change: Changed) -> bool:
        """A staged vector serves before the swap too, as one from a file does, so that a canary can try it."""
        is_older = change.content_position <= self._built_at
        if (staged := self._staged.get(change.ad.id)) is None:
            return is_older
        rules, scores = change.ad.digests()
        return staged.startswith(rules) and (is_older or staged.endswith(scores))

    def _add_content(self, content: Sequence[tuple[Changed, int]]) -> None:
        if not content:
            return
        room = self._cap - sum(int(segment.eligibility.present.sum()) for segment in self.segments)
        embedded, patched, waiting = [], [], []
        for change, row in content:
            entry = self._entries.get(change.ad.id)
            has_place = entry is not None and isinstance(entry.part, Segment)
            if self._maker.embedder.fits(change.ad) and (has_place or room > 0):
                embedded.append(change)
                room -= not has_place
            elif row >= 0:
                patched.append(change)
            else:
                waiting.append(change.ad.id)
        renewed = {change.ad.id for change, _ in content}
        made = []
        for changes, parts in ((embedded, self.segments), (patched, self.patches)):
            if changes:
                if parts and len(parts[-1].eligibility) < _SMALL:
                    last = parts[-1].eligibility
                    ids = last.ids.take(np.flatnonzero(last.present))
                    changes += [self._entries[ad_id].change for ad_id in ids if ad_id not in renewed]
                made.append((self._make(changes, patch=parts is self.patches), changes))
        with self.lock:
            self._remove([(change.ad.id, row) for change, row in content])
            self.waiting.update(waiting)
            for part, changes in made:
                self._install(part, list(enumerate(changes)))
            self._drop_empty()
        self._changed_at = time.monotonic()

    def _make(self, changes: Sequence[Changed], *, patch: bool) -> Segment | Patch:
        ads = [change.ad for change in changes]
        with loading(self._maker.device):
            if not patch:
                return self._maker.segment(ads)
            rows = torch.from_numpy(self.base.eligibility.ids.find([ad.id for ad in ads]))
            return Patch(self._maker.eligibility(ads), rows.to(self._maker.device))

    def _install(self, part: Segment | Patch, rows: Sequence[tuple[int, Changed]]) -> None:
        """Make `part` the holder of these ads, in place of whichever held them."""
        self._remove([(change.ad.id, -1) for _, change in rows])
        self._entries |= {change.ad.id: _Entry(change, part, row) for row, change in rows}
        if isinstance(part, Patch):
            ads = [change.ad for _, change in rows]
            self.base.eligibility.set_state(self.base.eligibility.ids.find([ad.id for ad in ads]).tolist(), ads)
        self._add_part(part)

    def _add_part(self, part: Segment | Patch) -> None:
        part.eligibility.set_campaigns(list(self.campaigns.values()))
        if isinstance(part, Segment):
            self.segments.append(part)
        else:
            self.patches.append(part)
        self._drop_empty()

    def _remove(self, ads: Iterable[tuple[str, int]]) -> None:
        """Retire every row of these ads, each given with its row in the base or -1."""
        rows: dict[Eligibility, list[int]] = defaultdict(list)
        for ad_id, base_row in ads:
            self.waiting.discard(ad_id)
            if entry := self._entries.pop(ad_id, None):
                rows[entry.part.eligibility].append(entry.row)
            if base_row >= 0:
                rows[self.base.eligibility].append(base_row)
        for eligibility, retired in rows.items():
            eligibility.retire(retired)

    def _drop_empty(self) -> None:
        self.segments[:] = [segment for segment in self.segments if segment.eligibility.present.any()]
        self.patches[:] = [patch for patch in self.patches if patch.eligibility.present.any()]
