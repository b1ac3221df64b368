"""The thread that takes queries from the front ends, and answers whatever is waiting as a batch."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import zmq

from app import wire
from index.engine.generation import Generation
from index.engine.replica import Replica
from index.engine.timings import Timings
from index.errors import Fault, OverloadedError, UnavailableError
from index.query.messages import Query, Result
from kernels.device import check_alive
from scheduler.batcher import Batcher, Limits, Waiting
from towers.errors import InputError

log = logging.getLogger("adframe")
_POLL_MILLISECONDS = 100
_IDLE_CHECK_SECONDS = 1.0
_STUCK_SECONDS = 120
_LATE = Fault.of(OverloadedError("the request passed its deadline in the queue"))


class BatchLoop:
    def __init__(self, replica: Replica, limits: Limits, observe: Callable[[int, float, Timings], None]) -> None:
        self._replica, self._observe = replica, observe
        self.batcher = Batcher(limits)
        self._decode_message = msgspec.json.Decoder(wire.Queries).decode
        self._decode_query = msgspec.json.Decoder(Query).decode
        self._heartbeat = self._checked_at = time.monotonic()
        self._device_fault: str | None = None

    def fault(self) -> str | None:
        """Why this process should be replaced, if it should."""
        if time.monotonic() - self._heartbeat > _STUCK_SECONDS:
            return f"the engine has been in one batch for over {_STUCK_SECONDS} s"
        return self._device_fault or self._replica.fault()

    def answer_queries(self, socket: zmq.Socket[bytes], stopping: threading.Event) -> None:
        """The socket is this thread's alone."""
        while not stopping.is_set():
            self._heartbeat = time.monotonic()
            if self.batcher or socket.poll(_POLL_MILLISECONDS):
                self._step(socket)
            elif self._heartbeat > self._checked_at + _IDLE_CHECK_SECONDS:
                self._check_device()

    def _step(self, socket: zmq.Socket[bytes]) -> None:
        while socket.poll(0):
            self._receive(socket)
        batch, late = self.batcher.take(time.monotonic())
        try:
            results = self._run(batch) if batch else []
        except Exception as error:  # a fault of the engine's own must not leave its callers waiting
            log.exception("a batch failed")
            results = [Result(fault=Fault.of(error))] * len(batch)
        by_sender = defaultdict(list)
        for item, result in zip([*batch, *late], results + [Result(fault=_LATE)] * len(late), strict=True):
            by_sender[item.sender].append((item.number, result))
        for sender, own in by_sender.items():
            self._send(socket, sender, own)

    def _receive(self, socket: zmq.Socket[bytes]) -> None:
        sender, queries = socket.recv(), []
        for number, text in self._decode_message(socket.recv()):
            try:
                queries.append((number, self._decode_query(text)))
            except msgspec.DecodeError as error:  # an integer of thousands of digits
                fault = Fault.of(InputError(f"a value of the request or of its stored user cannot be used: {error}"))
                self._send(socket, sender, [(number, Result(fault=fault))])
        self.batcher.add(sender, queries)

    def _send(self, socket: zmq.Socket[bytes], sender: bytes, results: list[tuple[int, Result]]) -> None:
        message = msgspec.json.encode((results, self.batcher.load(sender)))
        socket.send(sender, zmq.SNDMORE)
        socket.send(message)

    def _run(self, batch: Sequence[Waiting]) -> list[Result]:
        started, arms, timings = time.monotonic(), self._replica.arms, Timings()
        results: dict[int, Result] = {}
        groups: dict[Generation, list[int]] = defaultdict(list)
        for number, item in enumerate(batch):
            generation = arms.pick(item.query)
            if item.query.key_columns == generation.key_columns:
                groups[generation].append(number)
            else:
                results[number] = Result(key_columns=generation.key_columns)
        for generation, numbers in groups.items():
            answered = self._answer(generation, [batch[number].query for number in numbers], timings)
            for number, result in zip(numbers, answered, strict=True):
                result.arm = "active" if generation is arms.active else "canary"
                results[number] = result
        self.batcher.record(sum(not result.fault for result in results.values()), time.monotonic() - started)
        self._observe(len(batch), started - batch[0].query.arrived, timings)
        return [results[number] for number in range(len(batch))]

    def _answer(self, generation: Generation, queries: Sequence[Query], timings: Timings) -> list[Result]:
        try:
            if fault := self.fault():
                raise UnavailableError(fault)
            return self._replica.answer(generation, queries, timings)
        except Exception as error:
            self._check_device()
            if len(queries) > 1 and not self.fault():
                log.warning("a batch failed, so its requests are answered one by one: %s", repr(error))
                return [self._answer(generation, [query], timings)[0] for query in queries]
            if not isinstance(error, UnavailableError):
                log.exception("a request failed")
            failure = Fault.of(UnavailableError(self._device_fault) if self._device_fault else error)
            return [Result(fault=failure) for _ in queries]

    def _check_device(self) -> None:
        self._checked_at = time.monotonic()
        try:
            check_alive(self._replica.device)
        except RuntimeError as error:
            if self._device_fault is None:
                log.critical("the device has failed: %s", error)
            self._device_fault = f"the device has failed: {str(error).splitlines()[0]}"
        else:
            self._device_fault = None
