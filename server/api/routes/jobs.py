"""The routes for requests that are submitted now and fetched later."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from pipelines.errors import BadInputError
from pipelines.request.params import Img2Img, MediaRequest, Txt2Img
from pipelines.request.validation import validate
from server.api import errors, events, openapi
from server.api.handling import (
    Route,
    caller_of,
    note_prompt,
    require_room,
    service_of,
    while_connected,
)
from server.api.parsing import read_fields
from server.api.responses import as_file, as_json, reply_of
from server.api.schemas import Reply
from server.errors import TaskError
from server.jobs import queries
from server.jobs.manager import JobManager
from server.jobs.records import JobRecord
from server.jobs.service import JobService
from server.jobs.snapshots import REQUEST_KINDS
from server.problems import ProblemDetails
from server.requests import ResolvedRequest, State

router = APIRouter(tags=["jobs"], route_class=Route)


class JobSummary(BaseModel):
    id: str
    state: State
    position: int | None = Field(description="In the queue, from 1, while it waits.")
    step: int | None = Field(description="Of the picture that is least far along.")
    steps: int | None
    progress: float = Field(description="From 0 to 1.")
    created: float = Field(description="In Unix time, as are the next three.")
    started: float | None
    finished: float | None
    expires: float | None
    settings: dict[str, Any]
    error: ProblemDetails | None


class JobStatus(JobSummary):
    result: Reply | None


class JobList(BaseModel):
    jobs: list[JobSummary]


def _schema_of(fields: dict[str, Any]) -> type[MediaRequest]:
    """Without a `kind`, the first that has all of the fields."""
    if (kind := fields.pop("kind", None)) is not None:
        if not isinstance(kind, str) or kind not in REQUEST_KINDS:
            raise BadInputError("kind", f"must be one of: {', '.join(REQUEST_KINDS)}")
        return REQUEST_KINDS[kind]
    fitting = (each for each in REQUEST_KINDS.values() if fields.keys() <= each.model_fields.keys())
    return next(fitting, Img2Img if "image" in fields else Txt2Img)


def _summary(record: JobRecord) -> dict[str, Any]:
    step, steps = min(record.steps.values(), default=(None, None))
    shown = record.model_dump(include=set(JobSummary.model_fields))
    return shown | {"step": step, "steps": steps, "expires": record.finished and record.due}


async def _admit(
    service: JobService, schema: type[MediaRequest], fields: dict[str, Any]
) -> ResolvedRequest:
    body = await asyncio.to_thread(validate, schema, fields)
    return await service.resolve(body)


async def readmit(service: JobService, stored: dict[str, Any]) -> ResolvedRequest:
    return await service.resolve_stored(stored)  # TRANSITIONAL


async def keep(
    request: Request, admit_fields: Callable[[dict[str, Any]], Awaitable[ResolvedRequest]]
) -> JobRecord:
    """Submits the request's job, unless its `Idempotency-Key` has one already."""
    job_manager, caller = service_of(request).job_manager, caller_of(request)
    job, digest, record = "", None, None
    if key := request.headers.get("idempotency-key"):
        # A retry may come from another address, so only an API key sets callers apart.
        job = hashlib.sha256(f"{caller.name * caller.has_key} {key}".encode()).hexdigest()[:24]
        record = await job_manager.call(job_manager.store.read, job)
    if record is None:
        require_room(request)
    fields = await read_fields(request)
    if key:
        digest = await asyncio.to_thread(lambda: hashlib.sha256(ascii(fields).encode()).hexdigest())
    if record is None:
        note_prompt(request, resolved := await while_connected(request, admit_fields(fields)))
        record = await job_manager.submit(resolved, caller, job, digest)
    if record.digest != digest:
        raise BadInputError("Idempotency-Key", "has been used for another request")
    return await queries.read(job_manager, record.id) if record.expired else record


async def kept(request: Request, job_id: str) -> tuple[JobManager, JobRecord]:
    job_manager = service_of(request).job_manager
    return job_manager, await queries.read(job_manager, job_id, caller_of(request))


