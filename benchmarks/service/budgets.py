"""A server's state once delivery is in use: every campaign has a budget and a cap, and users have seen ads."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from app.settings import load_settings, open_workspace
from benchmarks.delivery.workload import simulated_events
from benchmarks.service.parts import RECOMMEND
from benchmarks.service.servers import Server
from benchmarks.service.workload import CAMPAIGNS
from index.delivery.budgets import put_budget
from index.delivery.ledger import token_key
from index.delivery.tokens import Tokens

_CAP, _ANSWERS_SEEN = 3, 5
_EVENTS_A_CALL, _SENDERS = 2_000, 8


def add_budgets(root: Path) -> None:
    with open_workspace(root, load_settings(root)) as workspace, workspace.database.write() as connection:
        for number in range(CAMPAIGNS):
            limits = {"daily_budget": 10**9, "cap_impressions": _CAP, "cap_seconds": 86_400}
            put_budget(connection, f"c{number}", time.time(), **limits)


def show_ads(server: Server, bodies: Sequence[bytes]) -> int:
    """Each request's user sees several answers, and so uses up some caps. Returns the number of events."""
    count, first_ads = 0, set[str]()
    with ThreadPoolExecutor(_SENDERS) as senders:
        for number in range(_ANSWERS_SEEN):
            answers = list(senders.map(lambda body: server.call("POST", RECOMMEND, body)["ads"], bodies))
            ids = {ad["id"] for ad in answers[0]}
            if number >= _CAP and ids & first_ads:
                raise AssertionError("an ad was shown past its campaign's cap")
            first_ads = ids if number == 0 else first_ads & ids if number < _CAP else first_ads
            count += _send(server, [{"type": "impression", "token": ad["token"]} for ads in answers for ad in ads])
    return count


def add_events(server: Server, root: Path, count: int) -> int:
    """Those of many other users."""
    with open_workspace(root, load_settings(root)) as workspace:
        tokens = Tokens(token_key(workspace.database))
    return _send(server, simulated_events(tokens, np.random.default_rng(7), count))


def _send(server: Server, events: Sequence[dict[str, Any]]) -> int:
    calls = (events[first : first + _EVENTS_A_CALL] for first in range(0, len(events), _EVENTS_A_CALL))
    with ThreadPoolExecutor(_SENDERS) as senders:
        replies = senders.map(lambda own: server.call("POST", "/v1/events", orjson.dumps({"events": own})), calls)
        accepted = sum(reply["accepted"] for reply in replies)
    server.call("GET", "/admin/reports?to=2000-01-01")  # which sums them now, and not during a measurement
    return accepted
