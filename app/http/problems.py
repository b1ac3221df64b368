"""Errors as RFC 9457 problem documents. This is the one place that maps an error to a status."""

import http
from collections.abc import Mapping

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from app.answers import Problem
from app.faults import describe_faults
from index.errors import ConflictError, NotFoundError, UnavailableError
from index.storage.urls import redact
from towers.errors import InputError

MEDIA_TYPE = "application/problem+json"


class MalformedError(InputError):
    code = "malformed"


class UnauthorizedError(InputError):
    code = "unauthorized"


class StalledError(InputError):
    code = "stalled"


class TooLargeError(InputError):
    code = "too_large"


_STATUSES: tuple[tuple[type[Exception], int, Mapping[str, str]], ...] = (
    (MalformedError, 400, {}),
    (UnauthorizedError, 401, {"WWW-Authenticate": "Bearer"}),
    (NotFoundError, 404, {}),
    (StalledError, 408, {"Connection": "close"}),
    (ConflictError, 409, {}),
    (TooLargeError, 413, {}),
    (InputError, 422, {}),
    (UnavailableError, 503, {"Retry-After": "1"}),
)


def problem_response(error: Exception, request_id: str) -> Response:
    if isinstance(error, ValidationError):
        error = InputError(describe_faults(error))
    headers: Mapping[str, str]
    status, code, detail, headers = 500, "internal", "the server failed; its log has the cause", {}
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers or {}
        code = http.HTTPStatus(status).name.lower()
    elif known := next((entry for entry in _STATUSES if isinstance(error, entry[0])), None):
        status, code, detail, headers = known[1], getattr(error, "code", "invalid"), str(error), known[2]
    title = http.HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, code=code, detail=redact(detail), request_id=request_id)
    return Response(to_json(problem), status, headers, MEDIA_TYPE)
