"""Batches that overlap, as they do beside a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from index.engine.pipeline import Pending
from index.engine.replica import Replica
from index.engine.view import View
from tests.app.servers import ok, serving
from tests.workspaces import wait_until


@pytest.mark.parametrize("fails", [False, True])
def test_a_batch_that_ends_during_the_next_launch_is_answered_then_unless_it_failed(supplied, monkeypatch, fails):
    launch, collect, search = Replica.launch, Pending.collect, View.search
    launched, in_second, first_answered, waited = [], threading.Event(), threading.Event(), []

    def slow_launch(replica, generation, queries, timings):
        if launched:
            in_second.set()
        launched.append(launch(replica, generation, queries, timings))
        if len(launched) == 1:
            wait_until(lambda: client.front.dispatcher.unanswered == 2 and client.service._sockets[0].poll(0))
        return launched[-1]

    def held_search(view, batch, *others):
        if batch.queries[0].k == 2:
            waited.append(first_answered.wait(0.2 if fails else 60))
        return search(view, batch, *others)

    def failing_collect(pending):
        if fails and pending is launched[0]:
            raise RuntimeError("the batch is lost")
        return collect(pending)

    with serving(supplied[0]) as client, ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(Replica, "launch", slow_launch)
        monkeypatch.setattr(View, "search", held_search)
        monkeypatch.setattr(Pending, "collect", failing_collect)
        monkeypatch.setattr(Pending, "done", lambda _: in_second.is_set())
        first = pool.submit(client.post, "/v1/retrieve", json={"features": {}, "k": 1})
        first.add_done_callback(lambda _: first_answered.set())
        wait_until(lambda: launched)
        second = pool.submit(client.post, "/v1/retrieve", json={"features": {}, "k": 2})
        assert len(ok(second.result())["ads"]) == 2
        assert first.result().status_code == (500 if fails else 200)
    assert waited == [not fails]
