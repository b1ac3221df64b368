"""One serving process: its replica, its engine, and the threads that keep them current."""

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

from app import __version__
from app.engine import Engine
from app.metrics import Metrics
from app.settings import Settings, open_workspace
from app.tokens import stored_token
from index.catalog.sweeper import Sweeper
from index.engine.replica import Replica
from index.errors import UnavailableError
from index.presence import Presence, Report
from index.workspace import Workspace
from kernels.device import describe_device, select_device
from kernels.ranking import Precision
from scheduler.rebuilds.manager import Manager
from scheduler.repeating import repeating

log = logging.getLogger("adframe")
_POLL_SECONDS = 0.1
MakeReplica = Callable[[Workspace, torch.device, Precision], Replica]


class Service:
    """Loading happens on construction, and the threads run inside a `with` block."""

    def __init__(self, root: Path, settings: Settings, make_replica: MakeReplica = Replica) -> None:
        self.settings = settings
        device = select_device(settings.device)
        with contextlib.ExitStack() as on_failure:
            self.workspace = on_failure.enter_context(open_workspace(root, settings))
            self.replica = make_replica(self.workspace, device, settings.precision)
            token = settings.admin_token
            self.admin_token = token.get_secret_value() if token else stored_token(self.workspace)
            self.metrics: Metrics = Metrics(self.replica, lambda: self.engine.depth())
            self.engine: Engine = Engine(self.replica, settings.limits, self.metrics.batch)
            self.manager = Manager(self.replica, settings.schedule, settings.rebuilds, self.metrics.build)
            on_failure.pop_all()
        self.presence, self._device_name = Presence(self.workspace.database), describe_device(device)
        self._stopping = threading.Event()
        self._sweeper = Sweeper(self.workspace.database, self.workspace.lease("sweep"), self._stopping)
        steps = (self.replica.catch_up, self.replica.follow, self.replica.compact, self._sweeper.sweep, self.report)
        # Each has a thread, so that a pause never waits behind a swap or a merge.
        self._followers = [repeating(step, _POLL_SECONDS, self._stopping) for step in steps]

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
        with contextlib.suppress(UnavailableError):
            self._sweeper.sweep()
        self.presence.leave()
        self.workspace.database.close()

    def fault(self) -> str | None:
        dead = [thread.name for thread in (*self._followers, *self.manager.threads) if not thread.is_alive()]
        return self.engine.fault() or (f"the thread {dead[0]} has ended" if dead else None)

    def obstacle(self) -> str | None:
        """Why requests should go to another replica, if they should."""
        stale, limit = self.replica.staleness(), self.settings.fleet.max_staleness_seconds
        too_stale = f"this replica is {stale:.1f} s stale (fleet.max_staleness_seconds is {limit:g})"
        return self.fault() or (too_stale if stale > limit else None)

    def report(self) -> None:
        arms = self.replica.arms
        report = Report(
            role="replica",
            version=__version__,
            device=self._device_name,
            ready=not self.obstacle(),
            builds=self.manager.leading,
            generation=arms.active.id,
            canary=arms.canary.id if arms.canary else None,
            loading=self.replica.loading,
            position=arms.active.overlay.position,
            staleness_seconds=round(self.replica.staleness(), 3),
        )
        self.presence.report(report)

    def describe(self) -> dict[str, Any]:
        generation, device = self.replica.arms.active, self.replica.device
        executor = {"executor": f"dpiframe {device.type} {self.settings.precision}"} if generation.rankers else {}
        return {
            "generation": generation.id,
            "model": generation.manifest.recipe.model,
            "ads": generation.manifest.ads,
            "device": self._device_name,
            "backends": {**generation.overlay.base.index.backends, **executor},
            "staleness_seconds": round(self.replica.staleness(), 3),
        }
