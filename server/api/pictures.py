"""The routes that make pictures."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipelines.catalog.tasks import Format
from server.api import openapi
from server.api.admission import Admitted, admit_drawing, admit_upscaling
from server.api.bodies import read_body
from server.api.problems import BadInputError, problem_response
from server.api.replies import negotiate, reply
from server.api.schemas import Img2Img, PictureRequest, Txt2Img, Upscale
from server.offers import Offer
from server.pool.jobs import JobError, QueueFullError
from server.service import Service

log = logging.getLogger(__name__)
router = APIRouter(tags=["pictures"])

R = TypeVar("R", bound=PictureRequest)
Admit = Callable[[R, Offer, Format], Admitted]

_CLIENT_HUNG_UP = 499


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


async def _make(service: Service, body: R, admit: Admit[R], accept: str) -> Response:
    started = time.monotonic()
    file_format, bare = negotiate(accept, body)
    service.pool.require_room()  # before any time goes into decoding uploads
    admitted = await asyncio.to_thread(admit, body, await service.offer(), file_format)
    outcomes = service.pool.submit(admitted.tasks)
    try:
        results = await asyncio.gather(*outcomes)
    finally:
        for outcome in outcomes:  # one failure, or a hang-up, makes the rest pointless
            outcome.cancel()
    return await asyncio.to_thread(reply, admitted, results, time.monotonic() - started, bare=bare)


async def _answer(request: Request, schema: type[R], admit: Admit[R]) -> Response:
    service: Service = request.app.state.service
    route, started = request.scope["route"].path, time.monotonic()
    try:
        body = await read_body(request, schema, service.settings.max_body_mb)
        accept = request.headers.get("accept", "")
        response = await _while_connected(request, _make(service, body, admit, accept))
    except ClientDisconnect:
        response = Response(status_code=_CLIENT_HUNG_UP)
    except Exception as error:
        if not isinstance(error, BadInputError | QueueFullError | JobError | HTTPException):
            log.exception("%s failed", route)
        response = problem_response(error)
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
