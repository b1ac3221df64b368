"""The bounded queue, and who answers whatever is waiting in it as a batch.

Batches run one at a time. A quick one runs on the event loop: on a GPU it takes less time than waking a thread and
sharing the GIL with it. One that is slow, or may wait on another machine, runs on the worker thread, so that refusals,
health checks and admin calls are answered meanwhile.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.settings import Limits
from index.engine.generation import Generation
from index.engine.pipeline import Answer, Tally
from index.engine.replica import Replica
from index.errors import UnavailableError
from index.query.requests import Request
from kernels.device import check_alive

log = logging.getLogger("adframe")
_IDLE_CHECK_SECONDS = 1.0
_STUCK_SECONDS = 120
# For each request. Beside an H200 a lone one took up to 3.5 ms, most of which a batch would share.
_QUICK_SECONDS = 0.004


class OverloadedError(UnavailableError):
    code = "overloaded"


class Reply(NamedTuple):
    arm: str
    result: Answer | Exception


class _Waiting(NamedTuple):
    request: Request
    deliver: Callable[[Reply], None]
    arrived: float
    usual: bool


_Replies = list[tuple[_Waiting, Reply]]


class Engine:
    def __init__(self, replica: Replica, limits: Limits, observe: Callable[[int, float, Tally], None]) -> None:
        self._replica, self._limits, self._observe = replica, limits, observe
        self._queue: deque[_Waiting] = deque()
        self._busy = False  # a batch is running, or is about to
        self._handed: queue.SimpleQueue[tuple[asyncio.AbstractEventLoop, list[_Waiting]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="adframe_engine", daemon=True)
        self._cost = 0.0  # recent seconds a request
        self._costs = dict.fromkeys((False, True), _QUICK_SECONDS)  # the same, by `Request.ranks`
        self._heartbeat = time.monotonic()
        self._device_fault: str | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """The server has drained by now."""
        self._handed.put(None)
        self._thread.join(_STUCK_SECONDS)

    def depth(self) -> int:
        return len(self._queue)

    def fault(self) -> str | None:
        """Why this process should be restarted, if it should."""
        if not self._thread.is_alive():
            return "the worker thread has ended"
        if time.monotonic() - self._heartbeat > _STUCK_SECONDS:
            return f"the worker thread has been in one batch for over {_STUCK_SECONDS} s"
        return self._device_fault or self._replica.fault()

    def submit(self, request: Request, body_bytes: int, deliver: Callable[[Reply], None]) -> None:
        """Called on the event loop, as `deliver` will be. One that would wait too long is refused now, cheaply."""
        if fault := self.fault():
            raise UnavailableError(fault)
        depth, limits = self.depth(), self._limits
        if depth >= limits.queue or (depth >= limits.batch and depth * self._cost > limits.wait_seconds):
            raise OverloadedError(f"{depth} requests are waiting already; try again shortly")
        self._queue.append(_Waiting(request, deliver, time.monotonic(), request.is_usual(body_bytes)))
        if not self._busy:
            self._busy = True
            asyncio.get_running_loop().call_soon(self._gather)

    def _gather(self, seen: int = 0) -> None:
        """Let the loop read every request that has arrived, since much of a batch's cost is the same at any size."""
        depth = len(self._queue)
        if seen < depth < self._limits.batch:
            asyncio.get_running_loop().call_soon(self._gather, depth)
        else:
            self._take_batch()

    def _take_batch(self) -> None:
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._limits.batch))]
        quick = all(item.usual and self._costs[item.request.ranks] < _QUICK_SECONDS for item in batch)
        if quick and not self._replica.may_wait([item.request for item in batch]):
            self._deliver(self._serve(batch))
        else:
            self._handed.put((asyncio.get_running_loop(), batch))

    def _deliver(self, replies: _Replies) -> None:
        self._busy = bool(self._queue)
        if self._busy:
            asyncio.get_running_loop().call_soon(self._gather)
        for item, reply in replies:
            try:
                item.deliver(reply)
            except Exception:  # the others must get theirs
                log.exception("an answer could not be delivered")

    def _run(self) -> None:
        while True:
            self._heartbeat = time.monotonic()
            try:
                handed = self._handed.get(timeout=_IDLE_CHECK_SECONDS)
            except queue.Empty:
                self._check_device()
                continue
            if handed is None:
                return
            loop, batch = handed
            loop.call_soon_threadsafe(self._deliver, self._serve(batch))

    def _serve(self, batch: Sequence[_Waiting]) -> _Replies:
        try:
            return self._replies(batch)
        except Exception as error:  # a fault of the engine's own must not leave its callers waiting
            log.exception("a batch failed")
            return [(item, Reply("", error.with_traceback(None))) for item in batch]

    def _replies(self, batch: Sequence[_Waiting]) -> _Replies:
        started, arms, tally = time.monotonic(), self._replica.arms, Tally()
        replies: _Replies = []
        groups: dict[Generation, list[_Waiting]] = defaultdict(list)
        for item in batch:
            if started - item.arrived > self._limits.deadline_seconds:
                late = OverloadedError("the request passed its deadline in the queue")
                replies.append((item, Reply("", late)))
            else:
                groups[arms.pick(item.request)].append(item)
        for generation, items in groups.items():
            results = self._answer(generation, [item.request for item in items], tally)
            arm = "active" if generation is arms.active else "canary"
            replies += [(item, Reply(arm, result)) for item, result in zip(items, results, strict=True)]
        if answered := sum(not isinstance(reply.result, Exception) for _, reply in replies):
            seconds, weight = time.monotonic() - started, min(0.5, 0.02 * answered)
            self._cost += weight * (seconds / answered - self._cost)
            # Ranking can cost a hundred times what retrieval does, so it is charged with the whole batch.
            ranks = tally.ranked_users > 0
            self._costs[ranks] += weight * (seconds / (tally.ranked_users or answered) - self._costs[ranks])
        self._observe(len(batch), started - batch[0].arrived, tally)
        return replies

    def _answer(
        self, generation: Generation, requests: Sequence[Request], tally: Tally
    ) -> Sequence[Answer | Exception]:
        try:
            return self._replica.answer(generation, requests, tally)
        except Exception as error:
            self._check_device()
            if len(requests) > 1 and not self._device_fault:
                log.warning("a batch failed, so its requests are answered one by one: %s", repr(error))
                return [self._answer(generation, [request], tally)[0] for request in requests]
            if not isinstance(error, UnavailableError):
                log.exception("a request failed")
            failure = UnavailableError(self._device_fault) if self._device_fault else error.with_traceback(None)
            return [failure] * len(requests)

    def _check_device(self) -> None:
        try:
            check_alive(self._replica.device)
        except RuntimeError as error:
            if self._device_fault is None:
                log.critical("the device has failed, and the process needs a restart: %s", error)
            self._device_fault = f"the device has failed: {str(error).splitlines()[0]}"
        else:
            self._device_fault = None
