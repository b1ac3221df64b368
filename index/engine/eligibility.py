"""Which of a fixed set of ads may be shown, to whom, and at what bid."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from index.ads import Ad
from index.catalog.ads import Campaign
from index.engine.auction import NO_ADVERTISER
from index.engine.bits import clear_bits, pack, read_bits
from index.query.batches import QueryBatch
from index.query.messages import Query
from index.rules.ad_values import AdValues
from index.rules.targeting import Targeting
from kernels.masks import full_mask
from towers.names import Names, fingerprints

_NEGATION = r'"not"\s*:|"exists"\s*:\s*false'  # without one, no further field can make a passing rule fail
_ANY_AD: dict[str, Any] = {"all": []}
_LEAST_BID = 1e-9  # keeps the logarithm of a bid of 0 finite


class Eligibility:
    """Rules, dates and campaign membership are fixed. Status, bids and campaigns' settings change in place.

    Changes touch only host memory, and the thread that asks for the next mask sends them to the device. The owner
    keeps the two apart with a lock.
    """

    def __init__(self, ads: pa.Table, targeting: Targeting, values: AdValues, device: torch.device) -> None:
        self.ads, self.targeting, self.values = ads, targeting, values
        self.ids = Names(ads["id"])
        self.present = np.ones(len(ads), bool)  # false once the ad is deleted, or a newer row stands for it
        named = ads["advertiser"].is_valid().to_numpy()
        self.advertisers = np.where(named, fingerprints(ads["advertiser"]), np.uint64(NO_ADVERTISER))
        self._device = device
        self._active = pc.equal(ads["status"], "active").to_numpy().copy()
        self._bids = ads["bid"].to_numpy().copy()
        self._starts = ads["starts_at"].fill_null(-np.inf).to_numpy()
        self._ends = ads["ends_at"].fill_null(np.inf).to_numpy()
        dates = np.concatenate([self._starts, self._ends])
        dated = np.flatnonzero(np.isfinite(dates))
        dated = dated[np.argsort(dates[dated])]
        self._dates, self._dated_rows = dates[dated], dated % max(len(ads), 1)
        campaigns = ads["campaign"].combine_chunks().dictionary_encode()
        self._campaigns = Names(campaigns.dictionary)
        self._campaign_of = campaigns.indices.fill_null(-1).to_numpy()  # -1, no campaign, is the last entry below
        self._running = np.ones(len(self._campaigns) + 1, bool)
        self._multipliers = np.ones(len(self._campaigns) + 1)
        self._dates_passed = 0
        self._live = np.zeros((len(ads) + 31) // 32 * 32, bool)
        self._mask = torch.zeros((1, len(self._live) // 32), dtype=torch.int32, device=device)
        self._device_bids: torch.Tensor | None = None
        self._boost: torch.Tensor | None = None
        self._stale: list[np.ndarray] = [np.arange(len(ads))]

    def __len__(self) -> int:
        return len(self.present)

    def set_state(self, rows: Sequence[int], ads: Sequence[Ad]) -> None:
        self._active[rows] = [ad.status == "active" for ad in ads]
        self._bids[rows] = [ad.bid for ad in ads]
        self._mark(np.array(rows, np.int64))

    def retire(self, rows: Sequence[int] | np.ndarray) -> None:
        self.present[rows] = False
        self._mark(np.array(rows, np.int64))

    def set_campaigns(self, campaigns: Sequence[Campaign]) -> None:
        changed = np.zeros(len(self._running), bool)
        for campaign, number in zip(campaigns, self._campaigns.find([c.id for c in campaigns]), strict=True):
            if number >= 0:
                self._running[number] = campaign.status == "active" and campaign.bid_multiplier > 0
                self._multipliers[number] = campaign.bid_multiplier
                changed[number] = True
        if changed.any():
            self._mark(np.flatnonzero(changed[self._campaign_of]))

    def stored(self, row: int) -> Ad:
        """The row's ad, without its vector and features."""
        ad = Ad(**self.ads.slice(row, 1).to_pylist()[0])
        return ad._replace(status="active" if self._active[row] else "paused", bid=float(self._bids[row]))

    def paced_bids(self, rows: np.ndarray | slice) -> np.ndarray:
        if not len(self._campaigns):
            return self._bids[rows]
        return self._bids[rows] * self._multipliers[self._campaign_of[rows]]

    def boost(self) -> torch.Tensor:
        """The logarithm of each paced bid, as of the last mask."""
        if self._boost is None:
            self._boost = self._send(self._log_bids(slice(None)))
        return self._boost

    def mask(self, batch: QueryBatch, now: float) -> torch.Tensor:
        """The eligible rows: one mask for each query, or one for all."""
        self.refresh(now)
        queries = batch.queries
        mask = self.targeting.mask([query.user for query in queries], self._mask)
        if not any(query.filter or query.exclude or query.partial for query in queries):
            return mask
        mask = mask.expand(len(queries), -1).clone(memory_format=torch.contiguous_format)
        if any(query.filter for query in queries):
            mask &= self._filtered(queries)
        for number in (number for number, query in enumerate(queries) if self._lacks_fields(query)):
            mask[number : number + 1] &= self.positive_rules
        owners, ids = batch.excluded
        if len(ids):
            rows = self.ids.find_packed(ids)
            clear_bits(mask, owners[rows >= 0], rows[rows >= 0])
        return mask

    def obstacles(self, query: Query, row: int, now: float) -> list[str]:
        """Which of the conditions that make up `mask` one present row fails."""
        self.refresh(now)

        def lacks_row(mask: torch.Tensor) -> bool:
            return not read_bits(mask, self._send(np.array([row]))).item()

        failed = {
            "paused": not self._active[row],
            "campaign_paused": not self._running[self._campaign_of[row]],
            "not_started": now < self._starts[row],
            "ended": now >= self._ends[row],
            "targeting": lacks_row(self.targeting.mask([query.user], full_mask(len(self), self._device))),
            "filter": query.filter and lacks_row(self._filtered([query])),
            "excluded": row in self.ids.find(query.exclude),
            "profile_unavailable": self._lacks_fields(query) and lacks_row(self.positive_rules),
        }
        return [code for code, fails in failed.items() if fails]

    def _filtered(self, queries: Sequence[Query]) -> torch.Tensor:
        """The rows that each query's filter passes. Queries with the same filter share its pass over the ads."""
        texts = [msgspec.json.encode(query.filter) for query in queries]
        filters = dict(zip(texts, (query.filter or _ANY_AD for query in queries), strict=True))
        masks = {text: self.values.mask(rule, self._bids_on_device) for text, rule in filters.items()}
        return masks[texts[0]] if len(masks) == 1 else torch.cat([masks[text] for text in texts])

    def _lacks_fields(self, query: Query) -> bool:
        """Whether some rule here may test a value that the user has and that is not known."""
        return query.partial and not self.targeting.fields <= query.user.keys()

    @functools.cached_property
    def positive_rules(self) -> torch.Tensor:
        """The mask of the rows whose rule has no negation."""
        positive = np.zeros(len(self._live), bool)
        positive[: len(self)] = ~pc.match_substring_regex(self.ads["targeting"], _NEGATION).fill_null(False).to_numpy()
        return self._send(pack(positive))[None]

    def refresh(self, now: float) -> None:
        """Bring the device up to date with the changes, and with the flight dates that the clock has crossed."""
        passed = int(self._dates.searchsorted(now, "right"))
        if passed != self._dates_passed:
            self._stale.append(self._dated_rows[min(passed, self._dates_passed) : max(passed, self._dates_passed)])
            self._dates_passed = passed
        if not self._stale:
            return
        rows = np.concatenate(self._stale)
        in_flight = (self._starts[rows] <= now) & (now < self._ends[rows])
        self._live[rows] = self.present[rows] & self._active[rows] & self._running[self._campaign_of[rows]] & in_flight
        if len(rows) > len(self) // 64:
            self._mask, self._device_bids, self._boost = self._send(pack(self._live))[None], None, None
        else:
            words = np.unique(rows >> 5)
            self._mask[0, self._send(words)] = self._send(pack(self._live.reshape(-1, 32)[words].ravel()))
            if self._device_bids is not None:
                self._device_bids[self._send(rows)] = self._send(self._bids[rows])
            if self._boost is not None:
                self._boost[self._send(rows)] = self._send(self._log_bids(rows))
        self._stale = []

    def _mark(self, rows: np.ndarray) -> None:
        self._stale.append(rows)
        if len(self._stale) > 64:  # no request has come for a while
            self._stale = [np.unique(np.concatenate(self._stale))]

    def _log_bids(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.log(np.maximum(self.paced_bids(rows), _LEAST_BID)).astype(np.float32)

    def _bids_on_device(self) -> torch.Tensor:
        if self._device_bids is None:
            self._device_bids = self._send(self._bids.copy())
        return self._device_bids

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
