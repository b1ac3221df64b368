"""What every request passes: its id, its token, the limit on its body, the logs and the metrics."""

import hmac
import itertools
import logging
import re
import secrets
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.problems import TooLargeError, UnauthorizedError, problem_response
from app.service import Service

log, audit = logging.getLogger("adframe"), logging.getLogger("adframe.audit")
_CALLERS_ID = re.compile(rb"[A-Za-z0-9_.:-]{1,128}")
_USERS = "/admin/users/"


class Gate:
    """ASGI middleware. The token is checked before any of the body is read."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._metrics, self._settings = app, service.metrics, service.settings
        self._admin_token = service.admin_token.encode()
        self._api_token = self._settings.api_token.get_secret_value().encode() if self._settings.api_token else None
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, headers, path = time.perf_counter(), dict(scope["headers"]), scope["path"]
        sent_id = headers.get(b"x-request-id", b"")
        request_id = sent_id.decode() if _CALLERS_ID.fullmatch(sent_id) else f"{self._prefix}-{next(self._numbers):x}"
        scope["request_id"], status = request_id, 0
        admin = path.startswith("/admin")
        limit = self._settings.limits.admin_body_bytes if admin else self._settings.limits.body_bytes
        received = 0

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
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            if admin or (self._api_token and path.startswith("/v1")):
                self._check_token(headers.get(b"authorization", b""), admin=admin)
            _check_size(int(headers.get(b"content-length", 0)), limit)
            await self._app(scope, counted, marked)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = problem_response(error, request_id)
            if response.status_code == 500:
                log.exception("a request failed", extra={"request_id": request_id})
            if not status:
                await response(scope, receive, marked)
        return self._record(scope, status, time.perf_counter() - started, admin=admin)

    def _check_token(self, header: bytes, *, admin: bool) -> None:
        """The admin token opens `/v1` too, for the console."""
        scheme, _, token = header.partition(b" ")
        accepted = (self._admin_token,) if admin or not self._api_token else (self._admin_token, self._api_token)
        if scheme.lower() != b"bearer" or not any([hmac.compare_digest(token.strip(), own) for own in accepted]):  # noqa: C419
            raise UnauthorizedError(f"send the {'admin' if admin else 'API'} token as `Authorization: Bearer TOKEN`")

    def _record(self, scope: Scope, status: int, seconds: float, *, admin: bool) -> None:
        route = scope.get("route_path") or getattr(scope.get("route"), "path_format", "other")
        self._metrics.request(route, status, scope.get("arm", ""), seconds)
        personal = scope["path"].startswith(_USERS)
        audited = admin and (scope["method"] != "GET" or personal or status == 401)
        if audited or self._settings.access_log or 400 <= status < 500:
            entry = {
                "request_id": scope["request_id"],
                "method": scope["method"],
                "path": _USERS + "{id}" if personal else scope["path"][:600],
                "status": status,
                "seconds": round(seconds, 6),
                "client": scope["client"][0] if scope.get("client") else None,
            }
            (audit if audited else log).info("admin call" if audited else "request", extra=entry)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the body is larger than the limit of {limit:,} bytes")