async def image_files(job_manager: JobManager, record: JobRecord) -> list[bytes]:
    return [await queries.image(job_manager, record, index) for index in range(len(record.images))]


async def _result(job_manager: JobManager, record: JobRecord) -> dict[str, Any] | None:
    if record.state != "done":
        return None
    files = await image_files(job_manager, record)
    return await asyncio.to_thread(reply_of, record.images, files, record.settings, record.timings)


async def _events(job_manager: JobManager, record: JobRecord) -> AsyncIterator[bytes]:
    try:
        async for change in queries.changes(job_manager, record, events.HEARTBEAT):
            if isinstance(change, JobRecord):
                yield events.waiting_event((record := change).position)
            else:
                yield events.progress_event(*change)
        name = {"done": "result", "failed": "error"}.get(record.state, record.state)
        data = await _result(job_manager, record) or record.error or {}
        yield await asyncio.to_thread(events.event, name, data)
    except (HTTPException, TaskError) as error:  # it was deleted, or the store is away
        yield events.error_event(error)


@router.post(
    "/jobs", status_code=202, response_model=JobSummary, **openapi.describe_any(REQUEST_KINDS)
)
async def submit(request: Request) -> Response:
    """Queue any of the four kinds of request. `kind` is needed only for a bare `image`."""

    async def admit_any(fields: dict[str, Any]) -> ResolvedRequest:
        if issubclass(schema := _schema_of(fields), Txt2Img) and fields.get("previews") is None:
            fields["previews"] = "auto"
        return await _admit(service_of(request), schema, fields)

    record = await keep(request, admit_any)
    return as_json(_summary(record), 202, {"Location": f"/jobs/{record.id}"})


@router.get("/jobs", response_model=JobList)
async def listing(
    request: Request,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """The caller's jobs, newest first."""
    found = await queries.listed(
        service_of(request).job_manager, caller_of(request), state, offset, limit
    )
    return as_json({"jobs": list(map(_summary, found))})


@router.get("/jobs/{job_id}", response_model=JobStatus)
async def status(request: Request, job_id: str) -> Response:
    """A job's state, and its result once it is done."""
    job_manager, record = await kept(request, job_id)
    return await asyncio.to_thread(
        as_json, _summary(record) | {"result": await _result(job_manager, record)}
    )


@router.delete("/jobs/{job_id}", response_model=JobSummary)
async def delete(request: Request, job_id: str, forget: bool = True) -> Response:
    """Cancel a job, also while it runs. One that has ended is forgotten, if `forget`."""
    job_manager, record = await kept(request, job_id)
    if record.finished and forget:
        await job_manager.call(job_manager.store.delete, job_id)
        return as_json(_summary(record))
    await job_manager.cancel(job_id)
    return as_json(_summary(await queries.read(job_manager, job_id)))


@router.get("/jobs/{job_id}/events", response_class=Response)
async def watch(request: Request, job_id: str) -> Response:
    """Server-sent events, until the job ends. Closing the stream does not cancel it."""
    return events.EventStream(_events(*await kept(request, job_id)))


@router.get("/jobs/{job_id}/images/{index}", response_class=Response)
async def image(request: Request, job_id: str, index: int, wait: bool = False) -> Response:
    """One picture's file. With `wait`, the reply comes when the job has ended."""
    job_manager, record = await kept(request, job_id)
    if not 0 <= index < record.count:
        raise HTTPException(404, f"its pictures are numbered 0 to {record.count - 1}")
    if wait:
        async for _ in request.stream():  # so that the next thing it says is that it has closed
            pass
        record = await while_connected(request, queries.ended(job_manager, record))
    if record.error:
        return Response(
            json.dumps(record.error), record.error["status"], media_type=errors.MEDIA_TYPE
        )
    if record.state != "done":
        raise HTTPException(409, f"the job is {record.state}")
    facts = record.images[index]
    return as_file(await queries.image(job_manager, record, index), facts.format, facts.seed)
