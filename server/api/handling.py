"""What every dialect's routes share: who asks, waiting for a run, and errors as replies."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipelines.errors import BadInputError
from server.api.errors import error_response
from server.errors import QueueFullError, TaskError
from server.jobs.service import JobService
from server.requests import Caller, GenerationRequest, ResolvedRequest

log = logging.getLogger(__name__)
T = TypeVar("T")

_CLIENT_HUNG_UP = 499
_EXPECTED = (BadInputError, QueueFullError, TaskError, HTTPException, RequestValidationError)


def service_of(request: Request) -> JobService:
    service: JobService = request.app.state.service
    return service


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def require_room(request: Request) -> None:
    """Before any time or memory goes into the body."""
    service_of(request).pool.require_room(caller_of(request).name)


def start_request(
    request: Request, resolved: ResolvedRequest, *, watched: bool
) -> GenerationRequest:
    note_prompt(request, resolved)
    return GenerationRequest(resolved, caller_of(request), service_of(request).pool, watched)


def note_prompt(request: Request, resolved: ResolvedRequest) -> None:
    if service_of(request).settings.log_prompts and (prompt := resolved.settings.get("prompt")):
        log.info("Prompt: %a", prompt)


async def while_connected(request: Request, answering: Awaitable[T]) -> T:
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


async def wait_until_done(run: GenerationRequest) -> GenerationRequest:
    """Nobody is left to want the pictures if this is cancelled."""
    try:
        await run.ended.wait()
    finally:
        run.cancel()
    if run.error:
        raise run.error
    return run


class Route(APIRoute):
    """Answers errors in its dialect's shape, and counts and logs each POST."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            started = time.monotonic()
            try:
                response = await handle(request)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_HUNG_UP)
            except Exception as error:
                if not isinstance(error, _EXPECTED):
                    log.exception("%s failed", self.path)
                response = error_response(self.path, error)
            if request.method == "POST":
                service_of(request).metrics.requests.labels(self.path, response.status_code).inc()
                seconds = time.monotonic() - started
                fields = {
                    "route": self.path,
                    "status": response.status_code,
                    "seconds": round(seconds, 3),
                }
                log.info("%s %d in %.2f s", *fields.values(), extra={"fields": fields})
            return response

        return answer
