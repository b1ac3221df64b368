"""The admin routes for rebuilds, generations, replicas, the canary and the schedule."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from app import answers
from app.http.routing import Bytes, Here, documented, reply
from app.listing import list_generations, list_replicas
from index.ads import iso_time, show
from index.lifecycle import Canary
from index.query.requests import Body
from scheduler.rebuilds.runs import Run
from scheduler.rebuilds.schedule import StoredSchedule
from towers.errors import InputError

router = APIRouter(prefix="/admin", tags=["lifecycle"])


class RebuildBody(Body):
    activate: bool = True
    train: bool = False
    force: bool = Field(default=False, description="Overrides the gates.")


class SwapBody(Body):
    generation: str
    force: bool = Field(default=False, description="Takes a generation that failed its gates.")


class RollbackBody(Body):
    generation: str | None = Field(default=None, description="409 if the rollback would lead to another.")


class CanaryBody(SwapBody):
    share: float = Field(ge=0, le=1)


class ScheduleBody(Body):
    """An absent key keeps its value, but a new interval or cron sets `timezone` to UTC if no `train_cron` uses it."""

    every_seconds: float | None = Field(default=None, ge=1)
    cron: str | None = None
    timezone: str = "UTC"
    paused: bool = False
    train_cron: str | None = None
    next_runs: list[str] = Field(default=[], exclude=True, description="Ignored, so that an answer can be sent back.")
    next_trainings: list[str] = Field(default=[], exclude=True, description="Ignored too.")


@router.post("/rebuilds", **documented(answers.Rebuild, RebuildBody, status=202, required=False))
def start_rebuild(service: Here, body: Bytes) -> Response:
    """Queue a rebuild. It builds even if nothing has changed."""
    asked = RebuildBody.model_validate_json(body or b"{}")
    service.workspace.generations.check_reachable()
    return reply(_rebuild(service.manager.runs.add(Run(**asked.model_dump()))), 202)


@router.get("/rebuilds", **documented(answers.Rebuilds))
def list_rebuilds(service: Here, limit: Annotated[str, Query(description="How many, at most.")] = "200") -> Response:
    """The history, newest first."""
    if not re.fullmatch("[1-9][0-9]{0,8}", limit):
        raise InputError(f"limit must be a whole number from 1 up, not {show(limit)}")
    return reply({"rebuilds": [_rebuild(run) for run in service.manager.runs.latest(int(limit))]})


@router.get("/rebuilds/{id}", **documented(answers.Rebuild))
def read_rebuild(service: Here, id: str) -> Response:
    return reply(_rebuild(service.manager.runs.get(id)))


@router.get("/generations", **documented(answers.Generations))
def generations(service: Here) -> Response:
    """`active` is what this process serves."""
    active = service.replica.arms.active.id
    return reply(list_generations(service.workspace).model_copy(update={"active": active}))


@router.get("/replicas", **documented(answers.Replicas))
def replicas(service: Here) -> Response:
    """Every process on this catalogue, with what it serves, as it last reported."""
    return reply(list_replicas(service.workspace))


@router.post("/swap", **documented(answers.Activated, SwapBody))
def swap(service: Here, body: Bytes) -> Response:
    """Serve this generation, and lift the pin. If it cannot be loaded, the old one serves on."""
    asked = SwapBody.model_validate_json(body)
    service.replica.swap(asked.generation, force=asked.force)
    return reply(answers.Activated(active=asked.generation, generation=asked.generation, pinned=False))


@router.post("/rollback", **documented(answers.Activated, RollbackBody, required=False))
def roll_back(service: Here, body: Bytes) -> Response:
    """Serve the previous generation, and pin its models, vectors and matrix."""
    generation = service.replica.roll_back(RollbackBody.model_validate_json(body or b"{}").generation)
    return reply(answers.Activated(active=generation, generation=generation, pinned=True))


@router.get("/canary", **documented(answers.Canary))
def read_canary(service: Here) -> Response:
    canary = service.workspace.lifecycle.state().canary
    return reply(answers.Canary(generation=canary.generation if canary else None, share=canary.share if canary else 0))


@router.put("/canary", **documented(answers.Canary, CanaryBody))
def set_canary(service: Here, body: Bytes) -> Response:
    """Send a share of the requests to a second generation."""
    asked = CanaryBody.model_validate_json(body)
    service.replica.set_canary(Canary(generation=asked.generation, share=asked.share), force=asked.force)
    return read_canary(service)


@router.delete("/canary", **documented(answers.Canary))
def end_canary(service: Here) -> Response:
    service.replica.set_canary(None)
    return read_canary(service)


@router.get("/schedule", **documented(answers.Schedule))
def read_schedule(service: Here) -> Response:
    return reply(_schedule(service.manager.schedule.read()))


@router.put("/schedule", **documented(answers.Schedule, ScheduleBody))
def set_schedule(service: Here, body: Bytes) -> Response:
    changes = ScheduleBody.model_validate_json(body).model_dump(exclude_unset=True)
    return reply(_schedule(service.manager.schedule.update(changes)))


def _rebuild(run: Run) -> dict[str, Any]:
    shown = run.model_dump(exclude={"rollbacks"})
    return {key: iso_time(value) if key.endswith("_at") else value for key, value in shown.items()}


def _schedule(kept: StoredSchedule) -> answers.Schedule:
    times = {"next_runs": kept.next_runs("rebuild"), "next_trainings": kept.next_runs("train")}
    return answers.Schedule.model_validate({**dict(kept.schedule), "every_seconds": kept.schedule.interval, **times})
