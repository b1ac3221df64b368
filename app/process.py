"""A process of the server, from its own side: its orders, its tie to the supervisor, and its tuning."""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from app.logs import configure_logging
from app.settings import Settings
from app.wire import Addresses
from index.errors import UnavailableError
from kernels.errors import DeviceError
from towers.errors import InputError

BACKLOG = 2048  # of connections that wait for a front end
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers for them


class Orders(NamedTuple):
    """The supervisor reads the settings once, so a replaced process runs with those of the others."""

    root: Path
    settings: Settings
    admin_token: str
    folder: Path  # of the sockets and the metrics
    listener: socket.socket
    sharded: bool

    @property
    def addresses(self) -> Addresses:
        return Addresses.within(self.folder)


class Child:
    """It tells the supervisor one thing: that it is ready, or why it cannot start."""

    def __init__(self, orders: Orders, supervisor: Connection, replaces: bool) -> None:
        self.orders, self.replaces, self._supervisor = orders, replaces, supervisor
        self.stopping = threading.Event()
        threading.Thread(target=self._obey, name="adframe_supervisor", daemon=True).start()

    def ready(self, description: dict[str, Any] | None = None) -> None:
        self._supervisor.send(description or {})

    def _obey(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self._supervisor.recv():
                self.stopping.set()
        shutil.rmtree(self.orders.folder, ignore_errors=True)  # the supervisor has died
        os._exit(1)


def live(role: str, orders: Orders, supervisor: Connection, replaces: bool) -> None:
    """`role` is the module with the process's `run`. It is imported only here, so that each loads what it needs."""
    for number in (signal.SIGTERM, signal.SIGINT):  # these reach a whole group, and the supervisor orders the ending
        signal.signal(number, lambda *_: None)
    gc.set_threshold(20_000)  # before the imports, which make many objects and little garbage
    child = Child(orders, supervisor, replaces)
    configure_logging(orders.root)
    try:
        importlib.import_module(role).run(child)
    except (InputError, DeviceError, UnavailableError, OSError) as error:
        supervisor.send(str(error))
        sys.exit(1)


def tune_allocators() -> None:
    """Before loading. Allocators keep what a generation has freed for the thread that took it, and any thread may load
    the next: left alone, a process with 100,000 ads grew by 100 MiB in eight swaps.
    """
    pa.set_memory_pool(pa.system_memory_pool())
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_MMAP_THRESHOLD, 1 << 20)
        tune(_TRIM_THRESHOLD, 2 << 20)
        tune(_ARENA_MAX, 2)  # with one for each thread, their gaps came to 40 MiB in 30 swaps, and now to 12


def tune_interpreter() -> None:
    """Once loaded."""
    # A batch gives up the GIL a dozen times, and would wait the default 5 ms for it each time that a loader runs.
    sys.setswitchinterval(0.0001)
    # A full collection would walk every object that the imports made, and stall all threads for tens of milliseconds.
    gc.collect()
    gc.freeze()
