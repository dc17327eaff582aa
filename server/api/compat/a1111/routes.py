"""A1111's routes that make pictures, and those that watch or stop them."""

import asyncio
import html
import json
import time
from collections.abc import Callable
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from pipelines.request import uploads
from pipelines.sampling.names import SAMPLERS
from pipelines.tasks import ImageTask, Task
from server import VERSION
from server.admission import at_most
from server.api import parameters
from server.api.compat.a1111 import extras, generation, schemas
from server.api.compat.a1111.callers import WAITED_FOR, keep_options, options_of, runs_of
from server.api.compat.a1111.scripts import without_hash
from server.api.compat.common import Fields, enlarged_preview, in_base64, renaming
from server.api.handling import (
    Route,
    require_room,
    service_of,
    start_request,
    wait_until_done,
    while_connected,
)
from server.api.parsing import read_body
from server.api.responses import as_json
from server.registry.served_model import ServedModel
from server.requests import GenerationRequest, ResolvedRequest

router = APIRouter(prefix="/sdapi/v1", route_class=Route)


async def _run(
    request: Request, model: str | None, admit: Callable[[ServedModel], ResolvedRequest]
) -> GenerationRequest:
    service = service_of(request)

    async def make() -> GenerationRequest:
        require_room(request)
        resolved = await asyncio.to_thread(
            admit, await service.served_model(model and without_hash(model))
        )
        WAITED_FOR.append(run := start_request(request, resolved, watched=True))
        try:
            return await wait_until_done(run)
        finally:
            WAITED_FOR.remove(run)

    return await while_connected(request, make())


def _pictures(run: GenerationRequest) -> list[tuple[Task, bytes]]:
    """An interrupted picture is as far as its last preview got."""
    found = []
    for index, job in enumerate(run.tasks):
        if job.succeeded:
            found.append((job.task, job.outcome.result().picture.data))
        elif (told := run.previews.get(index)) and told.preview:
            found.append((job.task, enlarged_preview(told.preview, job.task)))
    return found


def _reply(body: schemas.Txt2Img, run: GenerationRequest) -> Response:
    pictures, used = _pictures(run), run.settings
    tasks = [task for task, _ in pictures if isinstance(task, ImageTask)]
    info = {name: used[name] for name in ("prompt", "negative_prompt", "seed", "width", "height")}
    info |= {name: used[name] for name in ("cfg_scale", "steps", "clip_skip")}
    info |= {
        "all_prompts": [task.prompt for task in tasks],
        "all_negative_prompts": [task.negative_prompt for task in tasks],
        "all_seeds": [task.seed for task in tasks],
        "subseed": -1,
        "all_subseeds": [-1] * len(tasks),
        "subseed_strength": 0,
        "sampler_name": SAMPLERS[used["sampler"]].label,
        "batch_size": body.batch_size,
        "restore_faces": False,
        "sd_model_name": used["model"],
        "sd_model_hash": None,
        "denoising_strength": used.get("strength", used.get("hires", {}).get("strength")),
        "extra_generation_params": {},
        "index_of_first_image": 0,
        "infotexts": [task.output.parameters for task in tasks],
        "styles": [],
        "job_timestamp": time.strftime("%Y%m%d%H%M%S", time.gmtime(run.created)),
        "version": f"latentd {VERSION}",
    }
    nested = {"override_settings", "alwayson_scripts", "lora"}  # they may hold what we never read
    echoed = body.model_dump(include=type(body).model_fields.keys() - nested)
    images = [in_base64(data) for _, data in pictures if body.send_images]
    return as_json({"images": images, "parameters": echoed, "info": json.dumps(info)})


async def _draw(request: Request, schema: type[schemas.Txt2Img]) -> Response:
    require_room(request)
    body = await read_body(request, schema)
    generation.check_options(body.override_settings, "override_settings.")
    options = await options_of(request, body.override_settings)
    model = body.model or options.sd_model_checkpoint or None
    with renaming({} if body.model else {"model": "sd_model_checkpoint"}):
        run = await _run(request, model, lambda served: generation.admit(body, options, served))
    if not body.override_settings_restore_afterwards:
        await keep_options(request, options)
    return await asyncio.to_thread(_reply, body, run)


