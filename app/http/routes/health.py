"""Health, readiness and metrics."""

import asyncio
import contextlib

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response

from app import answers
from app.http.routing import documented, front_of, reply
from index.errors import UnavailableError

router = APIRouter(tags=["health"])


@router.get("/healthz", **documented(dict[str, str]))
async def healthz(request: Request) -> Response:
    """503 while the engine is away, or when its device or one of its threads has failed."""
    await front_of(request).call("health")
    return reply({"status": "ok"})


@router.get("/readyz", **documented(answers.Ready))
async def readyz(request: Request) -> Response:
    """Whether requests can be answered, and with which generation, device and back ends. 503 when too stale."""
    return reply({"status": "ready", **await front_of(request).call("readiness")})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics of the whole server. While the engine is away, its gauges are absent."""
    front = front_of(request)
    # Not in FastAPI's pool, which admin calls that wait for an import can fill.
    text = await asyncio.to_thread(front.metrics.exposition)
    with contextlib.suppress(UnavailableError):
        text += await front.call("metrics")
    return Response(text, media_type=CONTENT_TYPE_LATEST)
