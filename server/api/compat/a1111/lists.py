"""A1111's options, and the lists that its clients read."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from devices import host
from pipelines.sampling.names import SAMPLERS, SCHEDULERS
from pipelines.tasks import LANCZOS, NEAREST
from server.api.compat.a1111 import scripts
from server.api.compat.a1111.callers import keep_options, options_of
from server.api.compat.a1111.generation import check_options
from server.api.compat.a1111.schemas import Overrides
from server.api.compat.common import renaming
from server.api.enlarging import LATENT_LABELS, upscaler_names
from server.api.handling import Route, service_of
from server.api.parsing import read_body
from server.api.responses import as_json
from server.registry.served_model import ServedModel

router = APIRouter(route_class=Route)

_EMPTY = ("sd-vae", "sd-modules", "prompt-styles", "face-restorers", "hypernetworks",
          "realesrgan-models", "script-info", "extensions")  # fmt: skip
_REFRESHED = ("checkpoints", "vae", "embeddings", "loras")


def _upscalers(served: ServedModel) -> list[dict[str, Any]]:
    networks = (name for name in upscaler_names(served) if name not in (LANCZOS, NEAREST))
    unknown = dict.fromkeys(("model_name", "model_path", "model_url"))
    return [
        {"name": name, "scale": 4} | unknown for name in ("None", "Lanczos", "Nearest", *networks)
    ]


def _memory(_: ServedModel) -> dict[str, Any]:
    free, total = host.free_memory(), host.memory_limit()
    return {
        "ram": {"free": free, "used": total - free, "total": total},
        "cuda": {"error": "see /devices"},
    }


_LISTS: dict[str, Callable[[ServedModel], Any]] = {
    **{f"/sdapi/v1/{name}": lambda _: [] for name in _EMPTY},
    "/sdapi/v1/samplers": lambda _: [
        {"name": facts.label, "aliases": [name], "options": {}} for name, facts in SAMPLERS.items()
    ],
    "/sdapi/v1/schedulers": lambda _: [
        {"name": name, "label": label, "aliases": [], "default_rho": -1, "need_inner_model": False}
        for name, label in ({"automatic": "Automatic"} | SCHEDULERS).items()
    ],
    "/sdapi/v1/upscalers": _upscalers,
    "/sdapi/v1/latent-upscale-modes": lambda _: [{"name": name} for name in LATENT_LABELS],
    "/sdapi/v1/loras": lambda served: [
        {"name": f.name, "alias": f.name, "path": f.name, "metadata": {}}
        for f in served.loras.files()
    ],
    "/sdapi/v1/embeddings": lambda served: {
        "loaded": {file.name.rpartition("/")[2]: {} for file in served.embeddings.files()},
        "skipped": {},
    },
    "/sdapi/v1/scripts": lambda _: {"txt2img": ["controlnet"], "img2img": ["controlnet"]},
    "/sdapi/v1/cmd-flags": lambda _: {},
    "/sdapi/v1/memory": _memory,
    "/controlnet/version": lambda _: {"version": 2},
    "/controlnet/model_list": lambda served: {
        "model_list": [f.name for f in served.controlnets.files()]
    },
    "/controlnet/module_list": lambda _: {"module_list": scripts.MODULES, "module_detail": {}},
}


async def _listed(request: Request) -> Response:
    served = await service_of(request).served_model()
    return as_json(await asyncio.to_thread(_LISTS[request.scope["route"].path], served))


async def _already_fresh() -> Response:
    return as_json(None)


for _path in _LISTS:
    router.add_api_route(_path, _listed)
for _kind in _REFRESHED:
    router.add_api_route(f"/sdapi/v1/refresh-{_kind}", _already_fresh, methods=["POST"])


@router.get("/sdapi/v1/sd-models")
async def models(request: Request) -> Response:
    usable = (each for each in await service_of(request).listing() if each.served)
    unknown = dict.fromkeys(("hash", "sha256", "config"))
    return as_json(
        [{"title": m.title, "model_name": m.name, "filename": m.title} | unknown for m in usable]
    )


@router.get("/sdapi/v1/options")
async def options(request: Request) -> Response:
    own, default = await options_of(request), await service_of(request).find(None)
    return as_json(
        {
            "sd_model_checkpoint": own.sd_model_checkpoint or default.title,
            "sd_vae": "Automatic",
            "CLIP_stop_at_last_layers": own.CLIP_stop_at_last_layers or 1,
            "randn_source": own.randn_source or "GPU",
            "samples_format": "png",
        }
    )


@router.post("/sdapi/v1/options")
async def set_options(request: Request) -> Response:
    service, given = service_of(request), await read_body(request, Overrides)
    check_options(given, "")
    if given.sd_model_checkpoint:
        with renaming({"model": "sd_model_checkpoint"}):
            given.sd_model_checkpoint = (
                await service.find(scripts.without_hash(given.sd_model_checkpoint))
            ).title
    await keep_options(request, await options_of(request, given))
    return as_json(None)
