"""The CPU time that tokens and caps add to a request, and that a pacer's tick takes from the engine."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.delivery.workload import FIELDS, simulated_events
from index.catalog import tables
from index.catalog.database import pages
from index.delivery.archive import archive, due_batches
from index.delivery.events import check_event
from index.delivery.ledger import record, token_key
from index.delivery.tokens import Occasion, Tokens
from index.delivery.totals import fold
from index.delivery.traffic import HOUR
from index.delivery.viewers import impressions_left
from index.workspace import Workspace
from scheduler.pacing import Pacer


def measure(workspace: Workspace) -> Iterator[dict[str, Any]]:
    database, random = workspace.database, np.random.default_rng(0)
    tokens = Tokens(token_key(database))

    def report_events(count: int) -> None:
        sent = simulated_events(tokens, random, count)
        events = [check_event(event, tokens, workspace.config.delivery, time.time()) for event in sent]
        with database.write() as connection:
            record(connection, events, time.time(), workspace.config.training.history_length)

    occasion = Occasion(time.time(), "g000001", "default", "u12345", FIELDS)
    ads = [(f"a{12345 + number}", "adv123", "c1234", 0.02, 0.5) for number in range(10)]
    length = len(tokens.issue(occasion, ads)[0])
    yield _timed(f"ten tokens of {length} characters", lambda: tokens.issue(occasion, ads))
    report_events(5_000)
    seen = next(pages(database, tables.viewers, tables.viewers.c.seen.is_not(None), rows=1))[0].id
    for name, user in (("no capped campaign", "nobody"), ("a capped campaign", seen)):
        yield _timed(
            f"the caps of a user who has seen {name}", partial(impressions_left, database, {user}, time.time())
        )
    pacer = Pacer(database, lambda allowances: None)
    yield _timed("a tick with no events", pacer.pace)
    yield _timed("a tick after 2,000 events", pacer.pace, before=lambda: report_events(2_000), times=50)
    fold(database)
    due = due_batches(database, time.time() + 2 * HOUR)
    count = sum(batch.events for batch in due)
    yield _timed(
        f"moving {count:,} events to the store", partial(archive, database, workspace.event_files, due), times=1
    )


def _timed(
    name: str, work: Callable[[], object], before: Callable[[], None] = lambda: None, times: int = 2_000
) -> dict[str, Any]:
    seconds = []
    for _ in range(times):
        before()
        started = time.thread_time()
        work()
        seconds.append(time.thread_time() - started)
    return {"what": name, "median CPU µs": statistics.median(seconds) * 1e6}
