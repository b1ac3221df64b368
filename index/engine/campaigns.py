"""The campaigns of a fixed set of ads. Nothing here passes over the ads on the host, once it is made."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from index.catalog.ads import Campaign
from index.engine.delivery import Rules
from index.query.allowances import OPEN
from index.query.batches import SeenCampaigns
from kernels.auction import NO_OWNER
from kernels.jit import jit
from kernels.masks.filters import ACTION, SPAN, TABLE, CodeColumn, Filters, apply_filters, tabulate
from kernels.masks.steps import FLIP, TEST, TEST_BID
from towers.names import Names, Wanted, fingerprints

_STEPS = (TEST, TEST_BID, FLIP)


class Campaigns:
    """An array by campaign has one more entry, the last, for the ads that have none."""

    def __init__(self, ids: pa.Array, of_row: np.ndarray, device: torch.device) -> None:
        """`of_row` is int32, with -1 for none."""
        self.ids, self.of_row, self._device = Names(ids), of_row, device
        self.keys = np.append(fingerprints(ids).view(np.int64), NO_OWNER)
        self.running, self.multipliers = np.ones(len(ids) + 1, bool), np.ones(len(ids) + 1)
        rows = np.flatnonzero(of_row >= 0).astype(np.int32)
        self._rows = rows[np.argsort(of_row[rows])]
        self._starts = np.append(0, np.bincount(of_row[rows], minlength=len(ids)).cumsum())
        self._listed: tuple[Wanted | None, np.ndarray] = (None, rows[:0])

    def __len__(self) -> int:
        return len(self.ids)

    def change(self, campaigns: Sequence[Campaign]) -> np.ndarray:
        """Returns the rows of their ads."""
        rows: list[np.ndarray] = [np.zeros(0, np.int64)]
        for campaign, number in zip(campaigns, self.ids.find([own.id for own in campaigns]).tolist(), strict=True):
            settings = (campaign.status == "active" and campaign.bid_multiplier > 0, campaign.bid_multiplier)
            if number >= 0 and settings != (self.running[number], self.multipliers[number]):
                self.running[number], self.multipliers[number] = settings
                rows.append(self._rows[self._starts[number] : self._starts[number + 1]])
        return np.concatenate(rows)

    def states(self, rules: Rules) -> np.ndarray:
        """By campaign, as `Allowances` has them."""
        if self._listed[0] is not rules.campaigns:
            self._listed = (rules.campaigns, self.ids.find_packed(rules.campaigns))
        states = np.full(len(self) + 1, OPEN, np.uint8)
        states[self._listed[1]] = rules.states
        states[-1] = OPEN
        return states

    def exhausted(self, seen: SeenCampaigns) -> np.ndarray:
        """The number of each campaign that has no impression left for its user, and -1 for the others."""
        return np.where(seen.impressions_left, -1, self.ids.find_packed(seen.ids))

    def without(
        self,
        masks: torch.Tensor,
        offsets: np.ndarray,
        numbers: np.ndarray,
        reserves: np.ndarray,
        bids: torch.Tensor | None,
    ) -> torch.Tensor:
        """A mask for each query, less the ads of its campaigns, where -1 is none, and those that bid under its reserve.

        Query `q` has the campaigns `numbers[offsets[q] : offsets[q + 1]]`. `bids` is needed if a reserve is not 0.
        """
        programs = Filters._make(_programs(offsets, numbers, reserves))
        return apply_filters(masks, programs, [self.column] if len(self) else [], bids)

    @functools.cached_property
    def column(self) -> CodeColumn:
        return CodeColumn(len(self.of_row), self.of_row, None, self._device)


@jit()
def _programs(offsets: np.ndarray, numbers: np.ndarray, reserves: np.ndarray) -> tuple[np.ndarray, ...]:
    """The parts of `Filters`: for each query, neither its campaigns nor a bid under its reserve."""
    count, width = len(reserves), len(_STEPS)
    steps, starts = np.zeros((count * width, 5), np.int64), np.arange(0, (count + 1) * width, width)
    edge_offsets = np.zeros(count + 1, np.int64)
    for query in range(count):
        has_reserve = reserves[query] > 0
        edge_offsets[query + 1] = edge_offsets[query] + has_reserve
        for number, action in enumerate(_STEPS):
            step = steps[starts[query] + number]
            step[ACTION], step[TABLE] = action, -1
            step[SPAN] = has_reserve and action == TEST_BID  # the code 0, of a bid that reaches no edge
    no_runs = (np.zeros(count + 1, np.int64), np.zeros((0, 2), np.int64))
    tables = tabulate(steps, starts[:-1], 0, offsets, numbers, *no_runs, 0)
    return starts, steps, tables, edge_offsets, reserves[reserves > 0]
