"""The `/v1` routes."""

import orjson
from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from app import answers
from app.http.routing import documented, reply, service_of
from index.serving import requests

router = APIRouter(prefix="/v1", tags=["serving"])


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
    """Why an ad was, or was not, returned for a request."""
    return await _answer(request, requests.Explain)


@router.get("/schema", **documented(answers.Fields))
async def schema(request: Request) -> Response:
    """The fields that the serving models and rules use."""
    generation = service_of(request).replica.arms.active
    served = {"generation": generation.id, "model": generation.manifest.recipe.model}
    return reply(
        {**served, "request_id": request.scope["request_id"], **await run_in_threadpool(generation.describe_fields)}
    )


async def _answer(request: Request, kind: type[requests.Request]) -> Response:
    service = service_of(request)
    arm, result = await service.engine.submit(kind.model_validate_json(await request.body()))
    request.scope["arm"] = arm
    if isinstance(result, Exception):
        raise result
    result["request_id"] = request.scope["request_id"]
    if kind is requests.Recommend:
        service.metrics.recommended(arm, [ad["ctr"] for ad in result["ads"]])
    try:
        return Response(orjson.dumps(result), media_type="application/json")
    except orjson.JSONEncodeError:  # an ad's field holds an integer past 64 bits
        return reply(result)
