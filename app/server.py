"""Running the service under uvicorn, in one process or several."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from app.http.application import create_application
from app.logs import configure_logging
from app.metrics import SHARED_FOLDER
from app.process import tune_allocators, tune_interpreter
from app.service import MakeReplica, Service
from app.settings import Settings, load_settings, open_workspace, url_of
from index.engine.replica import Replica
from index.errors import UnavailableError
from kernels.device import DeviceError, select_device
from scheduler.rebuilds.builder import THREADS, THREADS_ARE_A_SHARE
from towers.errors import InputError

_WORKER_ORDERS = "_ADFRAME_WORKER"
_STARTUP_FAILURE = 3  # the exit status at which uvicorn gives up on its workers, and does not start them again
SERVER_OPTIONS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "http": "app.http.protocol:DirectProtocol",
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than proxies keep an idle connection, so that they close it first
    "timeout_graceful_shutdown": 30,
}


def serve(
    root: Path,
    flags: Mapping[str, Any],
    on_loaded: Callable[[str], None] = lambda url: None,
    make_replica: MakeReplica = Replica,
) -> None:
    """Serve until SIGTERM or SIGINT, and then answer the requests that have begun."""
    settings = load_settings(root, flags)
    settings.check_guarded()
    select_device(settings.device)
    configure_logging(root)
    with _bind(settings) as listener:
        url = url_of(*listener.getsockname()[:2])
        logging.getLogger("adframe").info("starting", extra={"url": url, "workers": settings.workers})
        if settings.workers > 1:
            _supervise(root, flags, settings, listener)
            return
        server = uvicorn.Server(uvicorn.Config(_application(root, settings, make_replica), **SERVER_OPTIONS))
        listener.listen(server.config.backlog)
        on_loaded(url)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again once it has drained
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def worker_application() -> FastAPI:
    """What each worker process runs."""
    root, flags = json.loads(os.environ[_WORKER_ORDERS])
    configure_logging(Path(root))
    try:
        return _application(Path(root), load_settings(Path(root), flags))
    except (InputError, DeviceError) as error:
        logging.getLogger("adframe").critical("%s", error)
        sys.exit(_STARTUP_FAILURE)
    except UnavailableError as error:  # the other workers serve on, and this one is started again
        logging.getLogger("adframe").error("%s", error)
        sys.exit(1)


def _application(root: Path, settings: Settings, make_replica: MakeReplica = Replica) -> FastAPI:
    tune_allocators()
    application = create_application(Service(root, settings, make_replica))
    tune_interpreter()
    return application


def _supervise(root: Path, flags: Mapping[str, Any], settings: Settings, listener: socket.socket) -> None:
    from uvicorn.supervisors import Multiprocess

    open_workspace(root, settings).database.close()  # so that a wrong address ends the command
    config = uvicorn.Config(
        "app.server:worker_application",
        factory=True,
        workers=settings.workers,
        timeout_worker_healthcheck=120,
        **SERVER_OPTIONS,
    )
    if THREADS not in os.environ:
        os.environ |= {THREADS: str(max(1, (os.cpu_count() or 1) // settings.workers)), THREADS_ARE_A_SHARE: "1"}
    with tempfile.TemporaryDirectory(prefix="adframe-metrics-") as shared:
        os.environ |= {SHARED_FOLDER: shared, _WORKER_ORDERS: json.dumps([str(root), flags])}
        supervisor = Multiprocess(config, sockets=[listener])
        supervisor.run()
    if any(process.process.exitcode == _STARTUP_FAILURE for process in supervisor.processes):
        raise InputError("a worker could not start; its message is above")


def _bind(settings: Settings) -> socket.socket:
    """Bound before the slow load, so that a port in use is reported at once."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM
            )[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError as error:
            raise InputError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
        on_failure.pop_all()
    listener.set_inheritable(True)
    return listener
