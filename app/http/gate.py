"""What every request passes: its id, its token, the limit on its body, the logs and the metrics."""

import hmac
import itertools
import logging
import re
import secrets
import time
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.problems import TooLargeError, UnauthorizedError, problem_response
from app.service import Service

log, audit = logging.getLogger("adframe"), logging.getLogger("adframe.audit")
_CALLERS_ID = re.compile(rb"[A-Za-z0-9_.:-]{1,128}")
_ADMIN, _USERS = "/admin", "/admin/users/"


class Gate:
    def __init__(self, service: Service) -> None:
        self.service, self._settings = service, service.settings
        self._admin_token = service.admin_token.encode()
        self._api_token = self._settings.api_token.get_secret_value().encode() if self._settings.api_token else None
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count()

    def request_id(self, headers: Mapping[bytes, bytes]) -> str:
        sent = headers.get(b"x-request-id")
        return sent.decode() if sent and _CALLERS_ID.fullmatch(sent) else f"{self._prefix}-{next(self._numbers):x}"

    def admit(self, path: str, headers: Mapping[bytes, bytes]) -> int:
        """Check the token and the stated size, before any of the body is read. Returns the limit on the body."""
        admin, limits = path.startswith(_ADMIN), self._settings.limits
        if admin or (self._api_token and path.startswith("/v1")):
            self._check_token(headers.get(b"authorization", b""), admin=admin)
        limit = limits.admin_body_bytes if admin else limits.body_bytes
        _check_size(int(headers.get(b"content-length", 0)), limit)
        return limit

    def is_admin(self, headers: Mapping[bytes, bytes]) -> bool:
        return _bears(headers.get(b"authorization", b""), self._admin_token)

    def problem(self, error: Exception, scope: Scope) -> Response:
        response = problem_response(error, scope["request_id"])
        if response.status_code == 500:
            log.error("a request failed", exc_info=error, extra={"request_id": scope["request_id"]})
        return response

    def record(self, scope: Scope, route: str, status: int, seconds: float) -> None:
        self.service.metrics.request(route, status, scope.get("arm", ""), seconds)
        path = scope["path"]
        audited = path.startswith(_ADMIN) and (scope["method"] != "GET" or path.startswith(_USERS) or status == 401)
        if audited or self._settings.access_log or 400 <= status < 500:
            entry = {
                "request_id": scope["request_id"],
                "method": scope["method"],
                "path": _USERS + "{id}" if path.startswith(_USERS) else path[:600],
                "status": status,
                "seconds": round(seconds, 6),
                "client": scope["client"][0] if scope.get("client") else None,
            }
            (audit if audited else log).info("admin call" if audited else "request", extra=entry)

    def _check_token(self, header: bytes, *, admin: bool) -> None:
        """The admin token opens `/v1` too, for the console."""
        accepted = (self._admin_token,) if admin or not self._api_token else (self._admin_token, self._api_token)
        if not _bears(header, *accepted):
            raise UnauthorizedError(f"send the {'admin' if admin else 'API'} token as `Authorization: Bearer TOKEN`")


class GateMiddleware:
    """Leads an ASGI application's requests through a gate."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app, self._gate = app, gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, headers, gate = time.perf_counter(), dict(scope["headers"]), self._gate
        scope["request_id"], status, received = gate.request_id(headers), 0, 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received, limit)
            return message

        async def marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", scope["request_id"].encode())]
            await send(message)

        try:
            limit = gate.admit(scope["path"], headers)
            scope["by_admin"] = gate.is_admin(headers)
            await self._app(scope, counted, marked)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = gate.problem(error, scope)
            if not status:
                await response(scope, receive, marked)
        route = getattr(scope.get("route"), "path_format", "other")
        return gate.record(scope, route, status, time.perf_counter() - started)


def _bears(header: bytes, *accepted: bytes) -> bool:
    scheme, _, token = header.partition(b" ")
    return scheme.lower() == b"bearer" and any([hmac.compare_digest(token.strip(), own) for own in accepted])  # noqa: C419


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the body is larger than the limit of {limit:,} bytes")
