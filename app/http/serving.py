"""The `/v1` routes."""

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app import answers
from app.http.routing import documented, reply, service_of
from app.service import Service
from index.serving import requests
from index.serving.batch import answer_json

router = APIRouter(prefix="/v1", tags=["serving"])
_JSON = "application/json"
BUSY: dict[str, type[requests.Request]] = {
    "/v1/retrieve": requests.Retrieve,
    "/v1/recommend": requests.Recommend,
    "/v1/score": requests.Score,
}


# The first three describe their routes. `shortcut` answers in their place, in the same way.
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
    return Response(await _ask(service_of(request), kind, await request.body(), request.scope), media_type=_JSON)


def shortcut(service: Service) -> ASGIApp:
    """Answers a POST to a route in `BUSY` without FastAPI, whose dispatch costs as much as a small search."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        scope["route_path"] = scope["path"]
        body = await _ask(service, BUSY[scope["path"]], await _body(receive), scope)
        headers = [(b"content-type", _JSON.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return answer


async def _body(receive: Receive) -> bytes:
    parts, more = [], True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        more = message.get("more_body", False)
    return b"".join(parts)


async def _ask(service: Service, kind: type[requests.Request], body: bytes, scope: Scope) -> bytes:
    scope["arm"], result = await service.engine.submit(kind.parse(body), len(body))
    if isinstance(result, Exception):
        raise result
    result["request_id"] = scope["request_id"]
    if kind is requests.Recommend:
        service.metrics.recommended(scope["arm"], result["ads"].column("ctr"))
    return answer_json(result)
