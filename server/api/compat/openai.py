"""OpenAI's image API."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from PIL import Image, ImageOps
from pydantic import Field, model_validator

from pipelines.errors import BadInputError
from pipelines.request import uploads
from pipelines.request.params import Img2Img, Upload
from pipelines.tasks import ImageTask, Task
from server.admission import usual_fields
from server.api.compat import common
from server.api.compat.common import Fields, Lenient, as_upload, in_base64
from server.api.compat.sdcpp_fields import Lora, loras, prompt_fields
from server.api.errors import openai_error, problem_of
from server.api.events import HEARTBEAT, KEEP_ALIVE, EventStream, event
from server.api.handling import (
    Route,
    caller_of,
    require_room,
    service_of,
    start_request,
    wait_until_done,
    while_connected,
)
from server.api.parsing import read_body
from server.api.responses import as_json
from server.jobs import queries
from server.registry.served_model import ServedModel
from server.requests import Caller, GenerationRequest, ResolvedRequest

router = APIRouter(prefix="/v1", route_class=Route)

_STAND_INS = ("dall-e", "gpt-image", "chatgpt-image", "sd-cpp-local")  # they mean the default
_NAMES = {"count": "n", "width": "size", "height": "size", "format": "output_format"}
_LARGEST_AREA = 2  # of the model's usual picture, for an edit with no size
_NO_TOKENS = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0) | {
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0}
}


class Generation(Lenient):
    prompt: str
    model: str = ""
    n: int = 1
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,6}[xX][0-9]{1,6}|)$")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: str = "png"
    output_compression: int | None = Field(None, ge=0, le=100)
    quality: Any = None  # theirs is a word, and so is no native field
    lora: list[Lora] | None = None
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)


class Edit(Generation):
    prompt: str = ""  # variations have none
    image: list[Upload] = Field(min_length=1)
    mask: Upload | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_pictures(cls, given: Any) -> Any:
        def bare(each: Any) -> Any:
            return each.get("image_url", each) if isinstance(each, dict) else each

        if not isinstance(given, dict):
            return given
        found = given.get("image") or given.get("image[]") or given.get("images")
        listed = found if isinstance(found, list) else [found]
        return given | {"image": found and list(map(bare, listed)), "mask": bare(given.get("mask"))}


def _holes(picture: Image.Image) -> Image.Image | None:
    """Here it is what is transparent that gets redrawn."""
    holes = ImageOps.invert(picture.getchannel("A")) if picture.mode == "RGBA" else None
    return holes if holes and holes.getbbox() else None


def _pictures(body: Edit, size: tuple[int, int] | None, served: ServedModel) -> Fields:
    if len(body.image) > 1:
        raise BadInputError("image", "must be one picture: reference pictures are not supported")
    megapixels = served.settings.max_megapixels
    source = uploads.open_picture(body.image[0], megapixels)
    mask = _holes(source)
    if body.mask:
        marked = uploads.open_picture(body.mask, megapixels, "mask")
        mask = _holes(marked) or uploads.open_mask(body.mask, megapixels)
    if size is None:
        usual = usual_fields(served)
        room = _LARGEST_AREA * usual["width"] * usual["height"] / math.prod(source.size)
        shrink = min(1, math.sqrt(room), served.settings.max_size / max(source.size))
        size = round(source.width * shrink), round(source.height * shrink)
    pinned = served.table.pinned
    width, height = (
        common.rounded(a or b, served)
        for a, b in zip((pinned.width, pinned.height), size, strict=True)
    )
    if max(width, height) > served.settings.max_size:
        raise BadInputError("size", f"must have no side above {served.settings.max_size}")
    fields: Fields = {"image": as_upload(ImageOps.fit(source, (width, height)))}
    if mask:
        fitted = ImageOps.fit(mask.resize(source.size), (width, height))
        fields |= {"mask": as_upload(fitted), "strength": 1}
    return fields | {"width": width, "height": height}


def _admit(body: Generation, served: ServedModel) -> ResolvedRequest:
    body.refuse_changed({"background": ("auto", "opaque")})
    sides = [int(side) for side in re.findall(r"[0-9]+", body.size)]
    size = (sides[0], sides[1]) if sides else None
    fields = {"width": size[0], "height": size[1]} if size else {}
    if isinstance(body, Edit):
        fields = _pictures(body, size, served)
    extra = {k: v for k, v in (body.model_extra or {}).items() if k in Img2Img.model_fields}
    for name in body.model_extra or {}:
        if "[" in name and name.partition("[")[0] in {*Img2Img.model_fields, "lora"} - {"image"}:
            raise BadInputError(name.partition("[")[0], "must be sent as JSON text in a form")
    extra.setdefault("loras", loras(body.lora))
    quality = None if body.output_compression is None else max(1, body.output_compression)
    own = {"count": body.n, "format": body.output_format, "quality": quality, "previews": None}
    with common.renaming(_NAMES):
        resolved = common.admit_leniently(fields | extra | own | prompt_fields(body.prompt), served)
    if not (body.stream and body.partial_images):
        return resolved
    every = math.ceil(resolved.settings["steps"] / (body.partial_images + 1))
    return common.with_tasks_changed(resolved, previews=every)


def _facts(task: Task) -> Fields:
    assert isinstance(task, ImageTask)
    size = "x".join(map(str, task.output_size))
    return {
        "size": size,
        "quality": "auto",
        "background": "opaque",
        "output_format": task.output.format,
    }


async def _events(run: GenerationRequest, kind: str, most: int) -> AsyncIterator[bytes]:
    def tell(name: str, task: Task, data: bytes, **more: Any) -> bytes:
        fields = {
            "type": f"{kind}.{name}",
            "b64_json": in_base64(data),
            "created_at": int(time.time()),
        }
        return event(f"{kind}.{name}", fields | _facts(task) | more)

    sent = 0
    async for change in run.changes(HEARTBEAT):
        if change is None:
            yield KEEP_ALIVE
        # No field tells the pictures apart, so only the first has partials.
        elif change[0] == 0 and (preview := change[1].preview) and sent < most:
            task = run.tasks[0].task
            data = await asyncio.to_thread(common.enlarged_preview, preview, task)
            yield tell("partial_image", task, data, partial_image_index=sent)
            sent += 1
    if run.error:
        yield event("error", openai_error(problem_of(run.error)[0]))
        return
    for task, result in run.results:
        yield tell("completed", task, result.picture.data, usage=_NO_TOKENS)


def _reply(resolved: ResolvedRequest, pictures: Iterable[Fields]) -> Response:
    data = [each | {"seed": resolved.settings["seed"] + i} for i, each in enumerate(pictures)]
    return as_json({"created": int(time.time()), "data": data} | _facts(resolved.tasks[0]))


async def _as_links(request: Request, resolved: ResolvedRequest) -> Response:
    service, caller = service_of(request), caller_of(request)
    # Where no key is needed, a link must not need the one that the client happened to send.
    record = await service.job_manager.submit(
        resolved, Caller(caller.name, bool(service.settings.api_keys))
    )
    if (record := await queries.wait_for_job(service.job_manager, record)).state != "done":
        problem = record.error or {"status": 409, "detail": "the job was cancelled"}
        raise HTTPException(problem["status"], problem["detail"])
    links = (f"{request.base_url}jobs/{record.id}/images/{i}" for i in range(record.count))
    return _reply(resolved, ({"url": link} for link in links))


async def _answer(request: Request, schema: type[Generation], kind: str) -> Response:
    require_room(request)
    service, body = service_of(request), await read_body(request, schema)

    async def make() -> Response:
        name = body.model or None
        if body.model.startswith(_STAND_INS) and name not in [
            m.name for m in await service.listing()
        ]:
            name = None
        resolved = await asyncio.to_thread(_admit, body, await service.served_model(name))
        if body.response_format == "url" and not body.stream:
            return await _as_links(request, resolved)
        run = start_request(request, resolved, watched=body.stream)
        if body.stream:
            return EventStream(_events(run, kind, body.partial_images), owned=run)
        files = (
            {"b64_json": in_base64(r.picture.data)} for _, r in (await wait_until_done(run)).results
        )
        return await asyncio.to_thread(_reply, resolved, files)

    return await while_connected(request, make())


@router.post("/images/generations")
async def generations(request: Request) -> Response:
    return await _answer(request, Generation, "image_generation")


@router.post("/images/edits")
@router.post("/images/variations")
async def edits(request: Request) -> Response:
    return await _answer(request, Edit, "image_edit")


@router.get("/models")
async def models(request: Request) -> Response:
    usable = (each.name for each in await service_of(request).listing() if each.served)
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "latentd"} for name in usable]
    return as_json({"object": "list", "data": data})
