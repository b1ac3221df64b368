"""The campaigns and the events with which the ledger is measured."""

import time
from typing import Any

import numpy as np

from index.delivery.budgets import put_budget
from index.delivery.tokens import Occasion, Tokens
from index.workspace import Workspace

CAMPAIGNS, USERS, ADS = 10_000, 100_000, 100_000
FIELDS = {"country": "DE", "device": "phone", "placement": "search"}
_ADS_AN_ANSWER, _CLICK_RATE = 10, 0.02


def add_campaigns(workspace: Workspace) -> None:
    """Each has a daily budget, and one in ten a cap."""
    with workspace.database.write() as connection:
        for number in range(CAMPAIGNS):
            cap = {} if number % 10 else {"cap_impressions": 3, "cap_seconds": 86_400}
            put_budget(connection, f"c{number}", time.time(), daily_budget=10**9, **cap)


def simulated_events(tokens: Tokens, random: np.random.Generator, count: int) -> list[dict[str, Any]]:
    """Every ad of each answer is shown, and a few are clicked. Users and ads are drawn evenly, which is the worst."""
    events: list[dict[str, Any]] = []
    while len(events) < count:
        occasion = Occasion(time.time(), "g000001", "default", f"u{random.integers(USERS)}", FIELDS)
        ads = random.integers(ADS, size=_ADS_AN_ANSWER).tolist()
        issued = tokens.issue(occasion, [(f"a{ad}", f"adv{ad % 500}", f"c{ad % CAMPAIGNS}", 0.02, 0.5) for ad in ads])
        events += [{"type": "impression", "token": token, "position": rank} for rank, token in enumerate(issued, 1)]
        events += [{"type": "click", "token": token} for token in issued if random.random() < _CLICK_RATE]
    return events[:count]
