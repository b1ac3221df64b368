"""Simulated markets whose true click rates are known, and the logs that an earlier, biased system left in them.

A rate's logit adds the ad's quality, the user's readiness to click, a few favourite categories, a taste in style, a
price near the user's budget, loyalty to a few brands, and the device's fit to the category. Bids do not enter it.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy.special import expit, softmax

PROFILE = {"age": 6, "gender": 2, "region": 12}
DEVICES = ("phone", "desktop", "tablet")
RETURNED = 10
_CLICK_RATE, _DAYS, _START, _STYLES, _JUDGED = 0.05, 28, 1_767_225_600, 6, 1000
_EXPLORED, _RETARGETED = 0.15, 0.1  # shares of the earlier system's impressions


@dataclass(frozen=True)
class Shape:
    ads: int
    users: int
    categories: int
    brands: int
    skew: float  # the deviation of the log of a user's activity
    profile: float  # the share of a taste that follows the profile
    attributes: float  # the share of an ad's quality and style that follows its category and brand
    taste: float  # what a favourite category adds to the logit; style and price scale with it
    loyalty: float  # what a favourite brand adds
    slots: int = 1  # ads on a page; with more than one, the log has a `position`
    devices: int = 1  # with more than one, the log has a `device`
    impressions: int = 160_000


SHAPES = {
    "mixed": Shape(3000, 2000, 20, 120, skew=0.7, profile=0.5, attributes=0.5, taste=1.3, loyalty=1.3),
    "wide": Shape(
        20_000, 15_000, 40, 400, skew=1.1, profile=0.7, attributes=0.85, taste=1.3, loyalty=1.0, slots=4, devices=3
    ),
    "loyal": Shape(300, 500, 10, 30, skew=0.5, profile=0.1, attributes=0.3, taste=0.8, loyalty=2.2),
}


class Market:
    """Ad `n` has the id `an`, and user `n` the id `un`. A true rate is the mean over a page's positions.

    `log` holds the impressions in order of time. `judged` are users drawn by their activity, each on one of
    `judged_devices`: they are the rows of `truth`, and of every matrix that `judge` takes.
    """

    def __init__(self, shape: Shape, seed: int = 0) -> None:
        self.shape = shape
        random = np.random.default_rng([seed, shape.ads])
        self._draw_ads(random)
        self._draw_users(random)
        self._noticed = np.arange(1, shape.slots + 1) ** -0.6
        self._base = -4.0
        for _ in range(3):  # the log depends on its own clicks, so the level is found by repeating it
            self._base += np.log(_CLICK_RATE / self._simulate(np.random.default_rng(seed))["click"].mean())
        self.log = self._simulate(np.random.default_rng(seed))
        self.judged = np.sort(random.choice(shape.users, min(_JUDGED, shape.users), replace=False, p=self._activity))
        self.judged_devices = self._devices(self.judged, random)

    def rates(self, users: np.ndarray, ads: np.ndarray, devices: np.ndarray) -> np.ndarray:
        """The click rates in the first position. The three arrays broadcast."""
        category = self.category[ads]
        logits = self._base + self._readiness[users] + self._quality[ads] + self._device_fit[devices, category]
        logits += self._interest[users, category] + self._loyalty[users, self.brand[ads]]
        logits += 0.4 * self.shape.taste * np.einsum("...k,...k->...", self._taste[users], self._style[ads])
        logits -= 0.3 * self.shape.taste * np.abs(np.log(self.price[ads]) - self._budget[users])
        return expit(logits)

    @cached_property
    def truth(self) -> np.ndarray:
        ads = np.arange(self.shape.ads)
        viewers = zip(self.judged, self.judged_devices, strict=True)
        return np.stack([self.rates(user, ads, device) * self._noticed.mean() for user, device in viewers])

    def judge(self, predicted: np.ndarray) -> dict[str, float]:
        """The figures of predicted rates (judged users x ads, or one row for all), ranked by bid x rate."""
        predicted = np.broadcast_to(predicted, self.truth.shape)
        returned = self._best(predicted)
        return self.judge_returned(returned, np.take_along_axis(predicted, returned, 1))

    def judge_returned(self, returned: np.ndarray, predicted: np.ndarray | None = None) -> dict[str, float]:
        """`share` is what each judged user's ten ads truly earn, over what the best ten would."""
        rates = np.take_along_axis(self.truth, returned, 1)
        figures = {"share": float((rates * self.bids[returned]).sum() / self._most)}
        if predicted is not None:
            figures["predicted/true"] = float(predicted.sum() / rates.sum())
        return figures

    def requests(self) -> list[dict[str, str]]:
        """The judged users, as a caller describes them."""
        return [
            {"user_id": f"u{user}"} | ({"device": DEVICES[device]} if self.shape.devices > 1 else {})
            for user, device in zip(self.judged, self.judged_devices, strict=True)
        ]

    def write(self, folder: Path) -> None:
        """`ads.csv`, `users.csv` and `events.csv`."""
        shape, log = self.shape, self.log
        ads = {"ad_id": _named("a", np.arange(shape.ads)), "bid": self.bids, "price": self.price}
        ads |= {"category": _named("c", self.category), "brand": _named("b", self.brand)}
        users = {"user_id": _named("u", np.arange(shape.users))}
        users |= {name: _named(name, values) for name, values in self.profiles.items()}
        events = {"user_id": _named("u", log["user"]), "ad_id": _named("a", log["ad"])}
        events |= {"click": log["click"], "time": log["time"]}
        if shape.devices > 1:
            events["device"] = np.array(DEVICES)[log["device"]]
        if shape.slots > 1:
            events["position"] = log["position"]
        folder.mkdir(parents=True, exist_ok=True)
        for name, columns in {"ads": ads, "users": users, "events": events}.items():
            pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")

    @cached_property
    def _most(self) -> float:
        return np.take_along_axis(self.truth * self.bids, self._best(self.truth), 1).sum()

    def _best(self, rates: np.ndarray) -> np.ndarray:
        return np.stack([np.argpartition(-row * self.bids, RETURNED)[:RETURNED] for row in rates])

    def _draw_ads(self, random: np.random.Generator) -> None:
        shape = self.shape
        self.brand = random.choice(shape.brands, shape.ads, p=_zipf(shape.brands))
        lines = random.choice(shape.categories, (shape.brands, 3), p=_zipf(shape.categories))  # what a brand sells
        self.category = lines[self.brand, random.integers(3, size=shape.ads)]
        groups = [self.category, self.brand]
        traits = _blend(random, groups, shape.attributes, 3 + _STYLES)
        self._quality = 0.5 * traits[:, 0]
        self.price = np.exp(3.5 + 0.8 * traits[:, 1]).round(2)
        self.bids = np.exp(0.15 * traits[:, 1] + 0.3 * traits[:, 2] + random.normal(0, 0.35, shape.ads)).round(2)
        self._style = traits[:, 3:] / np.sqrt(_STYLES)
        self._device_fit = random.normal(0, 0.4 * (shape.devices > 1), (shape.devices, shape.categories))

    def _draw_users(self, random: np.random.Generator) -> None:
        shape = self.shape
        self.profiles = {name: random.choice(size, shape.users, p=_zipf(size)) for name, size in PROFILE.items()}
        groups = list(self.profiles.values())
        traits = _blend(random, groups, shape.profile, 2 + _STYLES)
        self._readiness = 0.4 * traits[:, 0]
        self._budget = 3.5 + 0.6 * traits[:, 1]
        self._taste = traits[:, 2:]
        self._interest = shape.taste * _favourites(random, _blend(random, groups, shape.profile, shape.categories))
        self._loyalty = shape.loyalty * _favourites(random, _blend(random, groups, shape.profile / 2, shape.brands))
        self._usual_device = random.choice(shape.devices, shape.users, p=_zipf(shape.devices))
        self._activity = softmax(random.normal(0, shape.skew, shape.users))

    def _devices(self, users: np.ndarray, random: np.random.Generator) -> np.ndarray:
        any_device = random.integers(self.shape.devices, size=len(users))
        return np.where(random.random(len(users)) < 0.7, self._usual_device[users], any_device)

    def _simulate(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """The earlier system favours high bids, and has a noisy view of quality and of what each age and gender likes.

        It also shows some ads at random, and some of the brand that the user last clicked. Its best goes first.
        """
        shape = self.shape
        segment = np.unique(self.profiles["age"] * PROFILE["gender"] + self.profiles["gender"], return_inverse=True)[1]
        liked = np.stack([self._interest[segment == each].mean(0) for each in range(segment.max() + 1)])
        belief = self._quality + np.log(self.bids) + random.normal(0, 0.7, shape.ads) + 2 * liked[:, self.category]
        policy = (1 - _EXPLORED) * softmax(1.3 * belief, axis=1) + _EXPLORED / shape.ads
        by_brand = np.argsort(self.brand, kind="stable")
        brand_sizes = np.bincount(self.brand, minlength=shape.brands)
        brand_starts = brand_sizes.cumsum() - brand_sizes
        last_brand = np.full(shape.users, -1)
        pages, days = shape.impressions // shape.slots // _DAYS, []
        positions = np.arange(1, shape.slots + 1)
        for day in range(_DAYS):
            users = random.choice(shape.users, pages, p=self._activity)
            ads = np.empty((pages, shape.slots), int)
            for each, chances in enumerate(policy):
                rows = segment[users] == each
                ads[rows] = random.choice(shape.ads, (rows.sum(), shape.slots), p=chances)
            brands = last_brand[users, None]
            offsets = (random.random(ads.shape) * brand_sizes[brands]).astype(int)
            again = by_brand.take(brand_starts[brands] + offsets, mode="clip")
            ads = np.where((brands >= 0) & (random.random(ads.shape) < _RETARGETED), again, ads)
            ads = np.take_along_axis(ads, np.argsort(-belief[segment[users, None], ads], axis=1), 1)
            devices = self._devices(users, random)[:, None]
            clicks = random.random(ads.shape) < self.rates(users[:, None], ads, devices) * self._noticed
            times = _START + 86_400 * day + np.sort(random.integers(86_400, size=pages))[:, None]
            columns = np.broadcast_arrays(users[:, None], ads, clicks, times, devices, positions)
            days.append(np.stack(columns).reshape(len(columns), -1))
            last_brand[columns[0][clicks]] = self.brand[ads[clicks]]
        names = ("user", "ad", "click", "time", "device", "position")
        return dict(zip(names, np.concatenate(days, axis=1), strict=True))


def _zipf(size: int) -> np.ndarray:
    return softmax(-0.5 * np.log(np.arange(1, size + 1)))


def _blend(random: np.random.Generator, groups: list[np.ndarray], share: float, width: int) -> np.ndarray:
    """Standard normal traits, with `share` of their variance common to the members of each group."""
    common = sum(random.normal(size=(group.max() + 1, width))[group] for group in groups)
    return np.sqrt(share / len(groups)) * common + np.sqrt(1 - share) * random.normal(size=(len(groups[0]), width))


def _favourites(random: np.random.Generator, leanings: np.ndarray) -> np.ndarray:
    """Each user's three strongest leanings, the larger categories or brands more often, with weights near 1."""
    chosen = np.argpartition(-leanings - 0.7 * np.log(_zipf(leanings.shape[1])), 2, axis=1)[:, :3]
    weights = np.zeros(leanings.shape, np.float32)
    np.put_along_axis(weights, chosen, random.uniform(0.5, 1.5, chosen.shape), 1)
    return weights


def _named(prefix: str, numbers: np.ndarray) -> np.ndarray:
    return np.strings.add(prefix, numbers.astype(str))