@router.post("/txt2img")
async def txt2img(request: Request) -> Response:
    return await _draw(request, schemas.Txt2Img)


@router.post("/img2img")
async def img2img(request: Request) -> Response:
    return await _draw(request, schemas.Img2Img)


async def _enlarge(
    request: Request, body: schemas.Extras, files: list[bytes]
) -> tuple[list[str], Fields]:
    def admit(served: ServedModel) -> ResolvedRequest:
        at_most("imageList", len(files), served.settings.max_count)
        uploads.require_total(files, served.settings.max_megapixels, "imageList")
        each = [extras.admit(body, data, served) for data in files]
        pixels = sum(resolved.tasks[0].width * resolved.tasks[0].height for resolved in each)
        at_most("the megapixels of the results", pixels // 10**6, served.settings.max_megapixels)
        return replace(each[0], tasks=[resolved.tasks[0] for resolved in each])

    run = await _run(request, None, admit)
    images = await asyncio.to_thread(lambda: [in_base64(data) for _, data in _pictures(run)])
    return images, {
        "html_info": f"<p>Postprocess upscaler: {html.escape(run.settings['upscaler'])}</p>"
    }


@router.post("/extra-single-image")
async def upscale_one(request: Request) -> Response:
    body = await read_body(request, schemas.ExtrasOfOne)
    images, info = await _enlarge(request, body, [body.image])
    return as_json({"image": "".join(images)} | info)


@router.post("/extra-batch-images")
async def upscale_many(request: Request) -> Response:
    body = await read_body(request, schemas.ExtrasOfMany)
    images, info = await _enlarge(request, body, [each.data for each in body.imageList])
    return as_json({"images": images} | info)


@router.post("/png-info")
async def png_info(request: Request) -> Response:
    body, limits = await read_body(request, schemas.PngInfo), service_of(request).settings

    def read() -> Response:
        picture = uploads.decode(body.image, "image", limits.max_megapixels)
        items = {k: v for k, v in picture.info.items() if isinstance(v, str) and k != "parameters"}
        text = parameters.stored_text(picture)
        return as_json({"info": text, "items": items, "parameters": parameters.parse(text)})

    return await asyncio.to_thread(read)


@router.get("/progress")
async def progress(request: Request, skip_current_image: bool = False) -> Response:
    runs = runs_of(request)
    state: Fields = {
        "skipped": False,
        "interrupted": False,
        "stopping_generation": False,
        "job": "",
    }
    state |= {"job_count": sum(len(run.tasks) for run in runs), "job_timestamp": "0", "job_no": 0}
    state |= {"sampling_step": 0, "sampling_steps": 0}
    told: Fields = {"progress": 0.0, "eta_relative": 0.0, "current_image": None, "textinfo": None}
    if runs:
        run = runs[0]
        done, elapsed = max(0.01, run.fraction), time.time() - (run.started or time.time())
        told |= {"progress": done, "eta_relative": elapsed / done - elapsed}
        told["textinfo"] = run.position and f"Waiting at place {run.position} of the queue"
        state |= {"job": run.id, "job_no": len(run.results)}
        if run.progress:
            last = run.progress[index := max(run.progress)]
            state |= {"sampling_step": last.step, "sampling_steps": last.steps}
            if not skip_current_image and (seen := run.previews.get(index)) and seen.preview:
                data = await asyncio.to_thread(
                    enlarged_preview, seen.preview, run.tasks[index].task
                )
                told["current_image"] = in_base64(data)
    return as_json(told | {"state": state})


@router.post("/interrupt")
async def interrupt(request: Request) -> Response:
    for run in runs_of(request):
        run.cancel()
    return as_json({})


@router.post("/skip")
async def skip(request: Request) -> Response:
    for run in runs_of(request):
        run.cancel([job for job in run.tasks if job.worker is not None])
    return as_json(None)
