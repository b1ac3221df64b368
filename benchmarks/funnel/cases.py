"""The logs and markets that are measured: the files of each, what it asks of a server, and its figures."""

import json
import statistics
import threading
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.funnel import clicks, markets, peers
from benchmarks.funnel.product import ask, digest
from benchmarks.service.servers import Server


class ClickCase:
    part = "clicks"

    def __init__(self, name: str, source: Path, keep: Path, validation: bool) -> None:
        self.name = f"{name}-validation" if validation else name
        self.inputs = keep / "inputs" / self.name
        self._held = clicks.split_log(source, self.inputs, validation=validation)
        self.requests = self._held.requests

    def measure(self, server: Server) -> dict[str, Any]:
        routes = ("retrieve", "recommend")
        return {route: self._held.ranks(ask(server, f"/v1/{route}", self.requests)) for route in routes}

    def figures(self, runs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"users": len(self.requests), **clicks.figures(runs)}


class MarketCase:
    part = "markets"

    def __init__(self, name: str, seed: int, keep: Path) -> None:
        self.name = name
        self.inputs = keep / "inputs" / f"{name}-{seed}"
        self._market = markets.Market(markets.SHAPES[name], seed)
        self._market.write(self.inputs)
        self._fitting = threading.Lock()
        self.requests = [{"user": user, "k": markets.RETURNED} for user in self._market.requests()]

    def peers(self) -> dict[str, float]:
        """They depend on no checkout, so they are kept beside the inputs until their own code changes."""
        record = self.inputs / f"peers-{digest([Path(markets.__file__), Path(peers.__file__)])}.json"
        with self._fitting:
            if not record.exists():
                rates = {"own rate": peers.own_rates(self._market), "factor model": peers.factor_rates(self._market)[0]}
                shares = {name: self._market.judge(each)["share"] for name, each in rates.items()}
                record.write_text(json.dumps(shares))
        return json.loads(record.read_text())

    def measure(self, server: Server) -> dict[str, Any]:
        retrieved = ask(server, "/v1/retrieve", (body | {"bid_weight": 1} for body in self.requests))
        recommended = ask(server, "/v1/recommend", self.requests)
        predicted = np.array([[ad["ctr"] for ad in answer["ads"]] for answer in recommended])
        judged = self._market.judge_returned(_numbers(recommended), predicted)
        return {
            "retrieve": self._market.judge_returned(_numbers(retrieved))["share"],
            "recommend": judged["share"],
            "predicted/true": judged["predicted/true"],
            "calibrated": statistics.fmean(answer["calibrated"] for answer in recommended),
        }

    def figures(self, runs: list[dict[str, Any]]) -> dict[str, Any]:
        return means(runs)


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def _numbers(answers: list[dict[str, Any]]) -> np.ndarray:
    return np.array([[int(ad["id"].removeprefix("a")) for ad in answer["ads"]] for answer in answers])
