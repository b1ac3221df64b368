"""The `/v1` routes."""

import asyncio

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Scope

from app import answers
from app.engine import Reply
from app.http.routing import documented, reply, service_of
from app.service import Service
from index.engine.pipeline import answer_json
from index.query import requests

router = APIRouter(prefix="/v1", tags=["serving"])
_RECOMMEND = "/v1/recommend"
BUSY: dict[str, type[requests.Request]] = {
    "/v1/retrieve": requests.Retrieve,
    _RECOMMEND: requests.Recommend,
    "/v1/score": requests.Score,
}
"""The routes that `DirectProtocol` answers by itself, when it can."""


@router.post("/retrieve", **documented(answers.Retrieved, requests.Retrieve))
async def retrieve(request: Request) -> Response:
    """The best eligible ads by retrieval score."""
    return await _answer(request, requests.Retrieve)


@router.post("/recommend", **documented(answers.Recommended, requests.Recommend))
async def recommend(request: Request) -> Response:
    """Retrieve candidates, rank them, and return the best by bid times click probability."""
    return await _answer(request, requests.Recommend)


@router.post("/score", **documented(answers.Scored, requests.Score))
async def score(request: Request) -> Response:
    """Click probabilities of the named ads, eligible or not, or of raw rows."""
    return await _answer(request, requests.Score)


@router.post("/explain", **documented(answers.Explained, requests.Explain))
async def explain(request: Request) -> Response:
    """Why an ad was, or was not, returned for a request. Only the admin token shows a stored user's values."""
    return await _answer(request, requests.Explain)


@router.get("/schema", **documented(answers.Fields))
async def schema(request: Request) -> Response:
    """The fields that the serving models and rules use."""
    generation = service_of(request).replica.arms.active
    served = {"generation": generation.id, "model": generation.manifest.recipe.model}
    return reply(
        {**served, "request_id": request.scope["request_id"], **await run_in_threadpool(generation.describe_fields)}
    )


def rendered(service: Service, given: Reply, scope: Scope) -> bytes:
    """The body of the engine's answer. Raises its error, if it gave one."""
    scope["arm"], result = given
    if isinstance(result, Exception):
        raise result
    result["request_id"] = scope["request_id"]
    if scope["path"] == _RECOMMEND:
        service.metrics.recommended(given.arm, result["ads"].column("ctr"))
    return answer_json(result)


async def _answer(request: Request, kind: type[requests.Request]) -> Response:
    service, body = service_of(request), await request.body()
    replies: asyncio.Queue[Reply] = asyncio.Queue()
    asked = kind.parse(body)
    if isinstance(asked, requests.Explain):
        asked.by_admin = request.scope["by_admin"]
    service.engine.submit(asked, len(body), replies.put_nowait)
    return Response(rendered(service, await replies.get(), request.scope), media_type="application/json")
