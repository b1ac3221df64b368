"""The life of a front end's process."""

import threading
from typing import Any

import uvicorn

from app.front.accepting import FairServer
from app.front.service import FrontEnd
from app.http.application import create_application
from app.http.guard import HEAD_BYTES
from app.process import BACKLOG, Child, tune_allocators, tune_interpreter

SERVER_OPTIONS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "h11_max_incomplete_event_size": HEAD_BYTES,
    "backlog": BACKLOG,
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than proxies keep an idle connection, so that they close it first
    "timeout_graceful_shutdown": 30,
}
_REPLACEMENT_PATIENCE = 1.0  # if the engine is away too, callers are told so


def run(child: Child) -> None:
    orders = child.orders
    tune_allocators()
    front = FrontEnd(orders.root, orders.settings, orders.admin_token, orders.addresses)
    application = create_application(front, _REPLACEMENT_PATIENCE if child.replaces else None, child.ready)
    server = FairServer(
        uvicorn.Config(application, http=orders.settings.http_parser, **SERVER_OPTIONS), orders.listener
    )
    tune_interpreter()

    def stop_when_told() -> None:
        child.stopping.wait()
        server.should_exit = True

    threading.Thread(target=stop_when_told, daemon=True).start()
    server.run(sockets=[])
