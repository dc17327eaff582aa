"""The job routes of stable-diffusion.cpp's server."""

import asyncio
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from pipelines.request.validation import validate
from pipelines.sampling.names import SAMPLERS, SCHEDULERS
from server.admission import usual_fields
from server.api.compat.common import Fields, admit_leniently, in_base64, renaming
from server.api.compat.sdcpp_fields import NAMES, Generation, native_fields
from server.api.enlarging import LATENT_LABELS, upscaler_names
from server.api.handling import Route, service_of
from server.api.responses import as_json
from server.api.stored_jobs import find_job, submit_job
from server.jobs.queries import read_images
from server.jobs.records import JobRecord
from server.registry.served_model import ServedModel
from server.requests import ResolvedRequest

router = APIRouter(prefix="/sdcpp/v1", route_class=Route)

_STATES = {"running": "generating", "done": "completed"}
_FORMATS = ["png", "jpeg", "webp"]


def _admit(body: Generation, served: ServedModel) -> ResolvedRequest:
    with renaming(NAMES):
        resolved = admit_leniently(native_fields(body), served)
    return resolved if body.embed_image_metadata else resolved.without_parameters()


def _status(record: JobRecord, files: list[bytes]) -> Response:
    times = {"created": record.created, "started": record.started, "completed": record.finished}
    error = record.error and {"code": "generation_failed", "message": record.error["detail"]}
    if record.state == "cancelled":
        error = {"code": "cancelled", "message": "the job was cancelled"}
    images = [{"index": index, "b64_json": in_base64(data)} for index, data in enumerate(files)]
    return as_json(
        {
            "id": record.id,
            "kind": "img_gen",
            "status": _STATES.get(record.state, record.state),
            **{name: moment and int(moment) for name, moment in times.items()},
            "queue_position": record.position or 0,
            "result": {"output_format": record.settings["format"], "images": images}
            if images
            else None,
            "error": error,
        }
    )


@router.post("/img_gen")
async def submit(request: Request) -> Response:
    async def admit(fields: Fields) -> ResolvedRequest:
        body = await asyncio.to_thread(validate, Generation, fields)
        return await asyncio.to_thread(
            _admit, body, await service_of(request).served_model(body.model)
        )

    job = await submit_job(request, admit)
    accepted = {"id": job.id, "kind": "img_gen", "status": "queued", "created": int(job.created)}
    return as_json(accepted | {"poll_url": f"/sdcpp/v1/jobs/{job.id}"}, 202)


@router.post("/vid_gen")
async def refuse_video() -> Response:
    raise HTTPException(400, "vid_gen is not supported; Stable Video Diffusion is at /img2vid")


@router.get("/jobs/{job_id}")
async def status(request: Request, job_id: str) -> Response:
    job_manager, record = await find_job(request, job_id)
    return await asyncio.to_thread(_status, record, await read_images(job_manager, record))


@router.post("/jobs/{job_id}/cancel")
async def cancel(request: Request, job_id: str) -> Response:
    job_manager, _ = await find_job(request, job_id)
    await job_manager.cancel(job_id)
    return await status(request, job_id)


def _capabilities(served: ServedModel) -> Response:
    usual, limits, name = usual_fields(served), served.settings, served.model.name
    guidance = {"txt_cfg": usual["cfg_scale"], "distilled_guidance": usual.get("guidance", 3.5)}
    defaults = {
        "prompt": "",
        "negative_prompt": usual.get("negative_prompt", ""),
        "clip_skip": -1,
        "width": usual["width"],
        "height": usual["height"],
        "strength": 0.75,
        "seed": -1,
        "batch_count": 1,
        "output_format": "png",
        "sample_params": {
            "sample_method": usual["sampler"],
            "scheduler": usual.get("scheduler", "default"),
            "sample_steps": usual["steps"],
            "guidance": guidance,
        },
    }
    features = dict.fromkeys(("init_image", "mask_image", "lora", "vae_tiling", "hires"), True)
    features |= {
        "control_image": bool(served.controlnets.files()),
        "ref_images": False,
        "cache": False,
    }
    features |= {"cancel_queued": True, "cancel_generating": True}
    loras = [{"name": PurePath(f.name).name, "path": f.name} for f in served.loras.files()]
    for_pictures = {"defaults": defaults, "features": features, "output_formats": _FORMATS}
    return as_json(
        {
            "model": {"name": name, "stem": name, "path": name},
            "current_mode": "img_gen",
            "supported_modes": ["img_gen"],
            **for_pictures,
            **{f"{key}_by_mode": {"img_gen": value} for key, value in for_pictures.items()},
            "samplers": list(SAMPLERS),
            "schedulers": list(SCHEDULERS),
            "loras": loras,
            "upscalers": [{"name": each} for each in (*LATENT_LABELS, *upscaler_names(served))],
            "limits": {
                **{
                    f"min_{side}": served.model.family.size_multiple for side in ("width", "height")
                },
                **{f"max_{side}": limits.max_size for side in ("width", "height")},
                "max_batch_count": limits.max_count,
                "max_queue_size": limits.max_queue,
            },
        }
    )


@router.get("/capabilities")
async def capabilities(request: Request) -> Response:
    return await asyncio.to_thread(_capabilities, await service_of(request).served_model())
