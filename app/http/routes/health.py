"""Health, readiness and metrics."""

import asyncio

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response

from app import answers
from app.http.routing import documented, reply, service_of
from index.errors import UnavailableError

router = APIRouter(tags=["health"])


@router.get("/healthz", **documented(dict[str, str]))
async def healthz(request: Request) -> Response:
    """503 when the device or a thread has failed, and the process should be restarted."""
    if fault := service_of(request).fault():
        raise UnavailableError(fault)
    return reply({"status": "ok"})


@router.get("/readyz", **documented(answers.Ready))
async def readyz(request: Request) -> Response:
    """Whether requests can be answered, and with which generation, device and back ends. 503 when too stale."""
    service = service_of(request)
    if obstacle := service.obstacle():
        raise UnavailableError(obstacle)
    return reply({"status": "ready", **service.describe()})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    # Not in FastAPI's pool, which admin calls that wait for an import can fill.
    return Response(await asyncio.to_thread(service_of(request).metrics.exposition), media_type=CONTENT_TYPE_LATEST)
