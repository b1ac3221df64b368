"""What the route modules share. Bodies are parsed straight from bytes, so each route declares its own schema."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel
from pydantic_core import from_json, to_json
from starlette.responses import Response

from app.answers import Problem
from app.http.problems import MEDIA_TYPE, MalformedError
from app.service import Service

_PROBLEM = {"description": "A problem document.", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}


def documented(
    answer: Any, body: type[BaseModel] | None = None, *, status: int = 200, required: bool = True
) -> dict[str, Any]:
    """The arguments of a route's decorator that describe it in the OpenAPI document."""
    options: dict[str, Any] = {
        "status_code": status,
        "response_model": None,
        "responses": {status: {"model": answer}, "4XX": _PROBLEM, 503: _PROBLEM},
    }
    if body:
        content = {"application/json": {"schema": _inlined(body.model_json_schema())}}
        options["openapi_extra"] = {"requestBody": {"required": required, "content": content}}
    return options


def service_of(request: Request) -> Service:
    return request.app.state.service


async def _body(request: Request) -> bytes:
    return await request.body()


async def _service(request: Request) -> Service:
    return service_of(request)


Bytes = Annotated[bytes, Depends(_body)]
Here = Annotated[Service, Depends(_service)]


def parse_json(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise MalformedError(f"the body is not JSON: {error}") from None


def reply(value: Any, status: int = 200) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, media_type="application/json")


def _inlined(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """A schema with no `$ref`, since its definitions are not among the document's components."""
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = schema.pop("$defs", definitions) or {}
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rsplit("/", 1)[1]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
