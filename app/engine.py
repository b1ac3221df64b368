"""The bounded queue, and the one thread that takes whatever is waiting in it as a batch."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.settings import Limits
from index.errors import UnavailableError
from index.serving.batch import Answer, Tally
from index.serving.generation import Generation
from index.serving.replica import Replica
from index.serving.requests import Request
from kernels.device import check_alive

log = logging.getLogger("adframe")
_IDLE_CHECK_SECONDS = 1.0
_STUCK_SECONDS = 120


class OverloadedError(UnavailableError):
    code = "overloaded"


class Reply(NamedTuple):
    arm: str
    result: Answer | Exception


class _Waiting(NamedTuple):
    request: Request
    future: asyncio.Future[Reply]
    arrived: float


class Engine:
    def __init__(self, replica: Replica, limits: Limits, observe: Callable[[int, float, Tally], None]) -> None:
        self._replica, self._limits, self._observe = replica, limits, observe
        self._queue: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="adframe_engine", daemon=True)
        self._cost = 0.0  # recent seconds a request
        self._heartbeat = time.monotonic()
        self._device_fault: str | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Answer what is waiting, and end."""
        self._queue.put(None)
        self._thread.join(_STUCK_SECONDS)

    def depth(self) -> int:
        return self._queue.qsize()

    def fault(self) -> str | None:
        """Why this process should be restarted, if it should."""
        if not self._thread.is_alive():
            return "the worker thread has ended"
        if time.monotonic() - self._heartbeat > _STUCK_SECONDS:
            return f"the worker thread has been in one batch for over {_STUCK_SECONDS} s"
        return self._device_fault or self._replica.fault()

    def submit(self, request: Request) -> asyncio.Future[Reply]:
        """Called on the event loop. A request that would wait too long is refused now, while that is cheap."""
        if fault := self.fault():
            raise UnavailableError(fault)
        depth, limits = self.depth(), self._limits
        if depth >= limits.queue or (depth >= limits.batch and depth * self._cost > limits.wait_seconds):
            raise OverloadedError(f"{depth} requests are waiting already; try again shortly")
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._queue.put(_Waiting(request, future, time.monotonic()))
        return future

    def _run(self) -> None:
        while True:
            self._heartbeat = time.monotonic()
            try:
                batch = [self._queue.get(timeout=_IDLE_CHECK_SECONDS)]
            except queue.Empty:
                self._check_device()
                continue
            while len(batch) < self._limits.batch and not self._queue.empty():
                batch.append(self._queue.get())
            if waiting := [item for item in batch if item]:
                self._serve(waiting)
            if len(waiting) < len(batch):
                return

    def _serve(self, batch: Sequence[_Waiting]) -> None:
        started, arms, tally = time.monotonic(), self._replica.arms, Tally()
        replies: list[tuple[asyncio.Future[Reply], Reply]] = []
        groups: dict[Generation, list[_Waiting]] = defaultdict(list)
        for item in batch:
            if started - item.arrived > self._limits.deadline_seconds:
                replies.append(
                    (item.future, Reply("", OverloadedError("the request passed its deadline in the queue")))
                )
            else:
                groups[arms.pick(item.request)].append(item)
        for generation, items in groups.items():
            results = self._answer(generation, [item.request for item in items], tally)
            arm = "active" if generation is arms.active else "canary"
            replies += [(item.future, Reply(arm, result)) for item, result in zip(items, results, strict=True)]
        batch[0].future.get_loop().call_soon_threadsafe(_deliver, replies)
        weight = min(0.5, 0.02 * len(batch))
        self._cost += weight * ((time.monotonic() - started) / len(batch) - self._cost)
        self._observe(len(batch), started - batch[0].arrived, tally)

    def _answer(
        self, generation: Generation, requests: Sequence[Request], tally: Tally
    ) -> Sequence[Answer | Exception]:
        try:
            return self._replica.answer(generation, requests, tally)
        except Exception as error:
            self._check_device()
            if len(requests) > 1 and not self._device_fault:  # one by one, so that only the request at fault fails
                return [self._answer(generation, [request], tally)[0] for request in requests]
            if not isinstance(error, UnavailableError):
                log.exception("a request failed")
            return [UnavailableError(self._device_fault) if self._device_fault else error.with_traceback(None)] * len(
                requests
            )

    def _check_device(self) -> None:
        try:
            check_alive(self._replica.device)
        except RuntimeError as error:
            if self._device_fault is None:
                log.critical("the device has failed, and the process needs a restart: %s", error)
            self._device_fault = f"the device has failed: {str(error).splitlines()[0]}"
        else:
            self._device_fault = None


def _deliver(replies: Sequence[tuple[asyncio.Future[Reply], Reply]]) -> None:
    for future, reply in replies:
        if not future.done():
            future.set_result(reply)
