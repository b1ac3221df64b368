"""A process that runs the schedule and the rebuilds and serves no ads, which keeps builds off the serving GPUs."""

import logging
import time
from pathlib import Path

import prometheus_client as prometheus

from app import __version__
from app.logs import configure_logging
from app.metrics import builds_counter
from app.settings import Settings, open_workspace, url_of
from app.signals import stop_signals
from index.errors import UnavailableError
from index.presence import Presence, Report
from kernels.device import describe_device, select_device
from scheduler.rebuilds.manager import Manager
from scheduler.rebuilds.standalone import NoReplica
from towers.errors import InputError

log = logging.getLogger("adframe")
_POLL_SECONDS = 0.2


def run_builder(root: Path, settings: Settings) -> None:
    """Until SIGTERM or SIGINT. Its port answers every path with its metrics, which also shows that it is alive."""
    device = select_device(settings.device)
    configure_logging(root)
    registry = prometheus.CollectorRegistry()
    builds = builds_counter(registry)
    try:
        server, _ = prometheus.start_http_server(settings.port, settings.host, registry)
    except OSError as error:
        raise InputError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
    with stop_signals() as signals, server, open_workspace(root, settings) as workspace:
        rebuilds = settings.rebuilds.model_copy(update={"here": True})
        manager = Manager(
            NoReplica(workspace, device), settings.schedule, rebuilds, lambda run: builds.labels(run.state).inc()
        )
        presence, name = Presence(workspace.database), describe_device(device)
        manager.start()
        log.info("ready", extra={"role": "builder", "url": url_of(settings.host, server.server_port), "device": name})
        try:
            while not signals:
                if dead := [thread.name for thread in manager.threads if not thread.is_alive()]:
                    raise UnavailableError(f"the thread {dead[0]} has ended")
                presence.report(
                    Report(role="builder", version=__version__, device=name, ready=True, builds=manager.leading)
                )
                time.sleep(_POLL_SECONDS)
        finally:
            manager.stop()
            presence.leave()
            server.shutdown()
