"""A front end's way into the ledger: the calls that are waiting share one transaction, and so one flush to the disk."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from app.front.trial import TrialRequests
from index.catalog.bulk import MAX_BULK
from index.catalog.database import clock
from index.delivery.budgets import KnownBudgets
from index.delivery.events import Event, Refusal, check_event
from index.delivery.ledger import Outcome, in_turns, record, token_key
from index.delivery.tokens import Tokens
from index.delivery.traffic import HOUR, count_requests
from index.delivery.upkeep import Upkeep
from index.errors import Fault, OverloadedError, UnavailableError
from index.workspace import Workspace
from scheduler.repeating import repeating
from towers.errors import InputError

log = logging.getLogger("adframe")
_MOST_WAITING = 20 * MAX_BULK  # events
_UPKEEP_SECONDS = 1
_TRAFFIC_SECONDS = 60
_Waiting = tuple[Sequence[Any], asyncio.Future[list[Outcome]]]


class Recorder:
    def __init__(self, workspace: Workspace) -> None:
        self._database, self._settings = workspace.database, workspace.config.delivery
        self._history_length = workspace.config.training.history_length
        self._budgets = KnownBudgets()
        self.tokens = Tokens(token_key(self._database))
        # Its own thread, so that events never hold the threads on which a pause waits for its turn.
        self._writer = ThreadPoolExecutor(1, "adframe_events")
        self._waiting: deque[_Waiting] = deque()
        self._waiting_events = 0
        self._writing: asyncio.Task[None] | None = None
        self.recommendations = 0  # that this front end has answered
        self.trial = TrialRequests(workspace)
        self._counted = 0
        self._counted_at = time.monotonic()
        self._stopping = threading.Event()
        self._upkeep = Upkeep(workspace, self._stopping)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        steps = (self._keep_ledger, self.trial.follow_trial)
        threads = [repeating(step, _UPKEEP_SECONDS, self._stopping) for step in steps]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            if self._writing:
                await self._writing
            self._writer.shutdown()
            for thread in threads:
                thread.join()
            with contextlib.suppress(UnavailableError):
                self.trial.store()

    async def record(self, events: Sequence[Any]) -> list[Outcome]:
        """Events as they were sent. Those that count are on the disk when it returns."""
        if not events:
            return []
        if self._waiting_events + len(events) > _MOST_WAITING:
            raise OverloadedError("too many events are waiting to be stored; send these again shortly")
        future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self._waiting.append((events, future))
        self._waiting_events += len(events)
        self._writing = self._writing or asyncio.create_task(self._write_waiting())
        return await future

    async def _write_waiting(self) -> None:
        while self._waiting:
            events: list[Any] = []
            calls: list[tuple[slice, asyncio.Future[list[Outcome]]]] = []
            while self._waiting and (not calls or len(events) + len(self._waiting[0][0]) <= MAX_BULK):
                own, future = self._waiting.popleft()
                calls.append((slice(len(events), len(events) + len(own)), future))
                events += own
            outcomes = await asyncio.get_running_loop().run_in_executor(self._writer, self._write, events)
            self._waiting_events -= len(events)
            for own_part, future in calls:
                if future.done():
                    continue
                if isinstance(outcomes, Fault):
                    future.set_exception(outcomes.error())
                else:
                    future.set_result(outcomes[own_part])
        self._writing = None

    def _write(self, sent: Sequence[Any]) -> list[Outcome] | Fault:
        """Checking is done here too, so that other threads do not take the GIL from one that holds the write lock."""
        try:
            checked = [self._checked(event) for event in sent]
            stored: list[Outcome] = []
            for events in in_turns(self._database, [event for event in checked if isinstance(event, Event)]):
                with self._database.write() as connection:
                    stored += record(connection, events, clock(connection), self._history_length, self._budgets)
        except Exception as error:
            if not isinstance(error, UnavailableError):
                log.exception("some events could not be stored")
            return Fault.of(error)
        outcomes = iter(stored)
        return [next(outcomes) if isinstance(event, Event) else event for event in checked]

    def _checked(self, sent: Any) -> Event | Refusal:
        try:
            return check_event(sent, self.tokens, self._settings, time.time())
        except InputError as error:
            return Refusal.of(error)

    def _keep_ledger(self) -> None:
        answered = self.recommendations
        if answered > self._counted and time.monotonic() >= self._counted_at + _TRAFFIC_SECONDS:
            count_requests(self._database, {int(time.time() // HOUR): answered - self._counted})
            self._counted = answered
            self._counted_at = time.monotonic()
        self._upkeep.run(self._database.clock())
