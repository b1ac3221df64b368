"""A load generator: ready-made requests over kept-alive loopback connections, from several processes."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import uvloop

_WARM_SECONDS = 0.3


@dataclass(frozen=True)
class Load:
    port: int
    path: str
    bodies: Sequence[bytes]  # an empty one is a GET
    seconds: float
    connections: int
    rate: float | None = None  # requests a second; with none, each connection sends as soon as it is answered


@dataclass(frozen=True)
class Result:
    seconds: float
    latencies: np.ndarray
    errors: int

    @classmethod
    def of(cls, spells: Sequence["Result"]) -> "Result":
        latencies = np.concatenate([spell.latencies for spell in spells])
        return cls(sum(spell.seconds for spell in spells), latencies, sum(spell.errors for spell in spells))

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def p50(self) -> float:
        return self._quantile(0.5)

    @property
    def p99(self) -> float:
        return self._quantile(0.99)

    def columns(self) -> dict[str, float]:
        return {"requests/s": self.rate, "p50 ms": 1e3 * self.p50, "p99 ms": 1e3 * self.p99, "errors": self.errors}

    def _quantile(self, share: float) -> float:
        return float(np.quantile(self.latencies, share)) if len(self.latencies) else np.nan


def apply_load(pool: Executor, processes: int, load: Load) -> Result:
    processes = min(processes, load.connections)
    start = time.monotonic() + 0.1
    shares = [pool.submit(_share, load, processes, number, start) for number in range(processes)]
    latencies, errors = zip(*(share.result() for share in shares), strict=True)
    return Result(load.seconds, np.concatenate(latencies), sum(errors))


def _share(load: Load, processes: int, number: int, start: float) -> tuple[np.ndarray, int]:
    head = b"%s %s HTTP/1.1\r\nHost: load\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests = itertools.cycle(
        [
            head % (b"POST" if body else b"GET", load.path.encode(), len(body)) + body
            for body in load.bodies[number::processes]
        ]
    )
    counted, latencies, errors = start + _WARM_SECONDS, [], [0]
    end = counted + load.seconds

    async def connection(place: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", load.port)
        for step in itertools.count(place, load.connections):
            due = start + step / load.rate if load.rate else max(start, time.monotonic())
            if due >= end:
                break
            if due > time.monotonic():  # a late request counts from when it was due; timers wake late by themselves
                await asyncio.sleep(due - time.monotonic())
                due = time.monotonic()
            writer.write(next(requests))
            header = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(header.split(b"content-length:")[1].split(b"\r")[0]))
            if not header.startswith(b"HTTP/1.1 200"):
                errors[0] += 1
            elif due >= counted:
                latencies.append(time.monotonic() - due)
        writer.close()

    async def together() -> None:
        await asyncio.gather(*(connection(place) for place in range(number, load.connections, processes)))

    uvloop.run(together())
    return np.array(latencies), errors[0]
