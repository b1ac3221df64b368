"""uvicorn's HTTP protocol, with a direct way for the busy routes.

ASGI's task, events and messages are a large part of a request's time on a GPU. A plain POST to a busy route goes from
the parser to the engine, and its answer is one write. Whatever else arrives, such as a chunked, pipelined or refused
request, takes uvicorn's own way to the same routes.
"""

import asyncio
import functools
import time
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.engine import Reply
from app.http.gate import Gate
from app.http.routes.serving import BUSY, rendered
from towers.errors import InputError

_LAST = b"x-request-id: %s\r\n\r\n"
_LAST_CLOSING = b"connection: close\r\n" + _LAST
_ANSWERED = b"content-type: application/json\r\ncontent-length: %d\r\n"


class _Exchange:
    """Stands in for uvicorn's `RequestResponseCycle`, whose attributes the protocol reads and sets."""

    response_complete = response_started = disconnected = False
    message_event = asyncio.Event()  # nothing waits for it

    def __init__(self, scope: Scope, keep_alive: bool) -> None:
        self.scope, self.keep_alive, self.started = scope, keep_alive, time.perf_counter()
        self.parts: list[bytes] = []


class DirectProtocol(HttpToolsProtocol):
    """An application asks for the direct way by putting its `gate` into the lifespan's state."""

    cycle: Any
    _reading: _Exchange | None = None

    def on_headers_complete(self) -> None:
        self._reading = self._exchange()
        if self._reading:
            self.cycle = self._reading
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._reading:
            self._reading.parts.append(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        exchange, self._reading = self._reading, None
        if not exchange:
            return super().on_message_complete()
        body, exchange.parts = b"".join(exchange.parts), []
        answer = functools.partial(self._answer, exchange)
        try:
            request = BUSY[exchange.scope["path"]].parse(body)
            return self.app_state["gate"].service.engine.submit(request, len(body), answer)
        except Exception as error:
            return answer(Reply("", error))

    def _exchange(self) -> _Exchange | None:
        """For a request that may go the direct way."""
        gate: Gate | None = self.app_state.get("gate")
        parser, path = self.parser, self.url.decode("latin-1")
        if not gate or path not in BUSY or parser.get_method() != b"POST":
            return None
        behind = (self.cycle and not self.cycle.response_complete) or self.flow.write_paused
        headers = dict(self.headers)
        if behind or self.expect_100_continue or parser.should_upgrade() or b"content-length" not in headers:
            return None
        try:
            gate.admit(path, headers)
        except InputError:
            return None
        scope = {"method": "POST", "path": path, "client": self.client, "request_id": gate.request_id(headers)}
        return _Exchange(scope, parser.should_keep_alive() and parser.get_http_version() != "1.0")

    def _answer(self, exchange: _Exchange, reply: Reply) -> None:
        gate: Gate = self.app_state["gate"]
        scope, headers = exchange.scope, self.server_state.default_headers
        try:
            status, body = 200, rendered(gate.service, reply, scope)
            content = _ANSWERED % len(body)
        except Exception as error:
            problem = gate.problem(error, scope)
            status, body, content = problem.status_code, bytes(problem.body), b""
            headers = headers + problem.raw_headers
        head = [STATUS_LINE[status], *[b"%s: %s\r\n" % header for header in headers], content]
        head.append((_LAST if exchange.keep_alive else _LAST_CLOSING) % scope["request_id"].encode())
        exchange.response_complete = True
        if not self.transport.is_closing():
            self.transport.write(b"".join([*head, body]))
            if not exchange.keep_alive:
                self.transport.close()
        gate.record(scope, scope["path"], status, time.perf_counter() - exchange.started)
        self.on_response_complete()
