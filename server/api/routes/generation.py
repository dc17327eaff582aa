"""The routes that make pictures while the client waits."""

import asyncio

from fastapi import APIRouter, Request, Response

from pipelines.request.params import Img2Img, Img2Vid, MediaRequest, Txt2Img, Upscale
from server.api import openapi
from server.api.events import EventStream, events
from server.api.handling import (
    Route,
    require_room,
    service_of,
    start_request,
    wait_until_done,
    while_connected,
)
from server.api.parsing import read_body
from server.api.responses import as_file, as_json, negotiate, result_of

router = APIRouter(tags=["pictures"], route_class=Route)


async def _answer(request: Request, schema: type[MediaRequest]) -> Response:
    service = service_of(request)
    require_room(request)
    body = await read_body(request, schema)
    file_format, mode = negotiate(request.headers.get("accept", ""), body)

    async def make() -> Response:
        resolved = await service.resolve(body, file_format)
        run = start_request(request, resolved, watched=mode == "events")
        if mode == "events":
            return EventStream(events(run), owned=run)
        await wait_until_done(run)
        if mode == "bare":
            [(task, result)] = run.results
            return as_file(result.picture.data, file_format, getattr(task, "seed", None))
        return await asyncio.to_thread(lambda: as_json(result_of(run)))

    return await while_connected(request, make())


@router.post("/txt2img", **openapi.describe(Txt2Img))
async def txt2img(request: Request) -> Response:
    """Draw from a prompt."""
    return await _answer(request, Txt2Img)


@router.post("/img2img", **openapi.describe(Img2Img))
async def img2img(request: Request) -> Response:
    """Redraw a picture, or the part of it that a mask marks in white."""
    return await _answer(request, Img2Img)


@router.post("/upscale", **openapi.describe(Upscale))
async def upscale(request: Request) -> Response:
    """Enlarge a picture. Transparency is kept."""
    return await _answer(request, Upscale)


@router.post("/img2vid", **openapi.describe(Img2Vid))
async def img2vid(request: Request) -> Response:
    """Set a picture in motion, with Stable Video Diffusion."""
    return await _answer(request, Img2Vid)
