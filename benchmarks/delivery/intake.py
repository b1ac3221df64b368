"""Events a second through `adframe serve`, as the stored events grow tenfold."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import psutil
import torch

from app.supervisor import default_workers
from benchmarks.delivery.workload import simulated_events
from benchmarks.service.servers import Server, adframe
from index.delivery.ledger import token_key
from index.delivery.tokens import Tokens
from index.delivery.upkeep import Upkeep
from index.workspace import Workspace

_BATCH, _SENDERS = 1_000, 4


def measure(workspace: Workspace, events: int, workers: int | None) -> Iterator[dict[str, Any]]:
    """Each round's time runs until its events are in the reports' sums too.

    A server moves events to Parquet and drops their receipts only later, so that is done here, and its time is added.
    """
    tokens, random, rounds = Tokens(token_key(workspace.database)), np.random.default_rng(0), {}
    with adframe(workspace.root, torch.device("cpu"), workers) as server:
        server.wait()
        for stored in range(0, 11 * events, events):
            bodies = [
                msgspec.json.encode({"events": simulated_events(tokens, random, _BATCH)})
                for _ in range(events // _BATCH)
            ]
            rounds[stored] = _round(server, bodies)
    later_seconds, later_cpu = (seconds / (11 * events) for seconds in _later_work(workspace))
    for stored in (events, 10 * events):
        acknowledged, summed, cpu = rounds[stored]
        yield {
            "stored before": stored,
            "front ends": workers or default_workers(),
            "acknowledged a second": 1 / acknowledged,
            "and summed": 1 / summed,
            "and archived": 1 / (summed + later_seconds),
            "CPU µs an event, in all": (cpu + later_cpu) * 1e6,
            "load average": os.getloadavg()[0],
        }


def _round(server: Server, bodies: list[bytes]) -> list[float]:
    """For each event: the seconds until it is acknowledged, until it is summed, and of the server's CPU."""
    started, used = time.perf_counter(), _cpu_seconds()
    with ThreadPoolExecutor(_SENDERS) as senders:
        count = sum(senders.map(lambda body: server.call("POST", "/v1/events", body)["accepted"], bodies))
    acknowledged = time.perf_counter()
    server.call("GET", "/admin/reports?to=2000-01-01")
    if count != len(bodies) * _BATCH:
        raise RuntimeError(f"only {count:,} events were accepted")
    spans = (acknowledged - started, time.perf_counter() - started, _cpu_seconds() - used)
    return [seconds / count for seconds in spans]


def _later_work(workspace: Workspace) -> tuple[float, float]:
    """Its seconds on the clock, and of the CPU."""
    upkeep, started, used = Upkeep(workspace, threading.Event()), time.perf_counter(), time.process_time()
    for days in (2, 3):
        upkeep.run(time.time() + days * 86_400)
    if not workspace.event_files.names():
        raise RuntimeError("no event was moved to the store")
    return time.perf_counter() - started, time.process_time() - used


def _cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))
