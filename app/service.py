"""One serving process: its replica, its engine, and the threads that keep them current."""

import contextlib
import gc
import logging
import secrets
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from app.engine import Engine
from app.metrics import Metrics
from app.settings import Settings, open_workspace
from index.errors import UnavailableError
from index.files import write_atomically
from index.serving.replica import Replica
from kernels.device import describe_device, select_device
from scheduler.manager import Manager
from towers.errors import InputError

log = logging.getLogger("adframe")
TOKEN_FILE = "admin_token"
_POLL_SECONDS = 0.1


class Service:
    """Loading happens on construction, and the threads run inside a `with` block."""

    def __init__(self, root: Path, settings: Settings) -> None:
        self.settings = settings
        device = select_device(settings.device)
        with contextlib.ExitStack() as on_failure:
            self.workspace = on_failure.enter_context(open_workspace(root, settings))
            self.replica = Replica(self.workspace, device, settings.precision)
            self.admin_token = settings.admin_token.get_secret_value() if settings.admin_token else _stored_token(root)
            self.metrics: Metrics = Metrics(self.replica, lambda: self.engine.depth())
            self.engine: Engine = Engine(self.replica, settings.limits, self.metrics.batch)
            self.manager = Manager(self.replica, settings.schedule, settings.rebuilds, self.metrics.build)
            on_failure.pop_all()
        self._stopping = threading.Event()
        # Each has a thread, so that a pause never waits behind a swap or a merge.
        self._followers = [
            threading.Thread(target=self._repeat, args=(step,), name=f"adframe_{step.__name__}", daemon=True)
            for step in (self.replica.catch_up, self.replica.follow, self.replica.compact)
        ]

    def __enter__(self) -> Self:
        self.engine.start()
        self.manager.start()
        for thread in self._followers:
            thread.start()
        log.info("ready", extra=self.describe())
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self.engine.stop()
        self.manager.stop()
        for thread in self._followers:
            thread.join()
        self.workspace.database.close()

    def fault(self) -> str | None:
        dead = [thread.name for thread in (*self._followers, *self.manager.threads) if not thread.is_alive()]
        return self.engine.fault() or (f"the thread {dead[0]} has ended" if dead else None)

    def describe(self) -> dict[str, Any]:
        generation, device = self.replica.arms.active, self.replica.device
        executor = {"executor": f"dpiframe {device.type} {self.settings.precision}"} if generation.rankers else {}
        return {
            "generation": generation.id,
            "model": generation.manifest.recipe.model,
            "ads": generation.manifest.ads,
            "device": describe_device(device),
            "backends": {**generation.overlay.base.index.backends, **executor},
            "staleness_seconds": round(self.replica.staleness(), 3),
        }

    def _repeat(self, step: Callable[[], None]) -> None:
        pause = _POLL_SECONDS
        while not self._stopping.wait(pause):
            try:
                step()
                pause = _POLL_SECONDS
            except Exception as error:
                expected = isinstance(error, UnavailableError | InputError)
                log.error("%s will be tried again: %s", step.__name__, error, exc_info=not expected)
                pause = 1


def tune_interpreter() -> None:
    """For a process that only serves, once it has loaded."""
    # The engine gives up the GIL at every launch, and would wait the default 5 ms for it each time that a loader runs.
    sys.setswitchinterval(0.0001)
    # A full collection would walk every object that the imports made, and stall all threads for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def _stored_token(root: Path) -> str:
    path = root / TOKEN_FILE
    with FileLock(root / ".token.lock"):
        if not path.exists() or not path.read_text().strip():
            write_atomically(path, secrets.token_urlsafe(32) + "\n", mode=0o600)
    log.info("ADFRAME_ADMIN_TOKEN is not set, so the admin token is the one in %s", path)
    return path.read_text().strip()
