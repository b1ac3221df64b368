"""The FastAPI application around one `Service`."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from app import __version__
from app.http.gate import Gate, GateMiddleware
from app.http.problems import problem_response
from app.http.routes import catalog, health, lifecycle, pages, serving
from app.service import Service


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the tokens, which `Gate` checks where FastAPI does not see it."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        guarded = ("/admin", "/v1") if self.state.service.settings.api_token else ("/admin",)
        for path, operations in document["paths"].items():
            for operation in operations.values() if path.startswith(guarded) else ():
                operation["security"] = [{"token": []}]
        return document


def create_application(service: Service) -> FastAPI:
    """The service's threads run for as long as the application does."""
    gate = Gate(service)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Gate]]:
        with service:
            yield {"gate": gate}

    application = _Application(
        title="adframe",
        version=__version__,
        summary="Ad retrieval and ranking.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
    )
    application.state.service = service
    application.add_middleware(GateMiddleware, gate=gate)
    for module in (serving, health, catalog, lifecycle, pages):
        application.include_router(module.router)
    return application


async def _no_such_route(request: Request, error: Exception) -> Response:
    return problem_response(error, request.scope["request_id"])
