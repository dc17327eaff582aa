"""Resolves requests against a served model. Every route and `latentd generate` come through here.

The rules are in `pipelines.request`. This module only hands them the server's settings.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from pipelines.lora import aliases
from pipelines.request.context import AdapterFiles, Limits
from pipelines.request.field_types import Body
from pipelines.request.params import MediaRequest
from pipelines.request.prompt_checks import lora_tag_names
from pipelines.request.resolve import FieldOverrides, effective_defaults, resolve
from pipelines.request.upscalers import list_upscalers
from pipelines.tasks import Format
from server.registry.served_model import ServedModel
from server.request_memory import in_admission_thread
from server.requests import ResolvedRequest

B = TypeVar("B", bound=Body)


def admit(
    params: MediaRequest, served: ServedModel, file_format: Format | None = None
) -> ResolvedRequest:
    """Resolve a request of any kind, or raise `BadInputError`.

    Without a `file_format`, the request's own is used, or else PNG (MP4 for a video).
    """
    resolution = resolve(
        params,
        served.model,
        limits_of(served),
        adapters_of(served),
        overrides=overrides_of(served),
        file_format=file_format,
    )
    return ResolvedRequest(
        resolution.tasks,
        resolution.settings,
        served.model_plan,
        resolution.params,
        warnings=resolution.warnings,
    )


async def admit_in_thread(
    admit_body: Callable[[B, ServedModel], ResolvedRequest], body: B, served: ServedModel
) -> ResolvedRequest:
    """Call `admit_body(body, served)` off the event loop, for a body of any API.

    Its LoRAs are looked up first, since all uploads would wait for a search in their thread.
    """
    declared = vars(body)  # without the unknown fields that some APIs let through unchecked
    names = lora_tag_names(declared.get("prompt") or "")
    names += [lora.name for lora in declared.get("loras") or ()]
    names += [lora.path for lora in declared.get("lora") or ()]
    names = names[: served.settings.max_loras]
    lookups = await asyncio.to_thread(aliases.look_up, served.loras, names) if names else {}
    with aliases.using(lookups):
        return await in_admission_thread(admit_body, body, served)


def default_fields(served: ServedModel) -> dict[str, Any]:
    """Return what a request gets for the fields that it omits."""
    return effective_defaults(served.model, limits_of(served), overrides_of(served))


def upscaler_names(served: ServedModel) -> list[str]:
    """Return the upscalers that a request may name, with the default first."""
    return list_upscalers(adapters_of(served))


def limits_of(served: ServedModel) -> Limits:
    """Return the settings that bound a request."""
    names = [field.name for field in dataclasses.fields(Limits)]
    limits = Limits(**{name: getattr(served.settings, name) for name in names})
    return dataclasses.replace(limits, max_native_size=served.settings.native_size_limit)


def adapters_of(served: ServedModel) -> AdapterFiles:
    """Return the files that a request may name."""
    names = [field.name for field in dataclasses.fields(AdapterFiles)]
    return AdapterFiles(**{name: getattr(served, name) for name in names})


def overrides_of(served: ServedModel) -> FieldOverrides:
    """Return the `defaults` and `pinned` of the model's table in the settings."""
    return FieldOverrides(
        defaults=served.table.defaults.model_dump(exclude_none=True),
        pinned=served.table.pinned.model_dump(exclude_none=True),
    )
