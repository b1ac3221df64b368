"""What a market's log gives with no service: each ad's own rate, and a tuned factor model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import expit, logit

from benchmarks.funnel.markets import Market

_VALIDATION, _STEPS = 0.15, 120


@dataclass(frozen=True)
class Factors:
    """A penalty is the precision of a normal prior."""

    rank: int = 16
    field_penalty: float = 60.0
    id_penalty: float = 30.0
    bias_penalty: float = 8.0


_GRID: dict[str, tuple[Any, ...]] = {
    "id_penalty": (6.0, 11.0, 18.0, 30.0, 60.0, 120.0, 500.0),
    "field_penalty": (8.0, 15.0, 30.0, 60.0, 120.0, 250.0),
    "bias_penalty": (4.0, 8.0, 16.0, 32.0, 64.0),
    "rank": (8, 16, 32),
}


def own_rates(market: Market) -> np.ndarray:
    """Each ad's clicks over its impressions, drawn to the mean by the prior that does best on the latest ones."""
    ads, clicks = market.log["ad"], market.log["click"]
    cut = int(len(ads) * (1 - _VALIDATION))

    def smoothed(end: int, prior: float) -> np.ndarray:
        clicked = np.bincount(ads[:end], clicks[:end], market.shape.ads)
        return (clicked + prior * clicks[:end].mean()) / (np.bincount(ads[:end], minlength=market.shape.ads) + prior)

    prior = min((10, 30, 100, 300, 1000), key=lambda prior: _loss(smoothed(cut, prior)[ads[cut:]], clicks[cut:]))
    return smoothed(len(ads), prior)


def factor_rates(market: Market) -> tuple[np.ndarray, Factors]:
    """The judged users' rates, and the settings that a walk along each axis of the grid chose on the latest events."""
    model, clicks = _FactorModel(market), market.log["click"]
    cut = int(len(clicks) * (1 - _VALIDATION))
    losses: dict[Factors, float] = {}

    def loss(settings: Factors) -> float:
        if settings not in losses:
            model.fit(settings, slice(cut))
            losses[settings] = _loss(model.logged_rates(slice(cut, None)), clicks[cut:])
        return losses[settings]

    best = Factors()
    for name, values in _GRID.items():
        start = values.index(getattr(best, name))
        for direction in (values[start + 1 :], values[:start][::-1]):
            for value in direction:
                tried = replace(best, **{name: value})
                if loss(tried) >= loss(best):
                    break
                best = tried
    model.fit(best, slice(None))
    return model.judged_rates(), best


class _FactorModel:
    """Logistic: the user's id, profile and device against the ad's id and fields, with biases and a position term.

    Each side's vector is the sum of its features' rows. Column 0 of a row is its bias.
    """

    def __init__(self, market: Market) -> None:
        shape, log = market.shape, market.log
        users, devices = np.divmod(np.arange(shape.users * shape.devices), shape.devices)
        prices = np.searchsorted(np.quantile(market.price, np.arange(1, 8) / 8), market.price)
        self._features = [
            _one_hot([users, devices, *(values[users] for values in market.profiles.values())]),
            _one_hot([np.arange(shape.ads), market.category, market.brand, prices]),
        ]
        self._ids = shape.users, shape.ads
        self._viewers = log["user"] * shape.devices + log["device"]
        self._judged = market.judged * shape.devices + market.judged_devices
        self._log, self._slots = log, shape.slots

    def fit(self, settings: Factors, rows: slice) -> None:
        """Adam on the whole of `rows` at once."""
        random = np.random.default_rng(0)
        viewers, ads = self._viewers[rows], self._log["ad"][rows]
        clicks, slots = self._log["click"][rows].astype(np.float32), self._log["position"][rows] - 1
        tables, penalties = [], []
        for features, ids in zip(self._features, self._ids, strict=True):
            tables.append(random.normal(0, 0.03, (features.shape[1], 1 + settings.rank)).astype(np.float32))
            penalty = np.full_like(tables[-1], settings.field_penalty)
            penalty[:ids] = settings.id_penalty
            penalty[:, 0] = settings.bias_penalty
            penalties.append(penalty)
        self._weights = [*tables, np.full(self._slots, logit(clicks.mean()), np.float32)]
        means = [np.zeros_like(weights) for weights in self._weights]
        squares = [np.zeros_like(weights) for weights in self._weights]
        for step in range(1, _STEPS + 1):
            left, right = self._sides()
            errors = self._rates(left, right, rows) - clicks
            cells = scipy.sparse.coo_array((errors, (viewers, ads)), shape=(len(left), len(right)))
            left[:, 0] = right[:, 0] = 1
            gradients = [
                self._features[0].T @ (cells @ right) + penalties[0] * tables[0],
                self._features[1].T @ (cells.T @ left) + penalties[1] * tables[1],
                np.bincount(slots, errors, self._slots),
            ]
            pace = 0.05 * min(1, 2 * (1 - step / _STEPS)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            for weights, gradient, mean, square in zip(self._weights, gradients, means, squares, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient**2 - square)
                weights -= pace * mean / (np.sqrt(square) + 1e-8)

    def logged_rates(self, rows: slice) -> np.ndarray:
        left, right = self._sides()
        return self._rates(left, right, rows)

    def judged_rates(self) -> np.ndarray:
        left, right = self._sides()
        left = left[self._judged]
        logits = left[:, 1:] @ right[:, 1:].T + left[:, :1] + right[:, 0]
        return np.mean([expit(logits + term) for term in self._weights[2]], axis=0)

    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self._features[0] @ self._weights[0], self._features[1] @ self._weights[1]

    def _rates(self, left: np.ndarray, right: np.ndarray, rows: slice) -> np.ndarray:
        left, right = left.take(self._viewers[rows], axis=0), right.take(self._log["ad"][rows], axis=0)
        biases = left[:, 0] + right[:, 0] + self._weights[2][self._log["position"][rows] - 1]
        return expit(np.einsum("nk,nk->n", left[:, 1:], right[:, 1:]) + biases)


def _one_hot(columns: list[np.ndarray]) -> scipy.sparse.csr_array:
    blocks = [scipy.sparse.eye_array(column.max() + 1, dtype=np.float32, format="csr")[column] for column in columns]
    return scipy.sparse.hstack(blocks, format="csr")


def _loss(rates: np.ndarray, clicks: np.ndarray) -> float:
    return float(-np.log(np.where(clicks, rates, 1 - rates)).mean())
