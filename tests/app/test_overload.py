"""Ten times the load that the engine can hold, sent straight to the application so that no client is the limit."""

import asyncio
import time
from collections import Counter

from app.http.application import create_application
from app.settings import load_settings
from index.engine.replica import Replica
from tests.app.servers import halves

COST_SECONDS = 0.004


async def retrieve(application):
    sent = []

    async def receive():
        return {"type": "http.request", "body": b'{"features": {}, "k": 1}'}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/retrieve", "query_string": b"", "headers": []}
    await application({**scope, "http_version": "1.1"}, receive, send)
    return sent[0]["status"]


async def flood(application):
    """Returns every status, how many requests were still unanswered at the end, and the next request's status."""
    for _ in range(6):  # the engine judges a wait by recent batches, so it is shown some first
        assert set(await asyncio.gather(*(retrieve(application) for _ in range(32)))) == {200}
    requests, started = [], time.monotonic()
    while len(requests) < 4_000:
        due = min(int(10 * (time.monotonic() - started) / COST_SECONDS), 4_000)
        requests += [asyncio.create_task(retrieve(application)) for _ in range(due - len(requests))]
        await asyncio.sleep(0.001)
    await asyncio.sleep(0)  # one turn of the loop, which is all that a refusal may take
    backlog = sum(not request.done() for request in requests)
    return Counter(await asyncio.gather(*requests)), backlog, await retrieve(application)


def test_a_flood_is_refused_at_once_and_leaves_under_a_second_of_work(supplied, monkeypatch):
    answer = Replica.launch

    def slow(self, generation, requests, *others):
        time.sleep(COST_SECONDS * len(requests))
        return answer(self, generation, requests, *others)

    monkeypatch.setattr(Replica, "launch", slow)
    settings = load_settings(supplied[0], {"device": "cpu", "limits": {"deadline_seconds": 120}})

    async def connected(front):
        async with front.connected(None):
            return await flood(create_application(front))

    with halves(supplied[0], settings) as (_, front):
        statuses, backlog, after = asyncio.run(connected(front))
    assert set(statuses) == {200, 503}
    assert 0 < backlog * COST_SECONDS < 1
    assert after == 200
