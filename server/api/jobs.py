"""The routes for requests that are submitted now and fetched later."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from server.api import openapi
from server.api.answering import Route, caller_of, service_of, while_connected
from server.api.bodies import read_fields, validate
from server.api.events import EventStream, events
from server.api.pictures import admit
from server.api.problems import BadInputError, ProblemDetails, problem_of
from server.api.replies import as_file, as_json, negotiate, result_of
from server.api.schemas import Img2Img, Img2Vid, MediaRequest, Reply, Txt2Img, Upscale
from server.runs import Run, State

router = APIRouter(tags=["jobs"], route_class=Route)

_KINDS: dict[str, type[MediaRequest]] = {
    "txt2img": Txt2Img,
    "img2img": Img2Img,
    "upscale": Upscale,
    "img2vid": Img2Vid,
}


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
        if not isinstance(kind, str) or kind not in _KINDS:
            raise BadInputError("kind", f"must be one of: {', '.join(_KINDS)}")
        return _KINDS[kind]
    fitting = (each for each in _KINDS.values() if fields.keys() <= each.model_fields.keys())
    return next(fitting, Img2Img if "image" in fields else Txt2Img)


def _summary(run: Run, request: Request) -> JobSummary:
    least = min(run.progress.values(), key=lambda each: each.step, default=None)
    return JobSummary(
        id=run.id,
        state=run.state,
        position=run.position,
        step=least.step if least else None,
        steps=least.steps if least else None,
        progress=run.fraction,
        created=run.created,
        started=run.started,
        finished=run.finished,
        expires=run.finished and run.finished + service_of(request).settings.job_ttl,
        settings=run.settings,
        error=problem_of(run.error)[0] if run.error else None,
    )


def kept_run(request: Request, job_id: str) -> Run:
    runs = service_of(request).runs
    if run := runs.find(job_id, caller_of(request)):
        return run
    if runs.has_expired(job_id):
        raise HTTPException(410, "that job has expired")
    raise HTTPException(404, "there is no such job")


@router.post("/jobs", status_code=202, response_model=JobSummary, **openapi.describe_any(_KINDS))
async def submit(request: Request) -> Response:
    """Queue any of the four kinds of request. `kind` is needed only for a bare `image`."""
    service, fields = service_of(request), await read_fields(request)
    schema = _schema_of(fields)
    if issubclass(schema, Txt2Img) and fields.get("previews") is None:
        fields["previews"] = "auto"
    body = await asyncio.to_thread(validate, schema, fields)
    file_format, _ = negotiate("text/event-stream", body)
    admitted = await while_connected(request, admit(service, body, file_format))
    run = service.runs.start(admitted, caller_of(request), watched=True, keep=True)
    return as_json(_summary(run, request).model_dump(), 202, {"Location": f"/jobs/{run.id}"})


@router.get("/jobs", response_model=JobList)
async def listing(
    request: Request,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """The caller's jobs, newest first."""
    own = service_of(request).runs.kept_for(caller_of(request))
    page = [run for run in own if state in (None, run.state)][offset : offset + limit]
    return as_json({"jobs": [_summary(run, request).model_dump() for run in page]})


@router.get("/jobs/{job_id}", response_model=JobStatus)
async def status(request: Request, job_id: str) -> Response:
    """A job's state, and its result once it is done."""
    run = kept_run(request, job_id)
    summary = _summary(run, request).model_dump()
    if run.state != "done":
        return as_json(summary | {"result": None})
    return await asyncio.to_thread(
        lambda: as_json(summary | {"result": result_of(run).model_dump()})
    )


@router.delete("/jobs/{job_id}", response_model=JobSummary)
async def delete(request: Request, job_id: str) -> Response:
    """Cancel a job, also while it runs. One that has ended is forgotten."""
    run = kept_run(request, job_id)
    if run.finished:
        service_of(request).runs.forget(run)
    run.cancel()
    await run.ended.wait()
    return as_json(_summary(run, request).model_dump())


@router.get("/jobs/{job_id}/events", response_class=Response)
async def watch(request: Request, job_id: str) -> Response:
    """Server-sent events, until the job ends. Closing the stream does not cancel it."""
    return EventStream(events(kept_run(request, job_id)))


@router.get("/jobs/{job_id}/images/{index}", response_class=Response)
async def image(request: Request, job_id: str, index: int, wait: bool = False) -> Response:
    """One picture's file. With `wait`, the reply comes when the job has ended."""
    run = kept_run(request, job_id)
    if not 0 <= index < len(run.jobs):
        raise HTTPException(404, f"its pictures are numbered 0 to {len(run.jobs) - 1}")
    if wait:
        await request.body()
        await while_connected(request, run.ended.wait())
    job = run.jobs[index]
    if job.succeeded:
        return as_file(job.task, job.outcome.result())
    raise run.error or HTTPException(409, f"the job is {run.state}")
