"""One day of a market on a simulated clock, through the real ledger and a real pacer for each replica."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from index.catalog.database import Database
from index.catalog.users import add_to_histories
from index.delivery.budgets import KnownBudgets, get_spend, put_budget
from index.delivery.events import Event
from index.delivery.ledger import record
from index.delivery.money import in_units, millionths
from index.delivery.reports import report
from index.delivery.tokens import Served, first_serial
from index.delivery.traffic import HOUR, count_requests
from index.query.allowances import OPEN, Allowances
from scheduler.pacing import Pacer
from towers.packed import unpack_texts

_EVENING: list[float] = [5, 3, 2, 1.5, 1.5, 2, 4, 7, 10, 11, 11, 12, 14, 13, 11, 11, 12, 13, 15, 17, 18, 16, 12, 8]
SHAPES: dict[str, Sequence[float]] = {  # by the campaigns' clock
    "evening": _EVENING,
    "level": [10] * 24,
    "office": [1, 1, 1, 1, 1, 1, 2, 5, 12, 18, 20, 19, 15, 18, 19, 17, 14, 9, 5, 3, 3, 2, 2, 1],
    "commute": [2, 1, 1, 1, 1, 3, 9, 17, 18, 10, 7, 7, 9, 8, 7, 9, 14, 19, 17, 11, 8, 6, 5, 3],
    "abroad": _EVENING[-8:] + _EVENING[:-8],  # the users live eight zones to the west
}
_LOGGED_DAYS, _LOGGED_USERS = 7, 500
_MEDIAN_DELAY, _DELAY_SPREAD = 30, 1.2  # of a click, which is lognormal: one in a hundred takes over 8 minutes
_REPLICAS = 3
_IN_DEMAND = 1.5  # times its budget is what a campaign could spend, to count as having the demand


@dataclass(frozen=True)
class Market:
    campaigns: int = 1_000
    clicks: tuple[int, int] = (100, 500)  # that a budget pays for
    ctr: float = 0.1
    overprediction: float = 1.0
    day: date = date(2027, 2, 10)
    zone: str = "Europe/Berlin"
    shape: str = "evening"
    earlier_days: int = 2  # whose traffic is known
    logged: int = 0  # clicks of the week before, which the workspace read from its files
    step_seconds: int = 10  # between the pacers' ticks, and the batches of events
    seed: int = 0


class Day:
    def __init__(self, database: Database, market: Market) -> None:
        self._database, self._market, self._zone = database, market, ZoneInfo(market.zone)
        self._random = random = np.random.default_rng(market.seed)
        self.start, self.end = (
            datetime.combine(market.day + timedelta(days), time(), self._zone).timestamp() for days in (0, 1)
        )
        self._now = self.start
        self._ids = [f"c{number}" for number in range(market.campaigns)]
        self._prices = random.lognormal(-0.7, 0.5, market.campaigns)
        self._ctrs = market.ctr * random.uniform(0.5, 1.5, market.campaigns)
        clicks = np.exp(random.uniform(np.log(market.clicks[0]), np.log(market.clicks[1]), market.campaigns))
        self._budgets = np.round(clicks * self._prices, 2)
        self._demand = np.exp(random.uniform(np.log(0.5), np.log(10), market.campaigns))
        self._offers = self._demand * clicks / self._ctrs  # the impressions that each would win in a day
        self._even = random.random(market.campaigns) < 0.8
        self._known = KnownBudgets()
        self._serials = itertools.count()
        self._clicks: list[tuple[float, str, Event]] = []
        self._open = np.ones((_REPLICAS, market.campaigns), bool)

    def run(self) -> dict[str, Any]:
        self._prepare()
        step = self._market.step_seconds
        traffic = self._traffic(self.start, self.end)
        shares = traffic / traffic.sum()
        pacers = [self._pacer(replica) for replica in range(_REPLICAS)]
        spent_by_hour = []
        for share, requests in zip(shares, traffic, strict=True):
            for _ in range(HOUR // step):
                for pacer in pacers:
                    pacer.pace()
                shown = list(self._serve(share * step / HOUR))
                self._now += step
                self._record(shown)
            count_requests(self._database, {int(self._now // HOUR) - 1: int(requests)})
            spent_by_hour.append(self._spent())
        return self._figures(np.array(spent_by_hour) / self._budgets, shares.cumsum())

    def _prepare(self) -> None:
        with self._database.write() as connection:
            for campaign, budget, even in zip(self._ids, self._budgets, self._even, strict=True):
                values = {"daily_budget": millionths(budget), "pacing": "even" if even else "asap"}
                put_budget(connection, campaign, self.start, timezone=self._market.zone, **values)
        if days := self._market.earlier_days:
            first = self.start - days * 24 * HOUR
            counts = self._traffic(first, self.start).astype(int).tolist()
            count_requests(self._database, dict(enumerate(counts, int(first // HOUR))))
        if self._market.logged:
            self._import_clicks()

    def _import_clicks(self) -> None:
        first, count = self.start - _LOGGED_DAYS * 24 * HOUR, self._market.logged
        traffic = self._traffic(first, self.start)
        times = first + HOUR * self._random.choice(len(traffic), count, p=traffic / traffic.sum())
        clicks = {f"u{user}": [("a0", at) for at in times[user::_LOGGED_USERS]] for user in range(_LOGGED_USERS)}
        with self._database.write() as connection:
            add_to_histories(connection, clicks, count)

    def _traffic(self, start: float, end: float) -> np.ndarray:
        """The requests in each hour, which stray from the usual by about 15%."""
        hours = [datetime.fromtimestamp(moment, self._zone).hour for moment in range(int(start), int(end), HOUR)]
        return 1000 * np.take(SHAPES[self._market.shape], hours) * self._random.lognormal(0, 0.15, len(hours))

    def _pacer(self, replica: int) -> Pacer:
        def allow(allowances: Allowances) -> None:
            numbers = [int(campaign[1:]) for campaign in unpack_texts(allowances.campaigns)]
            self._open[replica, numbers] = np.frombuffer(allowances.states, np.uint8) == OPEN

        return Pacer(self._database, allow, lambda: self._now)

    def _serve(self, share: float) -> Iterator[Event]:
        random, market = self._random, self._market
        won = random.poisson(self._offers * share * self._open.mean(axis=0))
        numbers = np.repeat(np.arange(market.campaigns), won)
        prices = self._prices[numbers] * random.uniform(0.5, 1.5, len(numbers))
        times = self._now + random.uniform(0, market.step_seconds, len(numbers))
        clicked = random.random(len(numbers)) < self._ctrs[numbers]
        delays = random.lognormal(np.log(_MEDIAN_DELAY), _DELAY_SPREAD, len(numbers))
        predicted = np.minimum(1, self._ctrs[numbers] * market.overprediction)
        columns = (column.tolist() for column in (numbers, prices, times, clicked, delays, predicted))
        for number, price, at, is_clicked, delay, ctr in zip(*columns, strict=True):
            served = Served(f"a{number}", "", self._ids[number], 1, ctr, millionths(price), "g", "r", "", b"")
            serial = f"{first_serial(int(at))}{next(self._serials):016x}"
            yield Event("impression", serial, served, serial, int(at), at)
            if is_clicked:
                heapq.heappush(self._clicks, (at + delay, serial, Event("click", serial, served, serial, int(at))))

    def _record(self, events: list[Event]) -> None:
        while self._clicks and self._clicks[0][0] < self._now:
            at, _, click = heapq.heappop(self._clicks)
            click.time = at
            events.append(click)
        with self._database.write() as connection:
            record(connection, events, self._now, 1, self._known)

    def _spent(self) -> list[float]:
        with self._database.read() as connection:
            spend = get_spend(connection, self._ids)
        return [in_units(spend[campaign].total) if campaign in spend else 0 for campaign in self._ids]

    def _figures(self, spent: np.ndarray, traffic: np.ndarray) -> dict[str, Any]:
        """`spent` is the share of each budget by the end of each hour, and `traffic` that of the day's."""
        (total,) = report(self._database, [], None, None)
        in_demand = self._demand >= _IN_DEMAND
        final, budgets = spent[-1, in_demand], self._budgets[in_demand]
        astray = np.abs(spent[:, in_demand & self._even] - traffic[:, None]).max(axis=0)
        return {
            "hours": len(traffic),
            "impressions": total["impressions"],
            "in demand": int(in_demand.sum()),
            "their budgets spent": float(final @ budgets / budgets.sum()),
            "least spent": float(final.min()),
            "under 97%": int((final < 0.97).sum()),
            "most spent": float(spent[-1].max()),
            "unbilled / spend": total["unbilled"] / total["spend"],
            "worst pacing error": float(astray.max()),
            "over 10% astray": int((astray > 0.1).sum()),
        }
