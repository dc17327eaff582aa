"""The routes that say what requests may name."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from pipelines.checkpoints import demo
from pipelines.request import uploads
from pipelines.sampling.names import SAMPLERS, SCHEDULERS
from server.admission import usual_fields
from server.api import openapi
from server.api.enlarging import upscaler_names
from server.api.handling import Route, service_of
from server.api.parameters import as_request, stored_text
from server.api.parsing import read_body
from server.api.responses import as_json
from server.api.schemas import Parameters
from server.registry.model_registry import RegistryEntry
from server.service import GenerationService

router = APIRouter(tags=["models"], route_class=Route)


class ModelStatus(BaseModel):
    name: str
    error: str | None = Field(None, description="Why it cannot be used. It then has nothing else.")
    family: str | None = None
    description: str | None = None
    default: bool = Field(False, description="It answers requests that name no model.")
    workers: list[int] = Field([], description="Those that hold it now.")
    parts: list[str] = Field([], description="Its files, where they are several.")
    size_multiple: int | None = None
    defaults: dict[str, Any] = {}
    pinned: dict[str, Any] = Field({}, description="These win over what a request says.")


class ModelList(BaseModel):
    models: list[ModelStatus]
    samplers: dict[str, str] = Field(description="With their labels.")
    schedulers: dict[str, str]


def _status(listed: RegistryEntry, default: bool, service: GenerationService) -> ModelStatus:
    if (served := listed.served) is None:
        return ModelStatus(name=listed.name, error=listed.error)
    family, ready = served.model.family, service.pool.ready_workers
    return ModelStatus(
        name=listed.name,
        family=family.name,
        description=f"The demo, {demo.DESCRIPTION}"
        if served.settings.serves_demo
        else family.label,
        default=default,
        workers=[each.index for each in ready if each.worker_config.model.name == listed.name],
        parts=[name for _, name in served.model.part_names],
        size_multiple=family.size_multiple,
        defaults=usual_fields(served),
        pinned=served.table.pinned.model_dump(exclude_none=True),
    )


@router.get("/models", response_model=ModelList)
async def models(request: Request) -> Response:
    """The models, the default first, as the folder holds them now."""
    service = service_of(request)
    found = [_status(each, not i, service) for i, each in enumerate(await service.listing())]
    samplers = {name: spec.label for name, spec in SAMPLERS.items()}
    return as_json(ModelList(models=found, samplers=samplers, schedulers=SCHEDULERS).model_dump())


@router.get("/adapters")
async def adapters(request: Request) -> Response:
    """The LoRAs, embeddings, ControlNets, decoders, PhotoMakers and upscalers, by name."""
    served = await service_of(request).served_model()

    def names() -> dict[str, list[str]]:
        found = {kind: [f.name for f in each.files()] for kind, each in served.libraries.items()}
        return found | {"upscalers": upscaler_names(served)}

    return as_json(await asyncio.to_thread(names))


@router.post("/parameters", **openapi.describe_body(Parameters))
async def parameters(request: Request) -> Response:
    """The settings that a picture carries: as text, and as a request that would draw it again."""
    body, limits = await read_body(request, Parameters), service_of(request).settings

    def read() -> Response:
        text = stored_text(uploads.decode(body.image, "image", limits.max_megapixels))
        return as_json({"text": text, "request": as_request(text)})

    return await asyncio.to_thread(read)
