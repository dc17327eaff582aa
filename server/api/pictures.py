"""The routes that make pictures."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipelines.catalog.tasks import Format
from server.api import events, openapi
from server.api.admission import Admitted, admit_drawing, admit_upscaling
from server.api.bodies import read_body
from server.api.problems import BadInputError, problem_response
from server.api.replies import negotiate, reply
from server.api.schemas import Img2Img, Img2Vid, MediaRequest, Txt2Img, Upscale
from server.api.videos import admit_filming
from server.offers import Offer
from server.pool.jobs import JobError, Listener, QueueFullError
from server.service import Service

log = logging.getLogger(__name__)
router = APIRouter(tags=["pictures"])

R = TypeVar("R", bound=MediaRequest)
Admit = Callable[[R, Offer, Format], Admitted]

_CLIENT_HUNG_UP = 499
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def _while_connected(request: Request, answering: Awaitable[Response]) -> Response:
    """With the body read, the next thing that a connection can say is that it has closed."""
    answer, hang_up = asyncio.ensure_future(answering), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        hang_up.cancel()


async def _run(
    service: Service,
    admitted: Admitted,
    started: float,
    bare: bool,
    listener: Listener | None = None,
) -> Response:
    outcomes = service.pool.submit(admitted.tasks, listener)
    try:
        results = await asyncio.gather(*outcomes)
    finally:
        for outcome in outcomes:  # one failure, or a hang-up, makes the rest pointless
            outcome.cancel()
    return await asyncio.to_thread(reply, admitted, results, time.monotonic() - started, bare=bare)


async def _or_problem(route: str, answering: Awaitable[Response]) -> Response:
    try:
        return await answering
    except ClientDisconnect:
        return Response(status_code=_CLIENT_HUNG_UP)
    except Exception as error:
        if not isinstance(error, BadInputError | QueueFullError | JobError | HTTPException):
            log.exception("%s failed", route)
        return problem_response(error)


async def _answer(request: Request, schema: type[R], admit: Admit[R]) -> Response:
    service: Service = request.app.state.service
    route, started = request.scope["route"].path, time.monotonic()

    async def make(body: R) -> Response:
        file_format, manner = negotiate(request.headers.get("accept", ""), body)
        service.pool.require_room()  # before any time goes into decoding uploads
        admitted = await asyncio.to_thread(admit, body, await service.offer(), file_format)
        run = partial(_run, service, admitted, started, manner == "bare")
        if manner != "events":
            return await run()
        stream = events.events(lambda listener: _or_problem(route, run(listener)))
        return StreamingResponse(stream, headers=_UNBUFFERED, media_type=events.MEDIA_TYPE)

    async def read_and_make() -> Response:
        body = await read_body(request, schema, service.settings.max_body_mb)
        return await _while_connected(request, make(body))

    response = await _or_problem(route, read_and_make())
    service.metrics.requests.labels(route, response.status_code).inc()
    log.info("%s %d in %.2f s", route, response.status_code, time.monotonic() - started)
    return response


@router.post("/txt2img", **openapi.describe(Txt2Img))
async def txt2img(request: Request) -> Response:
    """Draw from a prompt."""
    return await _answer(request, Txt2Img, admit_drawing)


@router.post("/img2img", **openapi.describe(Img2Img))
async def img2img(request: Request) -> Response:
    """Redraw a picture, or the part of it that a mask marks in white."""
    return await _answer(request, Img2Img, admit_drawing)


@router.post("/upscale", **openapi.describe(Upscale))
async def upscale(request: Request) -> Response:
    """Enlarge a picture. Transparency is kept."""
    return await _answer(request, Upscale, admit_upscaling)


@router.post("/img2vid", **openapi.describe(Img2Vid))
async def img2vid(request: Request) -> Response:
    """Set a picture in motion, with Stable Video Diffusion."""
    return await _answer(request, Img2Vid, admit_filming)
